"""Llama-style decoders with seeded weights: in ONNX Runtime GenAI's form, and the same in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

ROOM, INT4_BLOCK = 2048, 32
MICROSOFT = ("GroupQueryAttention", "SkipSimplifiedLayerNormalization", "MatMulNBits")
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    groups: int
    head: int
    words: int

    @property
    def caches(self) -> list[str]:
        return [f"{kind}{i}" for i in range(self.layers) for kind in "kv"]

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        layer = {"qkv": (self.width, (self.heads + 2 * self.groups) * self.head), "out": (self.width, self.width)}
        layer |= {"gate": (self.width, self.hidden), "up": (self.width, self.hidden), "down": (self.hidden, self.width)}
        layers = {f"{name}{i}": size for i in range(self.layers) for name, size in layer.items()}
        return layers | {"head": (self.width, self.words)}

    def bytes_read(self, tokens: int, int4: bool) -> float:
        """By one step over this many cached tokens."""
        weights = sum(rows * columns for rows, columns in self.matrices.values())
        return weights * (0.5 + 2 / INT4_BLOCK if int4 else 2) + 2 * len(self.caches) * self.groups * self.head * tokens


SIZES = {
    "1.2b": Sizes(16, 2048, 8192, 32, 8, 64, 128256),
    "8b": Sizes(32, 4096, 14336, 32, 8, 128, 128256),
    "tiny": Sizes(2, 256, 512, 4, 2, 64, 512),
}


def seeded_weights(sizes: Sizes, device: str) -> Weights:
    torch.manual_seed(0)
    rates = 500000.0 ** (-torch.arange(0, sizes.head, 2, device=device) / sizes.head)
    angles = torch.arange(ROOM, device=device)[:, None] * rates
    tables = {"table": torch.randn(sizes.words, sizes.width, device=device), "cos": angles.cos(), "sin": angles.sin()}
    matrices = {
        name: (torch.randn(size, device=device) / size[0] ** 0.5).half() for name, size in sizes.matrices.items()
    }
    return {name: x.half() for name, x in tables.items()} | matrices


def int4_codes(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """From -7 to 7 as [columns, blocks, block], and their scales."""
    blocks = matrix.T.float().reshape(matrix.shape[1], -1, INT4_BLOCK)
    scales = (blocks.abs().amax(-1, keepdim=True) / 7).half()
    return (blocks / scales).round(), scales


def as_int4_holds(sizes: Sizes, weights: Weights) -> Weights:
    rounded = {name: torch.mul(*int4_codes(weights[name])).flatten(1).T.half() for name in sizes.matrices}
    return weights | rounded


class Writer:
    def __init__(self, path: Path, weights: Weights, int4: bool) -> None:
        self.weights, self.int4 = weights, int4
        self.graph = helper.make_graph([], "decoder", [], [])
        self.data = path.with_suffix(".data")
        self.data.write_bytes(b"")

    def constant(self, name: str, value: Tensor) -> str:
        array = value.contiguous().cpu().numpy()
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = self.graph.initializer.add(
            name=name, dims=array.shape, data_type=dtype, data_location=TensorProto.EXTERNAL
        )
        with open(self.data, "ab") as file:
            for key, text in {"location": self.data.name, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(text))
            array.tofile(file)
        return name

    def node(self, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> str:
        domain = "com.microsoft" if op in MICROSOFT else ""
        self.graph.node.append(helper.make_node(op, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def product(self, x: str, name: str, output: str = "") -> str:
        matrix, outputs = self.weights[name], [output or f"{name}.y"]
        if not self.int4:
            return self.node("MatMul", [x, self.constant(name, matrix)], outputs)
        codes, scales = int4_codes(matrix)
        codes = codes.add(8).byte()
        inputs = [
            x,
            self.constant(name, codes[..., 0::2] | codes[..., 1::2] << 4),
            self.constant(f"{name}.s", scales.flatten()),
        ]
        return self.node(
            "MatMulNBits", inputs, outputs, K=matrix.shape[0], N=matrix.shape[1], bits=4, block_size=INT4_BLOCK
        )

    def add_and_norm(self, x: str, y: str, name: str) -> tuple[str, str]:
        gains = self.constant(name, torch.ones_like(self.weights["table"][0]))
        self.node("SkipSimplifiedLayerNormalization", [x, y, gains], [f"{name}.y", "", "", f"{name}.sum"], epsilon=1e-5)
        return f"{name}.sum", f"{name}.y"


def write_decoder(path: Path, sizes: Sizes, weights: Weights, int4: bool) -> None:
    w = Writer(path, weights, int4)
    tables = [w.constant(name, weights[name]) for name in ("cos", "sin")]
    x = w.node("Gather", [w.constant("table", weights["table"]), "input_ids"], ["x"])
    gains = w.constant("norm", torch.ones_like(weights["table"][0]))
    n = w.node("SimplifiedLayerNormalization", [x, gains], ["n"], epsilon=1e-5, axis=-1)
    for i in range(sizes.layers):
        inputs = [w.product(n, f"qkv{i}"), "", "", f"past.k{i}", f"past.v{i}", "lengths", "total", *tables]
        outputs = [f"a{i}", f"present.k{i}", f"present.v{i}"]
        a = w.node(
            "GroupQueryAttention", inputs, outputs, num_heads=sizes.heads, kv_num_heads=sizes.groups, do_rotary=1
        )
        x, n = w.add_and_norm(x, w.product(a, f"out{i}"), f"mid{i}")
        gate = w.product(n, f"gate{i}")
        silu = w.node("Mul", [gate, w.node("Sigmoid", [gate], [f"s{i}"])], [f"silu{i}"])
        gated = w.node("Mul", [silu, w.product(n, f"up{i}")], [f"m{i}"])
        x, n = w.add_and_norm(x, w.product(gated, f"down{i}"), f"end{i}")
    port, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    w.graph.input.append(port("input_ids", TensorProto.INT64, ["b", "s"]))
    w.graph.input.extend([port("lengths", TensorProto.INT32, ["b"]), port("total", TensorProto.INT32, [])])
    w.graph.input.extend(port(f"past.{name}", half, ["b", sizes.groups, "p", sizes.head]) for name in sizes.caches)
    w.graph.output.append(port(w.product(n, "head", "logits"), half, ["b", "s", sizes.words]))
    w.graph.output.extend(port(f"present.{name}", half, ["b", sizes.groups, "t", sizes.head]) for name in sizes.caches)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(w.graph, ir_version=10, opset_imports=opsets), path)


def torch_decoder(sizes: Sizes, w: Weights, past: int) -> Callable[..., Tensor]:
    """One step after `past` tokens, a number that is fixed when it is compiled."""

    def norm(x: Tensor) -> Tensor:
        return functional.rms_norm(x, [sizes.width], eps=1e-5)

    def rotate(x: Tensor) -> Tensor:
        cos, sin = (w[name][past : past + x.shape[2]] for name in ("cos", "sin"))
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def step(ids: Tensor, *caches: Tensor) -> Tensor:
        x, end = w["table"][ids], past + ids.shape[1]
        for i in range(sizes.layers):
            qkv = (norm(x) @ w[f"qkv{i}"]).view(*ids.shape, -1, sizes.head).transpose(1, 2)
            q, k, v = qkv.split([sizes.heads, sizes.groups, sizes.groups], 1)
            keys, values = caches[2 * i], caches[2 * i + 1]
            keys[:, :, past:end], values[:, :, past:end] = rotate(k), v
            a = functional.scaled_dot_product_attention(
                rotate(q), keys[:, :, :end], values[:, :, :end], is_causal=ids.shape[1] > 1, enable_gqa=True
            )
            x = x + a.transpose(1, 2).flatten(2) @ w[f"out{i}"]
            n = norm(x)
            x = x + (functional.silu(n @ w[f"gate{i}"]) * (n @ w[f"up{i}"])) @ w[f"down{i}"]
        return norm(x) @ w["head"]

    return step
