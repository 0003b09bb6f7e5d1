"""A region as an ONNX model that still lacks its weights."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from .builder import DTYPES, OPSET, Builder, Operand, expression
from .convert import convert


def is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


@dataclass(frozen=True)
class SizeFormula:
    """The source of a function from the symbols' values to a size, or to nested lists of sizes."""

    source: str

    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(self.source, {"math": math, "torch": torch})
        return function


def size_formula(sizes: Any, symbols: Sequence[Any]) -> SizeFormula:
    def text(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        return str(PythonPrinter().doprint(expression(value)))

    names = (str(symbol) if symbol.is_Symbol else f"_{i}" for i, symbol in enumerate(symbols))
    return SizeFormula(f"lambda {', '.join(names)}: {text(sizes)}")


def memory_order(x: torch.Tensor) -> tuple[list[int], bool]:
    """The axes from the outermost in memory, and whether the elements lie densely in that order."""

    def is_dense(order: list[int]) -> bool:
        step: Any = 1
        for axis in reversed(order):
            if not statically_known_true(x.shape[axis] == 1) and not statically_known_true(x.stride(axis) == step):
                return False
            step = step * x.shape[axis]
        return True

    def hint(size: Any) -> int:
        return int(size.node.hint if isinstance(size, torch.SymInt) else size)

    plain = list(range(x.ndim))
    if is_dense(plain):
        return plain, True
    by_stride = sorted(plain, key=lambda axis: -hint(x.stride(axis)))
    return (by_stride, True) if is_dense(by_stride) else (plain, False)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@dataclass(frozen=True)
class Port:
    """The model takes and gives each tensor with its axes in memory order, so that nothing is copied."""

    dtype: torch.dtype
    order: list[int] | None  # None where that is the plain order
    steady: bool = False  # a parameter or a buffer whose sizes and strides Dynamo's guards fix: only its address varies

    def in_memory_order(self, x: torch.Tensor) -> torch.Tensor:
        return (x if self.order is None else x.permute(self.order)).contiguous()

    def made_dense(self, x: torch.Tensor) -> torch.Tensor:
        dense = self.in_memory_order(x)
        return dense if self.order is None else dense.permute(inverse(self.order))

    def empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """`shape` is in memory order."""
        x = torch.empty(shape, dtype=self.dtype, device=device)
        return x if self.order is None else x.permute(inverse(self.order))


def _port_of(x: torch.Tensor, is_parameter: bool = False) -> Port:
    order, is_dense = memory_order(x)
    return Port(x.dtype, None if order == sorted(order) else order, is_parameter and is_dense and not free_symbols(x))


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto  # its inputs are the tensors, weights included, and then some of the symbols
    inputs: list[Port]
    outputs: list[Port]
    weights: list[int]  # the positions of the inputs that an engine builds in
    statistics: list[int]  # of those, the running means and variances of batch norms
    symbol_inputs: list[int]  # positions among the symbols
    output_shapes: SizeFormula  # in memory order
    float32_products: frozenset[str]  # the types of the operators that TF32 could change
    may_fail: bool  # for the values of its tensors, as with an index
    device: torch.device

    def save(self, folder: Path, weights: dict[int, torch.Tensor]) -> Path:
        """Writes the model with these inputs as constants, in a file of their own so that any size will do."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        with open(folder / "weights", "wb") as file:
            for position, weight in weights.items():
                values = self.inputs[position].in_memory_order(weight.detach()).cpu()
                tensor = model.graph.initializer.add(name=model.graph.input[position].name, dims=values.shape)
                tensor.data_type, tensor.data_location = DTYPES[values.dtype], TensorProto.EXTERNAL
                for key, value in ("location", "weights"), ("offset", file.tell()), ("length", values.nbytes):
                    tensor.external_data.add(key=key, value=str(value))
                file.write(values.reshape(-1).view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % 64))
        for position in sorted(weights, reverse=True):
            del model.graph.input[position]
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"


def _memory_shape(node: fx.Node) -> list[Any]:
    value = node.meta["val"]
    return [value.shape[axis] for axis in memory_order(value)[0]]


def _is_running_statistic(node: fx.Node) -> bool:
    norm = torch.ops.aten._native_batch_norm_legit_no_training.default
    return any(user.target is norm and node in user.args[3:5] for user in node.users)


def export(
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    parameters: Container[fx.Node],
    weights: Container[fx.Node],
    symbols: Sequence[Any],
    device: torch.device,
) -> Exported:
    """`parameters` seldom move, and `weights` are built in."""
    g = Builder()
    names: dict[fx.Node, list[str | None]] = {}

    def operand_of(node: fx.Node) -> Any:
        value = node.meta["val"]
        return value if is_size(node) else Operand(str(names[node][0]), value.dtype, tuple(value.shape))

    for position, node in enumerate(inputs):
        # A model's regions share one file of ranges, in which a name has one rank.
        shape = _memory_shape(node)
        name = f"input_{position}_{len(shape)}d"
        g.add_input(name, node.meta["val"].dtype, shape)
        names[node] = [g.transpose(name, inverse(memory_order(node.meta["val"])[0]))]
    for node in nodes:
        if node.target is operator.getitem:
            source, index = node.args
            assert isinstance(source, fx.Node) and isinstance(index, int)
            names[node] = [names[source][index]]
        else:
            names[node] = convert(g, node, operand_of)
    results = []
    for node in outputs:
        name = g.transpose(operand_of(node), memory_order(node.meta["val"])[0])
        results.append(helper.make_tensor_value_info(name, DTYPES[node.meta["val"].dtype], None))

    # The FX graph's text travels in the description: a capture keeps that, and the cache's key leaves it out.
    text = "\n".join(str(node.format_node()) for node in (*inputs, *nodes))
    graph = helper.make_graph(g.nodes, "torch.compile", g.inputs, results)
    return Exported(
        helper.make_model(graph, doc_string=text, opset_imports=[helper.make_opsetid("", OPSET)]),
        [_port_of(node.meta["val"], node in parameters) for node in inputs],
        [_port_of(node.meta["val"]) for node in outputs],
        [position for position, node in enumerate(inputs) if node in weights],
        [position for position, node in enumerate(inputs) if node in weights and _is_running_statistic(node)],
        [symbols.index(symbol) for symbol in g.symbol_inputs],
        size_formula([_memory_shape(node) for node in outputs], symbols),
        frozenset(g.float32_products),
        g.may_fail,
        device,
    )
