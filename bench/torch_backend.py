"""Times a case through torch.compile(backend="precast"), as peers.py times PyTorch's own backend.

python torch_backend.py [CASE]     on a GPU in fp16; bert:mixed by default, or any case with one output

With WAIT_FOR=FILE it compiles, and then waits to time until that file exists, so that other work can share the card
during the compile.
"""

import json
import os
import sys
import time

import cases
import peers
import torch
import workloads

from precast.torch_backend import compile_graph, live_sessions


def main(case: str) -> None:
    name = cases.model_of(case)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape
    model = workloads.load(name).cuda()
    feeds = [[x.cuda() for x in workloads.WORKLOADS[name].inputs(*size).values()] for size in cases.sizes(case)]
    exact = [model(*feed) for feed in feeds[:8]]
    model.half()
    feeds = [[x.half() if x.is_floating_point() else x for x in feed] for feed in feeds]
    compiled = torch.compile(model, backend=compile_graph, dynamic=cases.is_mixed(case) or None)

    def report(**figures: object) -> None:
        print(json.dumps({"case": case, **figures}), flush=True)

    start = time.perf_counter()
    for feed in feeds:
        compiled(*feed)
    report(compile_s=round(time.perf_counter() - start, 1), engines=len(live_sessions()))
    while not os.path.exists(os.environ.get("WAIT_FOR", ".")):
        time.sleep(0.05)
    report(compiled=peers.time_us(compiled, feeds))
    for label, call in ("fp16_error", compiled), ("peer_fp16_error", model):
        errors = [((call(*feed).float() - y).norm() / y.norm()).item() for feed, y in zip(feeds, exact, strict=False)]
        report(**{label: float(f"{max(errors):.2g}")})
    report(eager=peers.time_us(model, feeds))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "bert:mixed")
