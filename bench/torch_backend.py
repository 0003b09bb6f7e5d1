"""Times cases through torch.compile, with Precast and with Inductor as the backend, on a GPU in fp16.

    python torch_backend.py [--freezing] [--backend NAME] [CASE ...]     any cases with one output

A figure is the wall time of one call, waited for, as in peers.py. Neither side is put in a CUDA graph by the caller.
The cases compile side by side, a process each, and are timed one at a time.
"""

import argparse
import json
import multiprocessing
import time
from typing import Any

import cases
import peers


def measure(case: str, backend: str, freezing: bool, compiled_all: Any, gpu: Any) -> None:
    import torch
    import torch._inductor.config
    import workloads

    from precast.torch_backend import compile_graph, live_sessions

    name = cases.model_of(case)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape
    torch._inductor.config.freezing = freezing
    try:
        model = workloads.load(name).cuda()
        feeds = [[x.cuda() for x in workloads.WORKLOADS[name].inputs(*size).values()] for size in cases.sizes(case)]
        exact = model(*feeds[0])
        model.half()
        feeds = [[x.half() if x.is_floating_point() else x for x in feed] for feed in feeds]
        compiler = compile_graph if backend == "precast" else backend
        compiled = torch.compile(model, backend=compiler, dynamic=cases.is_mixed(case) or None)
        start = time.perf_counter()
        for feed in feeds:
            compiled(*feed)
        figures = {"compile_s": round(time.perf_counter() - start, 1), "engines": len(live_sessions())}
    finally:
        compiled_all.wait()
    with gpu:
        peers.time_us(compiled, feeds)
        figures["compiled"] = peers.time_us(compiled, feeds)
        figures["fp16_error"] = float(f"{(compiled(*feeds[0]).float() - exact).norm() / exact.norm():.2g}")
        print(json.dumps({"case": case, "backend": backend, "freezing": freezing, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["bert:1x128", "bert:32x384", "resnet50:1", "resnet50:64"])
    parser.add_argument("--freezing", action="store_true")
    parser.add_argument("--backend", action="append", choices=["precast", "inductor"])
    arguments = parser.parse_args()
    jobs = [(case, backend) for case in arguments.cases for backend in arguments.backend or ("precast", "inductor")]
    spawn = multiprocessing.get_context("spawn")
    shared = arguments.freezing, spawn.Barrier(len(jobs)), spawn.Lock()
    workers = [spawn.Process(target=measure, args=(*job, *shared)) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
