"""An ONNX graph under construction, in PyTorch's terms: its dtypes, scalars and symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from torch.utils._sympy import functions

OPSET = 24
DTYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.int16: TensorProto.INT16,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}
HALVES = (torch.float16, torch.bfloat16)
_SIZE_OPERATORS = {
    sympy.Add: "Add",
    sympy.Mul: "Mul",
    sympy.Max: "Max",
    sympy.Min: "Min",
    functions.Max: "Max",
    functions.Min: "Min",
    functions.Mod: "Mod",
    functions.PythonMod: "Mod",
}


class NotConvertible(Exception):
    """The node stays in PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise NotConvertible


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


@dataclass(frozen=True)
class Operand:
    """A tensor of the ONNX graph."""

    name: str
    dtype: torch.dtype
    shape: tuple[Any, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.prefix = "input"  # of new names, so that `explain` and errors point at a node of the FX graph
        self.symbol_inputs: list[Any] = []  # symbols that are no input's size, and so are inputs themselves
        self.float32_products: set[str] = set()
        self.may_fail = False
        self._axes: dict[Any, tuple[str, int]] = {}
        self._sizes: dict[Any, str] = {}

    def multiple(self, op_type: str, count: int, *inputs: Operand | str | None, **attributes: Any) -> list[str]:
        name = f"{self.prefix}/{len(self.nodes)}"
        outputs = [f"{name}.{i}" for i in range(count)]
        names = [x.name if isinstance(x, Operand) else x or "" for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, outputs, name, **attributes))
        return outputs

    def op(self, op_type: str, *inputs: Operand | str | None, **attributes: Any) -> str:
        return self.multiple(op_type, 1, *inputs, **attributes)[0]

    def product(self, op_type: str, x: Operand, *others: Operand | str | None, **attributes: Any) -> str:
        if x.dtype == torch.float32:
            self.float32_products.add(op_type)
        return self.op(op_type, x, *others, **attributes)

    def indices(self, x: Operand, wraps: bool) -> str:
        """ONNX counts a negative index from the end. Where PyTorch does not, it becomes one that is out of range."""
        self.may_fail = True
        index = self.cast(x, torch.int64)
        if wraps:
            return index
        return self.op("Where", self.op("Less", index, self.cast(0, torch.int64)), self.cast(2**62, torch.int64), index)

    def add_input(self, name: str, dtype: torch.dtype, shape: Sequence[Any]) -> None:
        sizes = [expression(size) for size in shape]
        axes = [int(size) if size.is_Integer else str(size) for size in sizes]
        self.inputs.append(helper.make_tensor_value_info(name, DTYPES[dtype], axes))
        for axis, size in enumerate(sizes):
            self._axes.setdefault(size, (name, axis))

    def cast(self, x: Any, dtype: torch.dtype) -> str:
        """An operand, a Python number or a symbolic integer, in this dtype."""
        if isinstance(x, torch.SymInt):
            x = Operand(self.op("Squeeze", self.sizes([x])), torch.int64, ())
        if not isinstance(x, Operand):
            require(isinstance(x, (bool, int, float)) and (isinstance(x, float) or -(2**63) <= x < 2**63))
            exact = torch.float64 if isinstance(x, float) else torch.int64
            x = Operand(self.op("Constant", value=helper.make_tensor("", DTYPES[exact], [], [x])), exact, ())
        return x.name if x.dtype == dtype else self.op("Cast", x, to=DTYPES[dtype])

    def sizes(self, values: Sequence[Any]) -> str:
        """A 1-D int64 tensor of integers, which may be symbolic."""
        require(all(isinstance(value, (int, torch.SymInt)) for value in values))
        parts = [expression(value) for value in values]
        if all(part.is_Integer for part in parts):
            return self._integers([int(part) for part in parts])
        return self.op("Concat", *map(self._size, parts), axis=0)

    def _integers(self, values: list[int]) -> str:
        return self.op("Constant", value=helper.make_tensor("", TensorProto.INT64, [len(values)], values))

    def _size(self, size: Any) -> str:
        if size not in self._sizes:
            self._sizes[size] = self._compute_size(size)
        return self._sizes[size]

    def _compute_size(self, size: Any) -> str:
        if size.is_Integer:
            return self._integers([int(size)])
        if size in self._axes:
            name, axis = self._axes[size]
            return self.op("Shape", name, start=axis, end=axis + 1)
        if size.is_Symbol:
            self.symbol_inputs.append(size)
            self.add_input(f"size_{size}", torch.int64, [1])
            return f"size_{size}"
        if isinstance(size, sympy.Pow) and size.exp.is_Integer and 1 < size.exp <= 8:
            return functools.reduce(functools.partial(self.op, "Mul"), [self._size(size.base)] * int(size.exp))
        parts = [self._size(part) for part in size.args]
        if isinstance(size, functions.FloorDiv):  # ONNX's division truncates
            return self.op("Div", self.op("Sub", parts[0], self.op("Mod", *parts)), parts[1])
        require(type(size) in _SIZE_OPERATORS)
        return functools.reduce(functools.partial(self.op, _SIZE_OPERATORS[type(size)]), parts)

    def reshape(self, x: Operand | str, shape: Sequence[Any]) -> str:
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def transpose(self, x: Operand | str, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return self.op("Identity", x)
        return self.op("Transpose", x, perm=list(order))
