"""On a GPU: a decoding step's attention over caches that stay in place, beside PyTorch's in the same run.

    python bench/attention_cache.py [--tactics PATTERN...] [--build-only]

Sixteen layers of a 1.2B decoder's attention, with nothing between them: each rotates, appends and attends. The peer
only attends, in a CUDA graph, and has no form for ragged lengths. Times are microseconds for a layer.
"""

import argparse
from typing import Any

import numpy as np
import onnx.parser
from attention import median_us

import precast

LAYERS, HEADS, SHARED, WIDTH, ROOM, PAGE = 16, 32, 8, 64, 2048, 64
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]
BYTES_A_MICROSECOND = 3e6
CASES = {"1": [1025], "16": [1025] * 16, "64": [1025] * 64, "64 ragged": [2 + 31 * row for row in range(64)]}


def make_model(paged: bool) -> bytes:
    tokens = "b" if paged else "b,s"
    cache = f"float16[n,{PAGE},{SHARED},{WIDTH}]" if paged else f"float16[b,{SHARED},p,{WIDTH}]"
    inputs = [f"float16[{tokens},{n * WIDTH}] {name}" for name, n in {"q0": HEADS, "k": SHARED, "v": SHARED}.items()]
    inputs += [f"{cache} {name}" for name in CACHES]
    inputs += ["int32[c] starts, int32[r] lasts, int32[r,w] table" if paged else "int32[b] lasts, int32 total"]
    operator, tables = ("PagedAttention", "starts, lasts, table") if paged else ("GroupQueryAttention", "lasts, total")
    nodes = [
        f"""q{i + 1}, new_k{i}, new_v{i} = com.microsoft.{operator}
            <num_heads={HEADS}, kv_num_heads={SHARED}, do_rotary=1>(q{i}, k, v, k{i}, v{i}, {tables}, cos, sin)"""
        for i in range(LAYERS)
    ]
    outputs = [f"q{LAYERS}", *(f"new_{name}" for name in CACHES)]
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        layers ({", ".join(inputs)}) => ({", ".join(outputs)}) {{ {" ".join(nodes)} }}"""
    )
    angles = np.arange(ROOM)[:, None] * 1e4 ** -np.linspace(0, 1, WIDTH // 2)
    for name, table in {"cos": np.cos(angles), "sin": np.sin(angles)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float16), name))
    return bytes(model.SerializeToString())


def time_session(session: precast.InferenceSession, paged: bool, lengths: list[int], caches: list[Any]) -> float:
    import torch

    batch = len(lengths)
    tokens = (batch,) if paged else (batch, 1)
    feed = {name: torch.randn(*tokens, n * WIDTH).half() for name, n in {"q0": HEADS, "k": SHARED, "v": SHARED}.items()}
    feed["lasts"] = torch.tensor(lengths).int() - 1
    binding = session.io_binding()
    if paged:
        feed["starts"] = torch.arange(batch + 1).int()
        feed["table"] = torch.randperm(batch * ROOM // PAGE).view(batch, -1).int()
    else:
        binding.bind_cpu_input("total", np.array(max(lengths), np.int32))
    feed = {name: x.cuda() for name, x in feed.items()}
    for name, cache in zip(CACHES, caches, strict=True):
        feed[name] = cache.view(-1, PAGE, SHARED, WIDTH) if paged else cache
        binding.bind_ortvalue_output(f"new_{name}", feed[name])
    for name, tensor in feed.items():
        binding.bind_ortvalue_input(name, tensor)
    binding.bind_output(f"q{LAYERS}", "cuda", 0)
    binding.synchronize_inputs()
    return median_us(lambda: session.run_with_iobinding(binding)) / LAYERS


def time_peer(length: int, caches: list[Any]) -> float:
    import torch

    def layers(q: Any) -> None:
        for k, v in zip(caches[::2], caches[1::2], strict=True):
            q = torch.nn.functional.scaled_dot_product_attention(q, k[:, :, :length], v[:, :, :length], enable_gqa=True)

    q, graph = torch.randn(len(caches[0]), HEADS, 1, WIDTH, device="cuda").half(), torch.cuda.CUDAGraph()
    layers(q)
    with torch.cuda.graph(graph):
        layers(q)
    return median_us(graph.replay) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tactics", nargs="+", default=[""])
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    sessions = {
        (paged, tactic): precast.InferenceSession(
            make_model(paged), device="cuda", **({"prefer_tactics": tactic, "tuning_seconds": 0} if tactic else {})
        )
        for paged in (False, True)
        for tactic in arguments.tactics
    }
    if arguments.build_only:
        return
    import torch

    for name, lengths in CASES.items():
        caches = [torch.randn(len(lengths), SHARED, ROOM, WIDTH, device="cuda", dtype=torch.half) for _ in CACHES]
        floor = 4 * sum(lengths) * SHARED * WIDTH / BYTES_A_MICROSECOND
        peer = f"{time_peer(lengths[0], caches):.1f}" if len(set(lengths)) == 1 else "none"
        print(f"batch {name}: floor {floor:.1f}, PyTorch {peer}")
        for (paged, tactic), session in sessions.items():
            microseconds = time_session(session, paged, lengths, caches)
            print(f"    {'pages' if paged else 'rows':6} {tactic:24} {microseconds:6.1f}", flush=True)


if __name__ == "__main__":
    main()
