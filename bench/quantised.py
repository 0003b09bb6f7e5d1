"""Quantised models on a GPU, each beside its own original in fp16.

    python quantised.py FOLDER [--only write|time] [CASE ...]

`write` exports the models and quantises them. `time` builds them, and gives the median of 40 requests
with inputs and outputs on the GPU, each waited for. The forms "qdq" and "dynamic" come from ONNX Runtime's quantiser,
and the others from `precast quantize`.
"""

import argparse
import collections
import logging
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

import precast

# "model:sizes", and the speed that each form should have against fp16.
CASES = {
    "resnet50:64": {"qdq": 1.35, "int8": 1.35},
    "bert:32x128": {"qdq": 1.2, "dynamic": 0.9, "int8": 1.2},
    "bert:32x384": {"fp8": 1.3},
}
Feed = dict[str, Any]


def model_file(folder: Path, case: str, form: str) -> Path:
    return folder / f"{case.split(':')[0]}-{form}.onnx"


def request_file(folder: Path, case: str) -> Path:
    return folder / f"{case.replace(':', '-')}.npz"


def by_onnx_runtime(source: Path, result: Path, form: str, sample: Feed) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([sample])

        def get_next(self) -> Feed | None:
            return next(self.samples, None)

    logging.disable(logging.WARNING)
    source, original = result.with_suffix(".source.onnx"), source  # it writes a scratch file beside its input
    source.unlink(missing_ok=True)
    source.hardlink_to(original)
    if form == "dynamic":
        quantization.quantize_dynamic(source, result, op_types_to_quantize=["MatMul"])
        return
    if form == "unsigned":  # what ONNX Runtime's own CPU kernels are fastest on
        quantization.quantize_static(source, result, Reader(), activation_type=quantization.QuantType.QUInt8)
        return
    kinds = ["Conv", "MatMul", "Gemm"] + (["Add", "MaxPool", "Relu"] if "image" in sample else [])
    symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
    quantization.quantize_static(
        source, result, Reader(), per_channel=True, op_types_to_quantize=kinds, extra_options=symmetric
    )


def write_original(folder: Path, cases: list[str]) -> None:
    """The cases are sizes of one model."""
    import workloads

    name = cases[0].split(":")[0]
    workloads.export(name, workloads.load(name), model_file(folder, name, "float"))
    for case in cases:
        feed = workloads.WORKLOADS[name].inputs(*map(int, case.split(":")[1].split("x")))
        np.savez(request_file(folder, case), **{key: value.numpy() for key, value in feed.items()})


def write(folder: Path, case: str, form: Any) -> None:
    source, result = model_file(folder, case, "float"), model_file(folder, case, form)
    sample = {name: value[:2] for name, value in np.load(request_file(folder, case)).items()}
    if form in ("qdq", "dynamic", "unsigned"):
        by_onnx_runtime(source, result, form, sample)
    else:
        precast.quantize(source, result, to=form, samples=[sample])


def write_all(folder: Path, forms: dict[str, list[str]], jobs: int) -> None:
    models = collections.defaultdict(list)
    for case in forms:
        models[case.split(":")[0]].append(case)
    with ProcessPoolExecutor(jobs) as pool:
        originals = {pool.submit(write_original, folder, cases): cases for cases in models.values()}
        rest = []
        for original in as_completed(originals):
            original.result()
            rest += [pool.submit(write, folder, case, form) for case in originals[original] for form in forms[case]]
        for job in rest:
            job.result()


def measure(args: argparse.Namespace, case: str, form: str) -> tuple[float, Any]:
    request, steps = dict(np.load(request_file(args.folder, case))), args.steps
    shapes = ",".join(f"{name}:{'x'.join(map(str, value.shape))}" for name, value in request.items())
    options = {"device": args.device, "precision": "fp16", "opt_shapes": shapes} | dict(args.option)
    session = precast.InferenceSession(model_file(args.folder, case, form), **options)
    feed = {name: precast.OrtValue.ortvalue_from_numpy(value, args.device) for name, value in request.items()}
    binding, times = session.io_binding(), []
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(session.get_outputs()[0].name, args.device, 0)
    for _ in range(50):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times.append(1e6 * (time.perf_counter() - start))
    spent: dict[str, list[float]] = collections.defaultdict(list)
    for step in session.profile(feed)["steps"] if steps else []:
        spent[f"{step['label']} {step['tactic']} floor {step['floor_microseconds'] or 0:.0f}"].append(
            step["microseconds"]
        )
    for name, each in sorted(spent.items(), key=lambda item: -sum(item[1]))[:steps]:
        print(f"    {len(each):3} x {statistics.mean(each):6.1f} us  {name}")
    return statistics.median(times[10:]), binding.copy_outputs_to_cpu()[0].astype(np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--only", choices=["write", "time"])
    parser.add_argument("--forms", type=lambda text: text.split(","), help="of those that each case has")
    parser.add_argument("--steps", type=int, default=0, help="also list so many of the slowest kinds of step")
    parser.add_argument(
        "--option", type=lambda text: text.split("=", 1), action="append", default=[], metavar="NAME=VALUE"
    )
    parser.add_argument("--jobs", type=int, default=1, help="models to write at a time")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_intermixed_args()
    forms = {case: [form for form in CASES[case] if form in (args.forms or [form])] for case in args.cases}
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.only != "time":
        write_all(args.folder, forms, args.jobs)
    for case in forms if args.only != "write" else []:
        baseline, exact = measure(args, case, "float")
        print(f"{case} fp16: {baseline:.0f} us", flush=True)
        for form in forms[case]:
            microseconds, found = measure(args, case, form)
            error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
            speed = f"{baseline / microseconds:.2f}x (target {CASES[case][form]}x)"
            print(f"{case} {form}: {microseconds:.0f} us, {speed}, error {error:.2g}", flush=True)


if __name__ == "__main__":
    main()
