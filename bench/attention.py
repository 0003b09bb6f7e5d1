"""On a GPU: attention alone, beside PyTorch's fastest back end in the same run.

    python bench/attention.py [CASE-PATTERN...] [--tactics PATTERN...] [--build-only]

A case is named MASK:BATCHxHEADSxTOKENSxWIDTH. Queries, keys and values are the model's float16 inputs. A time is the
median of one request in microseconds, with inputs and outputs on the GPU, waited for; the peer runs in a CUDA graph.
The error is against float32. `--tactics` times each of those patterns in place of the build's own choice, and
`--build-only` fills the cache for a later run.
"""

import argparse
import fnmatch
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import onnx.parser

import precast

WINDOW = 64
MASKED = "y = Attention(q, k, v, mask)"
# For each mask: its input, and the nodes.
MASKS = {
    "full": ("", "y = Attention(q, k, v)"),
    "causal": ("", "y = Attention<is_causal=1>(q, k, v)"),
    "padding": (", float16[b,1,1,n] mask", MASKED),  # -10000 after each row's length
    "window": (", float16[b,1,n,n] mask", MASKED),  # float16's lowest number outside a sliding window
    "boolean": (", bool[n,n] mask", MASKED),  # causal, as a tensor
    "bias": (", float16[1,h,n,n] mask", MASKED),  # random, as for relative positions
}


class Case(NamedTuple):
    mask: str
    batch: int
    heads: int
    tokens: int
    width: int

    def __str__(self) -> str:
        return f"{self.mask}:{self.batch}x{self.heads}x{self.tokens}x{self.width}"


CASES = [
    *(
        Case(mask, 16384 // tokens, 2048 // width, tokens, width)
        for width in (64, 128)
        for mask in ("full", "causal")
        for tokens in (512, 1024, 2048, 4096, 8192)
    ),
    Case("causal", 1, 32, 2048, 64),
    Case("full", 4, 12, 1500, 64),
    Case("full", 16, 16, 257, 64),
    Case("full", 2, 8, 4096, 40),
    Case("full", 2, 8, 1024, 80),
    Case("full", 2, 8, 256, 160),
    Case("full", 4, 8, 2048, 256),
    Case("full", 1, 1, 4096, 512),
    Case("padding", 32, 12, 384, 64),
    Case("padding", 4, 12, 2048, 64),
    Case("window", 4, 12, 2048, 64),
    Case("boolean", 4, 16, 4096, 128),
    Case("bias", 8, 12, 256, 64),
    Case("bias", 4, 16, 2048, 64),
]


def open_case(case: Case, tactic: str | None) -> precast.InferenceSession | None:
    """None if the case has no such tactic."""
    mask, nodes = MASKS[case.mask]
    operand = f"float16[{case.batch},{case.heads},{case.tokens},{case.width}]"
    if tactic:  # one kernel then serves all sizes
        operand = f"float16[b,{case.heads},n,{case.width}]" if case.mask in ("full", "causal") else operand
    for symbol, size in {"b,": f"{case.batch},", "h,": f"{case.heads},", "n": f"{case.tokens}"}.items():
        mask = mask.replace(symbol, size)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23]>
        attention ({operand} q, {operand} k, {operand} v{mask}) => ({operand} y) {{ {nodes} }}"""
    )
    options: dict[str, Any] = (
        {"prefer_tactics": tactic, "disable_tactics": "decode*", "tuning_seconds": 0} if tactic else {}
    )
    session = precast.InferenceSession(model.SerializeToString(), device="cuda", **options)
    return session if not tactic or fnmatch.filter(session.explain().replace(",", " ").split(), tactic) else None


def make_feed(case: Case) -> dict[str, Any]:
    import torch

    feed = {name: torch.randn(*case[1:], device="cuda").half() for name in "qkv"}
    at = torch.arange(case.tokens, device="cuda")
    if case.mask == "padding":
        lengths = torch.linspace(case.tokens, 0.6 * case.tokens, case.batch, device="cuda")
        feed["mask"] = torch.where(at < lengths.view(-1, 1, 1, 1), 0, -10000).half()
    elif case.mask == "window":
        feed["mask"] = torch.where((at - at[:, None]).abs() <= WINDOW, 0, -65504).half().repeat(case.batch, 1, 1, 1)
    elif case.mask == "boolean":
        feed["mask"] = at <= at[:, None]
    elif case.mask == "bias":
        feed["mask"] = torch.randn(1, case.heads, case.tokens, case.tokens, device="cuda").half()
    return feed


def median_us(call: Callable[[], Any]) -> float:
    import torch

    times = []
    for _ in range(25):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[5:])


def attend(case: Case, feed: dict[str, Any]) -> Any:
    import torch

    return torch.nn.functional.scaled_dot_product_attention(*feed.values(), is_causal=case.mask == "causal")


def time_peer(case: Case, feed: dict[str, Any]) -> tuple[float, str]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    times: list[tuple[float, str]] = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        if len(times) == 2:
            break
        with sdpa_kernel(backend), suppress(RuntimeError):  # a back end refuses what it lacks
            attend(case, feed)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                attend(case, feed)
            times.append((median_us(graph.replay), backend.name.split("_")[0].lower()))
    return min(times)


def time_session(session: precast.InferenceSession, feed: dict[str, Any], y: Any) -> float:
    binding = session.io_binding()
    for name, tensor in feed.items():
        binding.bind_ortvalue_input(name, tensor)
    binding.bind_ortvalue_output("y", y.fill_(float("nan")))
    binding.synchronize_inputs()
    return median_us(lambda: session.run_with_iobinding(binding))


def report(case: Case, sessions: dict[str, precast.InferenceSession]) -> None:
    import torch

    feed = make_feed(case)
    exact = attend(case, {name: x.float() if x.is_floating_point() else x for name, x in feed.items()})
    peer, backend = time_peer(case, feed)
    peer_error = (attend(case, feed) - exact).norm() / exact.norm()
    flops = 4 * case.batch * case.heads * case.tokens**2 * case.width / (2 if case.mask in ("causal", "boolean") else 1)
    print(f"{case!s:26} {backend:34} {peer:7.1f} us {flops / peer / 1e6:4.0f} TFLOP/s        error {peer_error:.1e}")
    y = torch.empty_like(feed["q"])
    for name, session in sessions.items():
        ours = time_session(session, feed, y)
        error = (y - exact).norm() / exact.norm()
        figures = f"{ours:7.1f} us {flops / ours / 1e6:4.0f} TFLOP/s {peer / ours:5.2f}x error {error:.1e}"
        print(f"{'':26} {name:34} {figures}", flush=True)


def chosen_tactic(session: precast.InferenceSession) -> str:
    return next((word for word in session.explain().split() if word.startswith("attention.")), "unfused")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["*"])
    parser.add_argument("--tactics", nargs="+", default=[None])
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # PyTorch warns of each back end that refuses
    cases = [case for pattern in arguments.cases for case in CASES if fnmatch.fnmatch(str(case), pattern)]
    for case in cases:
        with ThreadPoolExecutor(2) as pool:
            opened = pool.map(open_case, [case] * len(arguments.tactics), arguments.tactics)
        sessions = {tactic or chosen_tactic(s): s for tactic, s in zip(arguments.tactics, opened, strict=True) if s}
        if not arguments.build_only:
            report(case, sessions)


if __name__ == "__main__":
    main()
