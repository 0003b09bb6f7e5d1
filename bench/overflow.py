"""Times the fixed cases at precision=fp16 with the overflow check and without, taking turns.

The float32 exports are used: a model that is float16 already narrows nothing, and so has no checks.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cases
import gpu
import timing

HERE = Path(__file__).resolve().parent
TURNS, RUNS = 10, 10


def engine_path(args: argparse.Namespace, model: str, check: str) -> Path:
    path: Path = args.folder / f"{model}.check-{check}.precast"
    return path


def build(args: argparse.Namespace, model: str, chosen: list[str], check: str) -> None:
    shapes = [gpu.shape_text(cases.read_prepared(args.folder, case).requests[0]) for case in chosen]
    command = [args.build / "precast", "build", cases.model_path(args.folder, model, half=False), "--device", "cuda"]
    command += ["--output", engine_path(args, model, check), "--precision", "fp16", f"--overflow-check={check}"]
    command += ["--min-shapes", shapes[0], "--opt-shapes", shapes[len(shapes) // 2], "--max-shapes", shapes[-1]]
    start = time.perf_counter()
    subprocess.run([*command, *args.flag], check=True, stdout=subprocess.DEVNULL)
    print(f"{model}: built in {time.perf_counter() - start:.1f} s with the check {check}", flush=True)


def cost_of_check(args: argparse.Namespace, engines: list[timing.Engine], case: str) -> float:
    requests = [[engine.request(cases.read_prepared(args.folder, case).requests[0])] for engine in engines]
    times: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for engine, request, own in zip(engines, requests, times, strict=True):
            own += engine.time(request, RUNS)
    checked, unchecked = map(statistics.median, times)
    print(f"{case:14} {checked:9.1f} µs with, {unchecked:9.1f} without: {checked / unchecked:.3f}", flush=True)
    if engines[0].counter("wide_runs"):
        sys.exit(f"{case} has overflowed")
    return checked / unchecked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=cases.FIXED_CASES, help="that `run.py --prepare-only` has prepared")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build", help="CMake's build folder")
    parser.add_argument("--folder", type=Path, help="of models and requests; BUILD/workloads")
    parser.add_argument("--flag", action="append", default=[], help="for `precast build`: --flag=--tactics=own")
    parser.add_argument("--only", choices=["build", "time"], help="one half of the work")
    args = parser.parse_args()
    args.folder = args.folder or args.build / "workloads"
    costs = []
    for model in dict.fromkeys(map(cases.model_of, args.cases)):
        chosen = [case for case in args.cases if cases.model_of(case) == model]
        for check in ("on", "off") if args.only != "time" else ():
            build(args, model, chosen, check)
        if args.only != "build":
            engines = [timing.Engine(args.build, engine_path(args, model, check)) for check in ("on", "off")]
            costs += [cost_of_check(args, engines, case) for case in chosen]
            for engine in engines:
                engine.close()
    if costs:
        print(f"geometric mean of {len(costs)} cases: {statistics.geometric_mean(costs):.3f}")


if __name__ == "__main__":
    main()
