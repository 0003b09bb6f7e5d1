"""Quantised models on a GPU, each beside its own original in fp16.

    python quantised.py FOLDER [--only write|build|time] [CASE ...]

`write` exports the models and quantises them, `build` makes engine files, and `time` gives the median of 40 requests
with inputs and outputs on the GPU, each waited for. The forms "qdq" and "dynamic" come from ONNX Runtime's quantiser,
and the others from `precast quantize`.
"""

import argparse
import collections
import logging
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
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


def stem(folder: Path, case: str, form: str) -> Path:
    return folder / f"{case.replace(':', '-')}-{form}"


def request(folder: Path, case: str) -> Feed:
    return dict(np.load(stem(folder, case, "request.npz")))


def by_onnx_runtime(source: Path, result: Path, form: str, sample: Feed) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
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
    kinds = ["Conv", "MatMul", "Gemm"] + (["Add", "MaxPool", "Relu"] if "image" in sample else [])
    symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
    quantization.quantize_static(
        source, result, Reader(), per_channel=True, op_types_to_quantize=kinds, extra_options=symmetric
    )


def write_original(folder: Path, case: str) -> None:
    import workloads

    name, sizes = case.split(":")
    workloads.export(name, workloads.load(name), stem(folder, case, "fp16.onnx"))
    feed = workloads.WORKLOADS[name].inputs(*map(int, sizes.split("x")))
    np.savez(stem(folder, case, "request.npz"), **{key: value.numpy() for key, value in feed.items()})


def write(folder: Path, case: str, form: str) -> None:
    source, result = stem(folder, case, "fp16.onnx"), stem(folder, case, f"{form}.onnx")
    sample = {name: value[:2] for name, value in request(folder, case).items()}
    if form in ("qdq", "dynamic"):
        by_onnx_runtime(source, result, form, sample)
    else:
        precast.quantize(source, result, to=form, samples=[sample], device="cpu")


def build(folder: Path, case: str, form: str, options: list[str]) -> None:
    shapes = ",".join(f"{name}:{'x'.join(map(str, value.shape))}" for name, value in request(folder, case).items())
    model, engine = (str(stem(folder, case, f"{form}.{kind}")) for kind in ("onnx", "precast"))
    line = ["precast", "build", model, "--output", engine, "--precision", "fp16", "--opt-shapes", shapes, *options]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def measure(folder: Path, case: str, form: str, steps: int) -> tuple[float, Any]:
    session = precast.InferenceSession(stem(folder, case, f"{form}.precast"), device="cuda")
    feed = {name: precast.OrtValue.ortvalue_from_numpy(value, "cuda") for name, value in request(folder, case).items()}
    binding, times = session.io_binding(), []
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(session.get_outputs()[0].name, "cuda", 0)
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
    parser.add_argument("--only", choices=["write", "build", "time"])
    parser.add_argument("--forms", type=lambda text: text.split(","), help="of those that each case has")
    parser.add_argument("--steps", type=int, default=0, help="also list so many of the slowest kinds of step")
    parser.add_argument("--build", default="", help="more options for `precast build`")
    parser.add_argument("--jobs", type=int, default=1, help="at a time, where they do not time anything")
    args = parser.parse_intermixed_args()
    forms = {case: [form for form in CASES[case] if form in (args.forms or [form])] for case in args.cases}
    args.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(args.jobs) as pool:
        stages = {
            "write": [
                [(write_original, case) for case in forms],
                [(write, case, form) for case in forms for form in forms[case]],
            ],
            "build": [[(build, case, form, args.build.split()) for case in forms for form in ["fp16", *forms[case]]]],
        }
        for jobs in (jobs for stage in stages if args.only in (None, stage) for jobs in stages[stage]):
            for job in [pool.submit(function, args.folder, *rest) for function, *rest in jobs]:
                job.result()
    for case in forms if args.only in (None, "time") else []:
        baseline, exact = measure(args.folder, case, "fp16", args.steps)
        print(f"{case} fp16: {baseline:.0f} us", flush=True)
        for form in forms[case]:
            microseconds, found = measure(args.folder, case, form, args.steps)
            error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
            speed = f"{baseline / microseconds:.2f}x (target {CASES[case][form]}x)"
            print(f"{case} {form}: {microseconds:.0f} us, {speed}, error {error:.2g}", flush=True)


if __name__ == "__main__":
    main()
