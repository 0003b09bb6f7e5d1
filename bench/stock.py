"""Times stock models, as their libraries export them, beside PyTorch on the same GPU.

Weights are seeded and fp16, the export has torch.onnx.export's defaults and a dynamic batch, and the build gets
`opt_shapes`. The peer is the faster of eager PyTorch and torch.compile with frozen weights, each in a CUDA graph.
Models export and compile side by side; builds and timings take turns. A time is the median of 40 requests in
microseconds, with inputs and outputs on the GPU, waited for.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cliffs
import torch
from run import HERE, RECORDED_CARD, Rows, best_time, is_within_bound, print_table
from stock_models import STOCK, halved, load
from torch import Tensor, nn

Feed = tuple[Tensor, ...]


def median_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[10:])


def graph_us(model: Callable[..., object], feed: Feed) -> float:
    for _ in range(3):
        model(*feed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(*feed)
    return median_us(graph.replay)


def error(found: Tensor, exact: Tensor) -> float:
    return float((found.float() - exact).norm() / exact.norm())


class Case:
    """One model's process. Figures go to a file as they come, so that a failure or the time limit loses no others."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.args = name, args
        self.stem = name.replace(":", "-")
        self.path: Path = args.folder / f"{self.stem}.onnx"

    def report(self, **figures: object) -> None:
        line = json.dumps({"case": self.name, **figures})
        with open(self.args.logs / "stock.jsonl", "a") as file:
            print(line, file=file)
        print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.report(**{f"{what}_failed": " ".join(str(failure).split())[:300]})

    def export(self, model: nn.Module, feed: Feed) -> None:
        names = [f"x{i}" for i in range(len(feed))]
        batches = (tuple({0: torch.export.Dim.AUTO} for _ in feed),)
        torch.onnx.export(model, feed, self.path, input_names=names, dynamic_shapes=batches, verbose=False)

    def time_precast(self, feed: Feed, exact: Tensor) -> None:
        import precast

        inputs = {f"x{i}": x for i, x in enumerate(feed)}
        shapes = ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in inputs.items())
        options = {"precision": "fp16", "opt_shapes": shapes, **dict(pair.split("=", 1) for pair in self.args.option)}
        start = time.perf_counter()
        session = precast.InferenceSession(self.path, device="cuda", **options)
        seconds = time.perf_counter() - start
        binding = session.io_binding()
        for name, x in inputs.items():
            binding.bind_ortvalue_input(name, x)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", 0)
        torch.cuda.synchronize()
        microseconds = median_us(lambda: session.run_with_iobinding(binding))
        found = torch.from_dlpack(binding.get_outputs()[0])
        self.report(microseconds=microseconds, error=error(found, exact), build_seconds=seconds)
        if self.args.profile:
            profile = session.profile({name: x.cpu().numpy() for name, x in inputs.items()})
            (self.args.logs / f"{self.stem}.profile.json").write_text(json.dumps(profile))
            self.report(launches=sum(step["launches"] for step in profile["steps"]))


def channels_last(model: nn.Module, feed: Feed) -> Feed:
    """Changes the model too."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(feed[0].dim())
    if layout is None:
        return feed
    model.to(memory_format=layout)
    return feed[0].contiguous(memory_format=layout), *feed[1:]


def measure(name: str, args: argparse.Namespace, gpu: Any, barrier: Any) -> None:
    def wait_for_others() -> None:
        with contextlib.suppress(threading.BrokenBarrierError):  # a case that is late or dead holds up no others
            barrier.wait(max(1, began + args.limit / 2 - time.monotonic()))

    began, case = time.monotonic(), Case(name, args)
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(args.build / "python"))
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    model, feed = load(STOCK[name], "cuda")
    exact = model(*feed)
    model, feed = halved(model, feed)
    case.report(peer_error=error(model(*feed), exact), card=torch.cuda.get_device_name())
    if args.recorded:  # from here on only the holder of the lock computes on the GPU
        wait_for_others()
    if not (args.reuse and case.path.exists()):
        with case.attempt("export"):
            case.export(model, feed)
    if args.recorded:
        with gpu, case.attempt("precast"):
            case.time_precast(feed, exact)
        return

    placed = channels_last(model, feed)
    compiled = torch.compile(model, options={"freezing": True})
    with torch._inductor.config.patch(freezing=True):
        with case.attempt("compile"):
            compiled(*placed)
        wait_for_others()
        with gpu:
            with case.attempt("precast"):
                case.time_precast(feed, exact)
            torch.backends.cudnn.benchmark = True
            for key, peer in {"compiled_graph": compiled, "eager_graph": model}.items():
                with case.attempt(key):
                    case.report(**{key: graph_us(peer, placed)})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"by default all of {', '.join(STOCK)}")
    parser.add_argument("--recorded", action="store_true", help="take the peer's times from peers_h100.jsonl")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build", help="CMake's build folder")
    parser.add_argument("--folder", type=Path, help="for the exports; BUILD/stock")
    parser.add_argument("--reuse", action="store_true", help="keep the exports that the folder has")
    parser.add_argument("--logs", type=Path, help="for stock.jsonl and profiles; FOLDER")
    parser.add_argument("--profile", action="store_true", help="also show what takes the most time above its floor")
    parser.add_argument("--option", action="append", default=[], help="for the builds: --option tuning_seconds=0")
    parser.add_argument("--limit", type=float, default=900, help="seconds, after which it reports what it has")
    args = parser.parse_args()
    args.cases = [case for case in STOCK if not args.models or {case, case.partition(":")[0]} & set(args.models)]
    if len(args.cases) < len(set(args.models)):
        parser.error(f"the models are {', '.join(STOCK)}")
    args.folder = args.folder or args.build / "stock"
    args.logs = args.logs or args.folder
    return args


def read_rows(args: argparse.Namespace) -> Rows:
    rows: Rows = {case: {} for case in args.cases}
    for figures in map(json.loads, (args.logs / "stock.jsonl").read_text().splitlines()):
        rows[figures.pop("case")] |= figures
    recorded = {line["case"]: line for line in map(json.loads, (HERE / "peers_h100.jsonl").read_text().splitlines())}
    for case, row in rows.items():
        if peer := best_time(recorded[case] if args.recorded and row.get("card") == RECORDED_CARD else row):
            row["peer"] = peer
    return {case: row for case, row in rows.items() if "microseconds" in row}


def main() -> int:
    args = parse_arguments()
    for folder in (args.folder, args.logs):
        folder.mkdir(parents=True, exist_ok=True)
    (args.logs / "stock.jsonl").write_text("")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    spawn = multiprocessing.get_context("spawn")
    shared = (args, spawn.Lock(), spawn.Barrier(len(args.cases)))
    workers = [spawn.Process(target=measure, args=(case, *shared)) for case in args.cases]
    deadline = time.monotonic() + args.limit
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()

    rows = read_rows(args)
    for case, row in rows.items():
        if "launches" in row:
            print(case)
            cliffs.print_kinds(json.loads((args.logs / f"{Case(case, args).stem}.profile.json").read_text()))
    print_table(rows, args.cases)
    missing = [case for case in args.cases if case not in rows]
    wrong = [case for case, row in rows.items() if not is_within_bound(case, row)]
    for problem, cases in {"not measured": missing, "past the bound of error": wrong}.items():
        if cases:
            print(f"{problem}: {', '.join(cases)}", file=sys.stderr)
    return int(bool(missing or wrong))


if __name__ == "__main__":
    sys.exit(main())
