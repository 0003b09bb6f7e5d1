"""Quantised models on the CPU: int8 files in turns with ONNX Runtime, and an int4 decoder with its float32 original.

    python quantised_cpu.py FOLDER [--threads N] [CASE ...]

The models are written into FOLDER on first use. A time is the median of one request, in milliseconds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import quantised

import precast

CASES = {
    "minilm:1x32": ["dynamic", "int8"],
    "minilm:8x128": ["dynamic", "int8"],
    "resnet18:1": ["unsigned", "int8"],
    "resnet18:8": ["unsigned", "int8"],
    "decoder:1x64": ["int4"],
}
# The pause is long enough for the other engine's threads to stop spinning.
ROUNDS, RUNS, PAUSE_SECONDS = 3, 4, 0.1


def in_turns(runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            for _ in range(RUNS):
                start = time.perf_counter()
                run()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def measure(folder: Path, case: str, form: str, threads: int) -> dict[str, float]:
    feed, path = dict(np.load(quantised.request_file(folder, case))), quantised.model_file(folder, case, form)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    ours = partial(precast.InferenceSession, device="cpu", threads=threads)
    sessions = {"Precast": ours(path), "ONNX Runtime": onnxruntime.InferenceSession(path, options)}
    if form == "int4":
        sessions["Precast in float32"] = ours(quantised.model_file(folder, case, "float"))
    return in_turns({name: partial(session.run, None, feed) for name, session in sessions.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_intermixed_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for case in args.cases:
        if not quantised.request_file(args.folder, case).exists():
            quantised.write_original(args.folder, [case])
        for form in CASES[case]:
            if not quantised.model_file(args.folder, case, form).exists():
                quantised.write(args.folder, case, form)
            times = measure(args.folder, case, form, args.threads)
            print(f"{case} {form}:", ", ".join(f"{name} {value:.1f}" for name, value in times.items()), flush=True)


if __name__ == "__main__":
    main()
