"""Looks for cliffs in many architectures, from both of PyTorch's exporters, in fp16 on a GPU.

A cliff is a step that takes a tenth of its model's time, over 20 microseconds, and over 3 times its floor. Models
export and build side by side, and are then profiled in turn. Each answer is checked against PyTorch in fp32.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cliffs
import compare
import numpy as np

HERE = Path(__file__).resolve().parent
EXPORTERS = ["dynamo", "torchscript"]


def prepare(args: argparse.Namespace, name: str, exporter: str) -> str:
    """Writes an engine, and beside it the inputs and PyTorch's answers. Returns the error of a build that fails."""
    import onnxruntime
    import torch
    from stock_models import halved, load
    from sweep_models import SWEEP

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    stem = args.folder / f"{name}-{exporter}"
    model, feed = load(SWEEP[name], "cuda")
    exact = model(*feed).cpu().numpy()
    model, feed = halved(model, feed)
    inputs = {f"x{i}": x.cpu().numpy() for i, x in enumerate(feed)}
    np.savez(stem, **inputs, exact=exact, peer_error=compare.relative_error(model(*feed).cpu().numpy(), exact))
    path = stem.with_suffix(".onnx")
    torch.onnx.export(model, feed, path, input_names=list(inputs), dynamo=exporter == "dynamo", verbose=False)
    del model, feed
    torch.cuda.empty_cache()
    command = [args.build / "precast", "build", path, "--output", stem.with_suffix(".precast"), "--device", "cuda"]
    command += ["--precision", "fp16", "--tuning-seconds", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])  # raises if the export is at fault
    return f"status {result.returncode}: {result.stderr}" if result.returncode else ""


def prepare_all(args: argparse.Namespace) -> bool:
    """Whether each model that PyTorch could export has an engine."""
    from sweep_models import FAMILIES, SWEEP

    names = [name for word in args.models or SWEEP for name in FAMILIES.get(word, [word])]
    if unknown := [name for name in names if name not in SWEEP]:
        sys.exit(f"no such model: {', '.join(unknown)}; there are {', '.join([*FAMILIES, *SWEEP])}")
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {(n, e): pool.submit(prepare, args, n, e) for n in names for e in args.exporter or EXPORTERS}
        for (name, exporter), job in jobs.items():
            if failure := job.exception() or job.result():
                missing = "valid export" if job.exception() else "ENGINE"
                print(f"{name}-{exporter} has no {missing}: {' '.join(str(failure).split())[:300]}", flush=True)
    return not any(job.result() for job in jobs.values() if not job.exception())


def profile(args: argparse.Namespace, engine: Path) -> bool:
    """Whether the answer is within twice PyTorch's error in fp16, and there is no cliff."""
    import precast

    saved = np.load(engine.with_suffix(".npz"))
    session = precast.InferenceSession(engine, device="cuda")
    feed = {port.name: saved[port.name] for port in session.get_inputs()}
    error, peer_error = compare.relative_error(session.run(None, feed)[0], saved["exact"]), float(saved["peer_error"])
    result = session.profile(feed)
    (args.logs / f"{engine.stem}.profile.json").write_text(json.dumps(result))
    floor, right = sum(map(cliffs.floor_of, result["steps"])), error <= 2 * peer_error
    print(f"{engine.stem}: {result['microseconds']:.0f} µs, floor {floor:.0f};", end=" ")
    print(f"error {error:.2g}, PyTorch's {peer_error:.2g}{'' if right else ': PAST THE BOUND'}")
    cliffs.print_kinds(result, 3)
    found = cliffs.find_cliffs(result)
    for step in found:
        verdict = "excepted" if cliffs.is_excepted(step) else "CLIFF"
        print(f"    {verdict} {step['microseconds']:.0f} µs, floor {cliffs.floor_of(step):.0f}:", end=" ")
        print(cliffs.kind_of(step), step["node"])
    sys.stdout.flush()
    return right and all(map(cliffs.is_excepted, found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="names or families from sweep_models.py; by default all")
    parser.add_argument("--exporter", choices=EXPORTERS, action="append", help="by default both")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build", help="CMake's build folder")
    parser.add_argument("--folder", type=Path, help="for exports and engines, all of which are profiled; BUILD/sweep")
    parser.add_argument("--logs", type=Path, help="for the profiles; FOLDER")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="exports at a time")
    parser.add_argument("--only", choices=["prepare", "profile"], help="one of the two halves")
    args = parser.parse_args()
    args.folder = args.folder or args.build / "sweep"
    args.logs = args.logs or args.folder
    for folder in (args.folder, args.logs):
        folder.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(args.build / "python"))
    built = args.only == "profile" or prepare_all(args)
    if args.only == "prepare":
        return int(not built)
    clean = [profile(args, engine) for engine in sorted(args.folder.glob("*.precast"))]
    print(f"{sum(clean)} of {len(clean)} engines are right and have no cliff")
    return int(not (built and clean and all(clean)))


if __name__ == "__main__":
    sys.exit(main())
