"""Times PyTorch, the fastest peer that runs on the benchmark card, on the workloads in fp16.

    python peers.py OUT.jsonl [--autotune] [CASE ...]     CASE is like bert:8x128 or bert:mixed

A figure is the median wall time of one request, inputs already on the GPU, waited for. A mixed
case gives the mean over a stream of changing shapes. Cases compile side by side, one process
each, and are timed one at a time. With WAIT_FOR set, the compiled models are timed once that file
exists, so that compiling can share the machine with other work.
"""

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import cases

COMPILE_LIMIT_S = float(os.environ.get("COMPILE_LIMIT_S", 300))


def time_us(call: Callable[..., object], feeds: list[list[Any]]) -> float:
    import torch

    times = []
    for feed in feeds if len(feeds) > 1 else feeds * 60:
        start = time.perf_counter()
        call(*feed)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return round(statistics.mean(times) if len(feeds) > 1 else statistics.median(times), 1)


def graph_us(model: Callable[..., object], feed: list[Any]) -> float:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(*feed)
    return time_us(graph.replay, [[]])


def measure(case: str, autotune: bool, out: str, gpu: Any, barrier: list[Any]) -> None:
    import torch
    import workloads

    def report(**figures: object) -> None:
        with open(out, "a") as file:
            print(json.dumps({"case": case, **figures}), file=file)

    def meet(timeout: float) -> None:
        try:
            barrier.pop(0).wait(timeout)
        except Exception:  # a case that is late or dead must not hold up the others
            pass

    def first(result: Any) -> Any:
        return (result[0] if isinstance(result, tuple) else result).float()

    def place(tensor: Any, dtype: Any) -> Any:
        tensor = tensor.cuda().to(dtype) if tensor.is_floating_point() else tensor.cuda()
        return tensor.contiguous(memory_format=torch.channels_last) if name == "resnet50" else tensor

    name, _, spec = case.partition(":")
    sizes = cases.sizes(case)
    fixed = spec != "mixed" and name != "maskrcnn"
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    if not fixed:  # cuDNN's attention plans anew for each shape
        torch.backends.cuda.enable_cudnn_sdp(False)
    model = workloads.load(name).cuda().to(memory_format=torch.channels_last)
    raw = [list(workloads.WORKLOADS[name].inputs(*size).values()) for size in sizes]
    exact = first(model(*(place(t, torch.float32) for t in raw[0])))
    if name == "maskrcnn":
        model.forward, dtype = torch.autocast("cuda", torch.float16)(model.forward), torch.float32
    else:
        model, dtype = model.half(), torch.float16
    feeds = [[place(t, dtype) for t in feed] for feed in raw]
    meet(120)

    with gpu:
        time_us(model, feeds)
        report(eager=time_us(model, feeds))
        if fixed:
            error = ((first(model(*feeds[0])) - exact).norm() / exact.norm()).item()
            report(eager_graph=graph_us(model, feeds[0]), fp16_error=float(f"{error:.2g}"))
    meet(120)

    torch._dynamo.config.capture_dynamic_output_shape_ops = name == "matcher"
    options = {"freezing": True, "max_autotune": autotune, "coordinate_descent_tuning": autotune}
    start = time.perf_counter()
    try:
        compiled = torch.compile(model, dynamic=True if spec == "mixed" else None, options=options)
        with torch._inductor.config.patch(freezing=True):
            for feed in feeds:
                compiled(*feed)
        report(compile_s=round(time.perf_counter() - start))
    except Exception as error:
        report(compile_failed=str(error)[:200])
        compiled = None
    meet(COMPILE_LIMIT_S - (time.perf_counter() - start))

    while not os.path.exists(os.environ.get("WAIT_FOR", ".")):
        time.sleep(0.1)

    if compiled is not None:
        with gpu, torch._inductor.config.patch(freezing=True):
            time_us(compiled, feeds)
            report(compiled=time_us(compiled, feeds))
            if fixed:
                report(compiled_graph=graph_us(compiled, feeds[0]))
            elif name == "bert":  # the best that bucketing could do: a graph ready for every shape
                report(compiled_graph=round(statistics.mean(graph_us(compiled, feed) for feed in feeds), 1))


if __name__ == "__main__":
    words = [word for word in sys.argv[2:] if word != "--autotune"] or cases.GPU_CASES
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    spawn = multiprocessing.get_context("spawn")
    shared = ("--autotune" in sys.argv, sys.argv[1], spawn.Lock(), [spawn.Barrier(len(words)) for _ in range(3)])
    workers = [spawn.Process(target=measure, args=(word, *shared)) for word in words]
    deadline = time.monotonic() + COMPILE_LIMIT_S + 150
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
    rows: dict[str, dict[str, float]] = {word: {} for word in words}
    with open(sys.argv[1]) as lines:
        for figures in map(json.loads, lines):
            rows[figures.pop("case")] |= figures
    for word, row in rows.items():
        print(word, row)
