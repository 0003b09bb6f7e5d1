"""Products alone, on a GPU.

    python bench/products.py tactics [CASE...]   each tactic that the tuner tries, beside its estimate and PyTorch
    python bench/products.py layers [CASE...]    the products of a 1.2B decoder's layers in a chain, beside their floor

A case of `tactics` is TYPE:ROWSxCOLUMNSxDEPTH:EPILOGUE, such as int8:12288x3072x768:gelu. One of `layers` is TYPE:ROWS.
The types are fp16, int8 and fp8 for both operands, and int4 for the weights alone. The epilogues are bias, gelu,
residual and gate.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import precast

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
BERT = ["12288x2304x768:bias", "12288x768x768:residual", "12288x3072x768:gelu", "12288x768x3072:residual"]
DECODER = ["3072x2048:bias", "2048x2048:residual", "16384x2048:gate", "2048x8192:residual"]
TACTICS = [f"{kind}:{shape}" for kind in ("fp16", "int8", "fp8") for shape in BERT]
TACTICS += [f"{kind}:{rows}x{shape}" for kind in ("fp16", "int4") for rows in (16, 2048) for shape in DECODER]
LAYERS = [f"{kind}:{rows}" for kind in ("fp16", "int4") for rows in (1, 16, 64)]
BYTES_A_MICROSECOND = 3e6


class Graph:
    """Builds a float16 model whose products are of one type."""

    def __init__(self, kind: str) -> None:
        self.kind, self.weight_bytes = kind, 0
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.generator = np.random.default_rng(0)

    def constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def noise(self, dtype: Any, scale: float, *shape: int) -> Any:
        """Drawing a row of a prime length and repeating it is far quicker, and a GPU cannot tell."""
        row = self.generator.normal(size=65521) * scale
        return np.resize(
            row.astype(np.int64).astype(dtype) if np.dtype(dtype).kind in "iu" else row.astype(dtype), shape
        )

    def codes(self, x: str) -> tuple[str, str, str]:
        """With their scale and their zero."""
        scale = self.constant(np.float16(1 / 32))
        zero = self.constant(np.zeros((), FP8 if self.kind == "fp8" else np.int8))
        return self.node("QuantizeLinear", x, scale, zero), scale, zero

    def quantised(self, x: str) -> str:
        return self.node("DequantizeLinear", *self.codes(x)) if self.kind in ("int8", "fp8") else x

    def product(self, x: str, columns: int, depth: int) -> str:
        if self.kind == "int4":
            codes = self.noise(np.uint8, 1000, columns, depth // 32, 16)
            scales = self.noise(np.float16, 0.2 * depth**-0.5, columns * depth // 32)
            self.weight_bytes += codes.nbytes + scales.nbytes
            sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
            return self.node(
                "MatMulNBits", x, self.constant(codes), self.constant(scales), domain="com.microsoft", **sizes
            )
        if self.kind == "fp16":
            weights = self.noise(np.float16, depth**-0.5, columns, depth)
            w = self.constant(weights)
        else:
            weights = self.noise(FP8 if self.kind == "fp8" else np.int8, 25, columns, depth)
            scales = np.abs(self.noise(np.float16, depth**-0.5 / 25, columns)) + np.float16(1e-4)
            w = self.node("DequantizeLinear", self.constant(weights), self.constant(scales), axis=0)
        self.weight_bytes += weights.nbytes
        return self.node("Gemm", self.quantised(x), w, transB=1)

    def columns(self, x: str, start: int, end: int) -> str:
        return self.node("Slice", x, self.constant([start]), self.constant([end]), self.constant([1]))

    def gate(self, x: str, columns: int) -> str:
        gate, up = self.columns(x, 0, columns // 2), self.columns(x, columns // 2, columns)
        return self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)

    def norm(self, x: str, width: int) -> str:
        return self.node("RMSNormalization", x, self.constant(1 + self.noise(np.float16, 0.1, width)))

    def model(self, inputs: dict[str, list[int]], output: str) -> bytes:
        infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name, shape in inputs.items()]
        graph = helper.make_graph(self.nodes, "products", infos, [onnx.ValueInfoProto(name=output)], self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())


def read_case(case: str) -> tuple[str, int, int, int, str]:
    kind, shape, epilogue = case.split(":")
    rows, columns, depth = map(int, shape.split("x"))
    return kind, rows, columns, depth, epilogue


def one_product(case: str) -> bytes:
    kind, rows, columns, depth, epilogue = read_case(case)
    g = Graph(kind)
    y = g.product(g.node("Abs", "x"), columns, depth)
    y = g.gate(y, columns) if epilogue == "gate" else g.node("Add", y, g.constant(g.noise(np.float16, 1, columns)))
    if epilogue == "gelu":
        y = g.node("Gelu", y)
    if epilogue == "residual":
        y = g.node("Add", y, "r")
    if epilogue == "gelu" and kind in ("int8", "fp8"):
        y = g.codes(y)[0]
    return g.model({"x": [rows, depth], "r": [rows, columns]}, y)


def decoder_layers(kind: str, rows: int, count: int) -> tuple[bytes, int]:
    g, x = Graph(kind), "x"
    for layer in range(count):
        g.generator = np.random.default_rng(layer)
        queries = g.columns(g.product(g.norm(x, 2048), 3072, 2048), 512, 2560)
        x = g.node("Add", x, g.product(queries, 2048, 2048))
        x = g.node("Add", x, g.product(g.gate(g.product(g.norm(x, 2048), 16384, 2048), 16384), 2048, 8192))
    return g.model({"x": [rows, 2048]}, x), g.weight_bytes


def logged(action: Callable[[], object]) -> str:
    """What the library writes to the standard error meanwhile."""
    with tempfile.TemporaryFile("w+") as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            action()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return log.read()


def torch_time(case: str) -> float:
    """Of the bare product by cuBLASLt, with no epilogue, over as many weights as keep them out of the L2 cache."""
    import torch

    kind, rows, columns, depth, _ = read_case(case)
    a, one = torch.randn(rows, depth, device="cuda"), torch.ones([], device="cuda")
    weights = torch.randn(8, columns, depth, device="cuda")
    multiply: Callable[[Any, Any], Any] = torch.matmul
    if kind == "int8":
        a, weights, multiply = (30 * a).char(), (30 * weights).char(), torch._int_mm
    elif kind == "fp8":
        a, weights = a.to(torch.float8_e4m3fn), weights.to(torch.float8_e4m3fn)
        multiply = lambda x, w: torch._scaled_mm(x, w, one, one, out_dtype=torch.half)  # noqa: E731
    else:
        a, weights = a.half(), weights.half()
    multiply(a, weights[0].T)
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for w in weights:
            multiply(a, w.T)
    for _ in range(4):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(weights))
    return float(min(times))


def time_tactics(case: str, with_peer: bool) -> None:
    model = one_product(case)
    log = logged(lambda: precast.InferenceSession(model, device="cuda", log_level="verbose", cache_mode="off"))
    rows = re.findall(r"\): ((?!map)\S+) took ([\d.]+) us, estimated ([\d.]+)", log)
    print(case, f"(PyTorch, with no epilogue: {torch_time(case):.1f})" if with_peer else "", flush=True)
    for tactic, took, estimate in sorted(rows, key=lambda row: float(row[1])):
        print(f"    {tactic:48} {took:>8} us, estimated {estimate:>8}", flush=True)


def time_layers(case: str) -> None:
    kind, rows = case.split(":")
    count = 2 if kind == "fp16" else 4
    model, weight_bytes = decoder_layers(kind, int(rows), count)
    session = precast.InferenceSession(model, device="cuda")
    x = np.random.default_rng(0).normal(size=(int(rows), 2048)).astype(np.float16)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", precast.OrtValue.ortvalue_from_numpy(x, "cuda"))
    binding.bind_output(session.get_outputs()[0].name, "cuda")
    times = []
    for _ in range(100):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times.append(1e6 * (time.perf_counter() - start))
    floor = weight_bytes / BYTES_A_MICROSECOND
    print(f"{case}: {statistics.median(times):.1f} us for {count} layers and the call; the floor is {floor:.1f}")
    print("   ", *[step["tactic"] for step in session.profile({"x": x})["steps"] if step["tactic"]][-7:], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["tactics", "layers"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--no-peer", action="store_true", help="do not time PyTorch")
    arguments = parser.parse_intermixed_args()
    for case in arguments.cases or (TACTICS if arguments.what == "tactics" else LAYERS):
        if arguments.what == "tactics":
            time_tactics(case, not arguments.no_peer)
        else:
            time_layers(case)


if __name__ == "__main__":
    main()
