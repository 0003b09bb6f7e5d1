"""Prints Precast's time and error beside the peer's, for each case. docs/performance.md has the method."""

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cases

HERE = Path(__file__).resolve().parent
RECORDED_CARD = "NVIDIA H100 80GB HBM3"
MOST_UNPAIRED_MATCHES = 0.05
PEER_WAYS = ["eager", "eager_graph", "compiled", "compiled_graph", "best_graph"]
Rows = dict[str, dict[str, Any]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as bert:8x128, or a model's name; by default the 14 usual ones")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build", help="CMake's build folder")
    parser.add_argument("--folder", type=Path, help="for models and requests, which are kept; BUILD/workloads")
    parser.add_argument("--logs", type=Path, help="for build logs, profiles and results.json; FOLDER")
    parser.add_argument("--peer", type=Path, help="what peers.py wrote on this card; any card but an H100 needs it")
    parser.add_argument("--profile", action="store_true", help="write each case's time per step")
    parser.add_argument("--hints", action="store_true", help="give a model with only fixed cases their shapes")
    parser.add_argument("--flag", action="append", default=[], help="for `precast build`: --flag=--tactics=own")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="on the CPU")
    parser.add_argument("--prepare-only", action="store_true", help="export the models and stop")
    args = parser.parse_args()
    usual = cases.GPU_CASES if args.device == "gpu" else cases.CPU_CASES
    known = usual + cases.FURTHER_CASES if args.device == "gpu" else usual
    if unknown := set(args.cases) - {*known, *map(cases.model_of, known)}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    args.cases = [case for case in known if {case, cases.model_of(case)} & set(args.cases or usual)]
    args.folder = args.folder or args.build / "workloads"
    args.logs = args.logs or args.folder
    return args


def prepare(args: argparse.Namespace) -> None:
    missing = {cases.model_of(case) for case in args.cases if not cases.prepared_path(args.folder, case).exists()}
    exports = {name: subprocess.Popen([sys.executable, HERE / "prepare.py", args.folder, name]) for name in missing}
    if failed := [name for name, export in exports.items() if export.wait()]:
        sys.exit(f"could not export {', '.join(failed)}")


def measure(args: argparse.Namespace) -> Rows:
    """Each model has a process of its own, so that a failure costs only its own rows."""
    measure_model = importlib.import_module(args.device).measure_model
    rows: Rows = {}
    for model in dict.fromkeys(map(cases.model_of, args.cases)):
        chosen = [case for case in args.cases if cases.model_of(case) == model]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                rows |= pool.submit(measure_model, args, model, chosen).result()
            except Exception as error:
                print(f"{model} failed: {error}", file=sys.stderr, flush=True)
        (args.logs / "results.json").write_text(json.dumps(rows, indent=1))
    return rows


def best_time(figures: dict[str, Any]) -> float | None:
    """The peer's fastest way to run a case."""
    return min((figures[way] for way in PEER_WAYS if way in figures), default=None)


def add_peer(args: argparse.Namespace, rows: Rows) -> None:
    figures: dict[str, dict[str, Any]] = {}
    for line in map(json.loads, (args.peer or HERE / "peers_h100.jsonl").read_text().splitlines()):
        figures.setdefault(line["case"], {}).update(line)
    for case, row in rows.items():
        if (args.peer or row["card"] == RECORDED_CARD) and (peer := best_time(figures.get(case, {}))):
            row["peer"] = peer


def print_table(rows: Rows, averaged: list[str]) -> None:
    columns = {
        "microseconds": ("Precast µs", ".0f"),
        "peer": ("peer µs", ".0f"),
        "speedup": ("speed-up", ".2f"),
        "error": ("error", ".2g"),
        "peer_error": ("peer's error", ".2g"),
        "python": ("Python µs", ".0f"),
        "first_pass": ("first pass µs", ".0f"),
        "launches": ("kernels", "d"),
        "build_seconds": ("build s", ".1f"),
    }
    for row in rows.values():
        row["speedup"] = row["peer"] / row["microseconds"] if "peer" in row else None
    shown = {key: form for key, form in columns.items() if any(row.get(key) is not None for row in rows.values())}
    print(f"{'case':18}", *(f"{title:>13}" for title, _ in shown.values()))
    for case, row in rows.items():
        cells = ("" if row.get(key) is None else format(row[key], spec) for key, (_, spec) in shown.items())
        print(f"{case:18}", *(f"{cell:>13}" for cell in cells))
    if speedups := [row["speedup"] for case, row in rows.items() if case in averaged and row["speedup"]]:
        print(f"geometric mean of {len(speedups)} fixed cases: {statistics.geometric_mean(speedups):.2f}")


def is_within_bound(case: str, row: dict[str, Any]) -> bool:
    """Twice the peer's error in fp16, and 1e-4 in fp32. Twice the peer's would pass 16% of wrong matches."""
    if cases.model_of(case) == "matcher":
        return bool(row["error"] <= MOST_UNPAIRED_MATCHES)
    if "peer_error" not in row:
        return bool(row["error"] <= 1e-4)
    return all(row[key] <= 2 * row[f"peer_{key}"] for key in ("error", "chained_error") if key in row)


def main() -> int:
    args = parse_arguments()
    sys.path.insert(0, str(args.build / "python"))
    for folder in (args.folder, args.logs):
        folder.mkdir(parents=True, exist_ok=True)
    prepare(args)
    if args.prepare_only:
        return 0
    rows = measure(args)
    if args.device == "gpu" and rows:
        add_peer(args, rows)
        print(next(iter(rows.values()))["card"])
    print_table(rows, cases.FIXED_CASES)
    if wrong := [case for case, row in rows.items() if not is_within_bound(case, row)]:
        print(f"past the bound of error: {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong) or len(rows) < len(args.cases))


if __name__ == "__main__":
    sys.exit(main())
