"""Exports one workload, and writes its cases' requests with PyTorch's answers.

python prepare.py FOLDER NAME
"""

import copy
import pickle
import statistics
import sys
import warnings
from pathlib import Path

import cases
import compare
import torch
import workloads
from torch import Tensor, nn

CHECKED_REQUESTS = 8


def answer(model: nn.Module, feed: dict[str, Tensor]) -> list[cases.Array]:
    weight = next(model.parameters())
    result = model(*(x.to(weight) if x.is_floating_point() else x.to(weight.device) for x in feed.values()))
    outputs = result if isinstance(result, tuple) else (result,)
    return [(y.float() if y.is_floating_point() else y).cpu().numpy() for y in outputs[:3]]


def last_logits(model: nn.Module, first: cases.Feed, steps: int) -> cases.Array:
    """Of decoding steps that each read the cache of the one before."""
    weight = next(model.parameters())
    cache = [torch.from_numpy(x).to(weight) for x in list(first.values())[2:]]
    for step in range(steps):
        token = [torch.from_numpy(x).to(weight.device) for x in cases.decoded_token(first, step).values()]
        logits, *cache = model(*token, *cache)
    result: cases.Array = logits.float().cpu().numpy()
    return result


def prepare_case(case: str, exact: nn.Module, half: nn.Module | None) -> cases.Prepared:
    name = cases.model_of(case)
    sizes = cases.sizes(case)
    stride = max(len(sizes) // CHECKED_REQUESTS, 1)
    if case == "decoder:mixed":  # the timed steps make their own inputs, each from the one before
        sizes, stride = sizes[::stride], 1
    torch.manual_seed(1)
    feeds = [workloads.WORKLOADS[name].inputs(*size) for size in sizes]
    answers = {i: answer(exact, feeds[i]) for i in range(0, len(feeds), stride)}
    peer_error = None
    if half is not None:
        with torch.autocast("cuda", torch.float16, enabled=name == "maskrcnn"):
            peer_error = statistics.mean(compare.error(name, answer(half, feeds[i]), y) for i, y in answers.items())
    prepared = cases.Prepared([{key: x.numpy() for key, x in feed.items()} for feed in feeds], answers, peer_error)
    if case == "decoder:mixed" and half is not None:
        expected, peers = (last_logits(model, prepared.requests[0], len(cases.sizes(case))) for model in (exact, half))
        prepared.chained = expected, compare.relative_error(peers, expected)
    return prepared


def prepare(folder: Path, name: str) -> None:
    gpu = torch.cuda.is_available()
    model = workloads.load(name)
    if name not in map(cases.model_of, cases.FURTHER_CASES):
        workloads.export(name, model, cases.model_path(folder, name, half=False))
    half = None
    if gpu:
        model = model.cuda()
        half = model if name == "maskrcnn" else copy.deepcopy(model).half()
        if name not in cases.MIXED_PRECISION:
            workloads.export(name, half, cases.model_path(folder, name, half=True))
    for case in cases.GPU_CASES + cases.FURTHER_CASES if gpu else cases.CPU_CASES:
        if cases.model_of(case) == name:
            cases.prepared_path(folder, case).write_bytes(pickle.dumps(prepare_case(case, model, half)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    prepare(Path(sys.argv[1]), sys.argv[2])
