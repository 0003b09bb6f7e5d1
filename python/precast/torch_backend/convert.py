"""ATen operators as ONNX nodes.

A conversion gets the operator's arguments by their names in its schema, and `result`, a fake tensor (or several)
with the result's shape and dtype. It returns the result's name, or a list with None for each one that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace as Arguments
from typing import Any

import numpy as np
import torch
from torch import fx

from .builder import HALVES, Builder, Operand, require

Conversion = Callable[[Builder, Arguments], str | Sequence[str | None]]
_CONVERSIONS: dict[str, Conversion] = {}


def _converts(names: str) -> Callable[[Conversion], Conversion]:
    """A name with no overload is the default one, and one with no namespace is ATen's."""

    def register(conversion: Conversion) -> Conversion:
        for name in names.split():
            _CONVERSIONS[name if "::" in name else f"aten::{name}"] = conversion
        return conversion

    return register


def has_conversion(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.name() in _CONVERSIONS


def convert(g: Builder, node: fx.Node, operand_of: Callable[[fx.Node], Any]) -> list[str | None]:
    """Raises NotConvertible for arguments that the conversion does not cover."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    named = {argument.name: argument.default_value for argument in schema}
    named |= dict(zip(named, fx.map_arg(node.args, operand_of), strict=False)) | fx.map_arg(node.kwargs, operand_of)
    g.prefix = node.name
    arguments = Arguments(**named, x=named[schema[0].name], op=node.target._opname, result=node.meta["val"])
    names = _CONVERSIONS[node.target.name()](g, arguments)
    return [names] if isinstance(names, str) else list(names)


def _number(value: Any) -> float:
    require(isinstance(value, (int, float)))
    return float(value)


def _attribute(value: Any, x: Operand) -> float:
    """ONNX's attributes are float32, which is too coarse beside a float64 tensor."""
    number = _number(value)
    require(x.dtype != torch.float64 or float(np.float32(number)) == number)
    return number


def _integers(values: Sequence[Any], count: int) -> list[int]:
    """One value stands for all."""
    require(all(isinstance(value, int) for value in values))
    return list(values) * (count if len(values) == 1 else 1)


def _numeric(g: Builder, a: Arguments, x: Any) -> str:
    require(a.result.dtype != torch.bool)
    return g.cast(x, a.result.dtype)


# ---- Elements ----

_UNARY = {name.lower(): name for name in "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Neg".split()}
_UNARY |= {name.lower(): name for name in "Reciprocal Relu Sigmoid Sin Sinh Sqrt Tan Tanh".split()}
_FLOAT_UNARY = {"ceil": "Ceil", "floor": "Floor", "round": "Round", "silu": "Swish", "hardswish": "HardSwish"}
_FLOAT_UNARY |= {"isnan": "IsNaN", "isinf": "IsInf"}
_BINARY = {"mul": "Mul", "div": "Div", "pow": "Pow", "maximum": "Max", "minimum": "Min", "add": "Add", "sub": "Sub"}
_COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_COMPARISONS |= {"ge": "GreaterOrEqual"}


def _with_overloads(names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


@_converts(" ".join(_UNARY))
def _unary(g: Builder, a: Arguments) -> str:
    return g.op(_UNARY[a.op], _numeric(g, a, a.x))


@_converts(" ".join(_FLOAT_UNARY))
def _float_unary(g: Builder, a: Arguments) -> str:
    require(a.x.dtype.is_floating_point)
    return g.op(_FLOAT_UNARY[a.op], a.x)


@_converts("rsqrt")
def _rsqrt(g: Builder, a: Arguments) -> str:
    return g.op("Reciprocal", g.op("Sqrt", g.cast(a.x, a.result.dtype)))


@_converts("gelu")
def _gelu(g: Builder, a: Arguments) -> str:
    return g.op("Gelu", a.x, approximate=a.approximate)


@_converts("leaky_relu")
def _leaky_relu(g: Builder, a: Arguments) -> str:
    if a.x.dtype != torch.float64:
        return g.op("LeakyRelu", a.x, alpha=_number(a.negative_slope))
    below = g.op("Mul", a.x, g.cast(a.negative_slope, a.x.dtype))
    return g.op("Where", g.op("Greater", a.x, g.cast(0, a.x.dtype)), a.x, below)


@_converts("clamp hardtanh")
def _clamp(g: Builder, a: Arguments) -> str:
    bounds = (a.min, a.max) if a.op == "clamp" else (a.min_val, a.max_val)
    return g.op("Clip", *(None if x is None else _numeric(g, a, x) for x in (a.x, *bounds)))


@_converts(_with_overloads("add sub mul div") + " maximum minimum pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _arithmetic(g: Builder, a: Arguments) -> str:
    other, alpha = a.exponent if a.op == "pow" else a.other, getattr(a, "alpha", 1)
    require(a.result.dtype != torch.bool)
    # PyTorch keeps a scalar in float32 where the tensors have 16 bits.
    scalars = [x for x in (a.x, other, alpha) if not isinstance(x, Operand) or not x.rank]
    is_exact = all(isinstance(x, (int, float)) and x in (0, 0.125, 0.25, 0.5, 1, 2, 3, 4, 8, -1) for x in scalars)
    dtype = torch.float32 if a.result.dtype in HALVES and not is_exact else a.result.dtype
    right = g.cast(other, dtype)
    if not isinstance(alpha, int) or alpha != 1:
        right = g.op("Mul", right, g.cast(alpha, dtype))
    return g.cast(Operand(g.op(_BINARY[a.op], g.cast(a.x, dtype), right), dtype, ()), a.result.dtype)


@_converts(_with_overloads("remainder fmod") + " div.Tensor_mode")
def _integer_division(g: Builder, a: Arguments) -> str:
    x, y = _numeric(g, a, a.x), _numeric(g, a, a.other)
    require(not a.result.dtype.is_floating_point)
    require(not isinstance(a.other, int) or a.other != 0)
    g.may_fail |= isinstance(a.other, Operand)
    if a.op != "div":
        return g.op("Mod", x, y, fmod=int(a.op == "fmod"))
    quotient = g.op("Div", x, y)
    if a.rounding_mode != "floor":
        return quotient
    # The two remainders differ just where truncation rounded up. Subtracting one from x first could overflow.
    rounded_up = g.op("Not", g.op("Equal", g.op("Mod", x, y), g.op("Mod", x, y, fmod=1)))
    return g.op("Sub", quotient, g.cast(Operand(rounded_up, torch.bool, ()), a.result.dtype))


def _promoted(x: Any, y: Any) -> torch.dtype:
    def stand_in(value: Any) -> Any:
        if isinstance(value, Operand):
            return torch.empty([1] * value.rank, dtype=value.dtype, device="meta")
        return 1 if isinstance(value, torch.SymInt) else value

    require(isinstance(y, (Operand, int, float, torch.SymInt)))
    dtype = torch.result_type(stand_in(x), stand_in(y))
    return torch.uint8 if dtype == torch.bool else dtype  # ONNX does not order booleans


@_converts(_with_overloads(" ".join(_COMPARISONS)))
def _compare(g: Builder, a: Arguments) -> str:
    dtype = _promoted(a.x, a.other)
    result = g.op(_COMPARISONS[a.op], g.cast(a.x, dtype), g.cast(a.other, dtype))
    return g.op("Not", result) if a.op == "ne" else result


@_converts(_with_overloads("bitwise_and bitwise_or bitwise_xor") + " bitwise_not")
@_converts("logical_and logical_or logical_xor logical_not")
def _logic(g: Builder, a: Arguments) -> str:
    name = ("" if a.result.dtype == torch.bool else "Bitwise") + a.op.partition("_")[2].capitalize()
    return g.op(name, *(g.cast(x, a.result.dtype) for x in ([a.x, a.other] if hasattr(a, "other") else [a.x])))


@_converts("where.self")
def _where(g: Builder, a: Arguments) -> str:
    dtype = a.result.dtype
    return g.op("Where", g.cast(a.condition, torch.bool), g.cast(a.self, dtype), g.cast(a.other, dtype))


@_converts("alias detach clone lift_fresh_copy _to_copy prims::convert_element_type")
def _copy(g: Builder, a: Arguments) -> str:
    return g.cast(a.x, a.result.dtype)


# ---- Shapes ----


@_converts("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def _reshape(g: Builder, a: Arguments) -> str:
    return g.reshape(a.x, a.result.shape)


@_converts("permute")
def _permute(g: Builder, a: Arguments) -> str:
    return g.transpose(a.x, [axis % a.x.rank for axis in a.dims])


@_converts("expand copy full full_like scalar_tensor")
def _expand(g: Builder, a: Arguments) -> str:
    source = a.src if a.op == "copy" else getattr(a, "fill_value", a.x)
    return g.op("Expand", g.cast(source, a.result.dtype), g.sizes(a.result.shape))


@_converts("arange.start_step prims::iota")
def _arange(g: Builder, a: Arguments) -> str:
    dtype = torch.float64 if a.result.dtype.is_floating_point else torch.int64
    count = g.op("Range", *(g.cast(x, dtype) for x in (0, a.result.shape[0], 1)))
    values = g.op("Add", g.op("Mul", count, g.cast(a.step, dtype)), g.cast(a.start, dtype))
    return g.cast(Operand(values, dtype, ()), a.result.dtype)


def _slice_of(g: Builder, x: Operand, axis: int, start: Any, end: Any, step: Any = 1) -> str:
    require(isinstance(step, int))
    bounds = (0 if start is None else start, 2**63 - 1 if end is None else end, axis, step)
    return g.op("Slice", x, *(g.sizes([value]) for value in bounds))


@_converts("slice.Tensor")
def _slice(g: Builder, a: Arguments) -> str:
    return _slice_of(g, a.x, a.dim, a.start, a.end, a.step)


@_converts("slice_scatter")
def _slice_scatter(g: Builder, a: Arguments) -> str:
    require(isinstance(a.step, int) and a.step == 1 and a.src.dtype == a.x.dtype)
    before = _slice_of(g, a.x, a.dim, 0, 0 if a.start is None else a.start)
    axis = a.dim % a.x.rank
    used = g.op("Add", g.op("Shape", before, start=axis, end=axis + 1), g.sizes([a.src.shape[axis]]))
    after = g.op("Slice", a.x, used, g.sizes([2**63 - 1]), g.sizes([axis]))
    return g.op("Concat", before, a.src, after, axis=axis)


@_converts("select.int")
def _select(g: Builder, a: Arguments) -> str:
    return g.op("Gather", a.x, g.cast(a.index, torch.int64), axis=a.dim)


@_converts("split_with_sizes")
def _split(g: Builder, a: Arguments) -> list[str]:
    return g.multiple("Split", len(a.result), a.x, g.sizes(a.split_sizes), axis=a.dim)


@_converts("cat")
def _cat(g: Builder, a: Arguments) -> str:
    # PyTorch passes over an empty vector among tensors of any rank.
    parts = [g.cast(x, a.result.dtype) for x in a.tensors if x.rank == a.result.ndim]
    return g.op("Concat", *parts, axis=a.dim)


@_converts("repeat")
def _repeat(g: Builder, a: Arguments) -> str:
    return g.op("Tile", g.reshape(a.x, [1] * (len(a.repeats) - a.x.rank) + list(a.x.shape)), g.sizes(a.repeats))


@_converts("flip")
def _flip(g: Builder, a: Arguments) -> str:
    require(a.x.rank)
    count = len(a.dims)
    return g.op("Slice", a.x, *map(g.sizes, ([-1] * count, [-(2**63)] * count, a.dims, [-1] * count)))


@_converts("constant_pad_nd")
def _pad(g: Builder, a: Arguments) -> str:
    axes = g.sizes([-1 - i for i in range(len(a.pad) // 2)])
    return g.op("Pad", a.x, g.sizes([*a.pad[::2], *a.pad[1::2]]), g.cast(a.value, a.x.dtype), axes)


# ---- Indices ----


@_converts("embedding")
def _embedding(g: Builder, a: Arguments) -> str:
    return g.op("Gather", a.weight, g.indices(a.indices, wraps=False))


@_converts("index_select gather")
def _gather(g: Builder, a: Arguments) -> str:
    require(a.x.rank and a.index.rank)
    return g.op("GatherElements" if a.op == "gather" else "Gather", a.x, g.indices(a.index, wraps=False), axis=a.dim)


def _indexed_axes(a: Arguments) -> list[int]:
    axes = [axis for axis, index in enumerate(a.indices) if index is not None]
    require(axes and all(a.indices[axis].dtype in (torch.int32, torch.int64) for axis in axes))
    return axes


def _first_index_axis(axes: Sequence[int]) -> int:
    """The indices' axes take the place of the indexed ones if those are neighbours, and otherwise come first."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _tuples(g: Builder, indices: Sequence[Operand], shape: Sequence[Any]) -> str:
    sizes, last = g.sizes(shape), g.sizes([-1])
    columns = [g.op("Unsqueeze", g.op("Expand", g.indices(index, wraps=True), sizes), last) for index in indices]
    return g.op("Concat", *columns, axis=-1)


@_converts("index.Tensor _unsafe_index.Tensor")
def _index(g: Builder, a: Arguments) -> str:
    axes = _indexed_axes(a)
    if len(axes) == 1:
        return g.op("Gather", a.x, g.indices(a.indices[axes[0]], wraps=True), axis=axes[0])
    first, rank = _first_index_axis(axes), max(a.indices[axis].rank for axis in axes)
    data = g.transpose(a.x, axes + [axis for axis in range(a.x.rank) if axis not in axes])
    tuples = _tuples(g, [a.indices[axis] for axis in axes], a.result.shape[first : first + rank])
    picked = g.op("GatherND", data, tuples)
    return g.transpose(picked, [*range(rank, rank + first), *range(rank), *range(rank + first, a.result.ndim)])


def _scatter_along(g: Builder, x: Operand, axis: int, index: Operand, wraps: bool, rows: Any, adds: bool) -> str:
    """Writes, or adds, `rows` at a list of positions along one axis."""
    require(x.rank and index.rank == 1 and not (adds and x.dtype == torch.bool))
    axis %= x.rank
    shape = g.sizes([*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :]])
    places = g.op("Expand", g.reshape(g.indices(index, wraps), [*index.shape, *[1] * (x.rank - 1 - axis)]), shape)
    values = g.op("Expand", g.cast(rows, x.dtype), shape)
    return g.op("ScatterElements", x, places, values, axis=axis, reduction="add" if adds else "none")


@_converts("index_copy index_add")
def _index_copy(g: Builder, a: Arguments) -> str:
    require(getattr(a, "alpha", 1) == 1)
    return _scatter_along(g, a.x, a.dim, a.index, False, a.source, a.op == "index_add")


@_converts("index_put _unsafe_index_put")
def _index_put(g: Builder, a: Arguments) -> str:
    axes = _indexed_axes(a)
    indices = [a.indices[axis] for axis in axes]
    shape = list(torch.broadcast_shapes(*(index.shape for index in indices)))
    others = [axis for axis in range(a.x.rank) if axis not in axes]
    rank, first = len(shape), _first_index_axis(axes)
    require(a.values.rank <= rank + len(others) and not (a.accumulate and a.x.dtype == torch.bool))
    if len(axes) == rank == 1:
        return _scatter_along(g, a.x, axes[0], indices[0], True, a.values, a.accumulate)
    rest = [a.x.shape[axis] for axis in others]
    values = g.op("Expand", g.cast(a.values, a.x.dtype), g.sizes([*rest[:first], *shape, *rest[first:]]))
    values = g.transpose(values, [*range(first, first + rank), *range(first), *range(first + rank, rank + len(rest))])
    data, reduction = g.transpose(a.x, axes + others), "add" if a.accumulate else "none"
    written = g.op("ScatterND", data, _tuples(g, indices, shape), values, reduction=reduction)
    return g.transpose(written, [(axes + others).index(axis) for axis in range(a.x.rank)])


@_converts("scatter.src scatter.value scatter_add")
def _scatter(g: Builder, a: Arguments) -> str:
    adds, source = a.op == "scatter_add", getattr(a, "src", None)
    require(a.x.rank and a.index.rank == a.x.rank and not (adds and a.x.dtype == torch.bool))
    shape = g.sizes(a.index.shape)
    if source is None:
        values = g.op("Expand", g.cast(a.value, a.x.dtype), shape)
    else:  # it may be larger than the indices
        values = g.op("Slice", source, g.sizes([0] * a.x.rank), shape)
    places = g.indices(a.index, wraps=False)
    return g.op("ScatterElements", a.x, places, values, axis=a.dim, reduction="add" if adds else "none")


# ---- Reductions ----

_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin", "any": "ReduceMax"}


@_converts("sum sum.dim_IntList mean mean.dim amax amin any any.dim any.dims")
def _reduce(g: Builder, a: Arguments) -> str:
    axes = getattr(a, "dim", None)
    require(a.x.rank and (a.op in ("amax", "amin") or (a.op == "any") == (a.result.dtype == torch.bool)))
    require(a.op != "any" or axes != [])
    axes = g.sizes([axes] if isinstance(axes, int) else axes or [])
    return g.op(_REDUCTIONS[a.op], g.cast(a.x, a.result.dtype), axes, keepdims=int(getattr(a, "keepdim", 0)))


@_converts("var.correction")
def _variance(g: Builder, a: Arguments) -> str:
    require(a.x.rank)
    dtype = torch.float32 if a.x.dtype in HALVES else a.x.dtype
    axes = list(a.dim or range(a.x.rank))
    x, count = g.cast(a.x, dtype), g.op("ReduceProd", g.sizes([a.x.shape[axis] for axis in axes]), keepdims=0)
    centred = g.op("Sub", x, g.op("ReduceMean", x, g.sizes(axes)))
    total = g.op("ReduceSumSquare", centred, g.sizes(axes), keepdims=int(a.keepdim))
    correction = g.cast(1 if a.correction is None else a.correction, dtype)
    freedom = g.op("Relu", g.op("Sub", g.cast(Operand(count, torch.int64, ()), dtype), correction))
    return g.cast(Operand(g.op("Div", total, freedom), dtype, ()), a.result.dtype)


@_converts("argmax argmin max.dim min.dim")
def _extreme(g: Builder, a: Arguments) -> list[str]:
    require(a.x.rank and a.dim is not None)
    kind, keep = a.op[-3:].capitalize(), int(a.keepdim)
    position = g.op(f"Arg{kind}", a.x, axis=a.dim, keepdims=keep)
    if a.op.startswith("arg"):
        return [position]
    return [g.op(f"Reduce{kind}", a.x, g.sizes([a.dim]), keepdims=keep), position]


@_converts("topk")
def _top_k(g: Builder, a: Arguments) -> list[str]:
    require(a.x.rank)
    return g.multiple("TopK", 2, a.x, g.sizes([a.k]), axis=a.dim, largest=int(a.largest))


@_converts("cumsum")
def _cumsum(g: Builder, a: Arguments) -> str:
    require(a.x.rank)
    return g.op("CumSum", _numeric(g, a, a.x), g.sizes([a.dim]))


@_converts("_softmax _log_softmax")
def _softmax(g: Builder, a: Arguments) -> str:
    require(a.x.rank)
    return g.op("Softmax" if a.op == "_softmax" else "LogSoftmax", g.cast(a.x, a.result.dtype), axis=a.dim)


def _affine(g: Builder, a: Arguments, shape: Sequence[Any]) -> list[Operand | str]:
    """A norm's weight and bias, either of which may be absent."""
    pairs = (a.weight, 1), (a.bias, 0)
    return [x or g.op("Expand", g.cast(fill, a.x.dtype), g.sizes(shape)) for x, fill in pairs]


@_converts("native_layer_norm")
def _layer_norm(g: Builder, a: Arguments) -> list[str | None]:
    axis, parameters = -len(a.normalized_shape), _affine(g, a, a.normalized_shape)
    return [g.op("LayerNormalization", a.x, *parameters, axis=axis, epsilon=_attribute(a.eps, a.x))]


@_converts("native_group_norm")
def _group_norm(g: Builder, a: Arguments) -> list[str | None]:
    groups = _integers([a.group], 1)[0]
    return [g.op("GroupNormalization", a.x, *_affine(g, a, [a.C]), num_groups=groups, epsilon=_attribute(a.eps, a.x))]


@_converts("_native_batch_norm_legit_no_training")
def _batch_norm(g: Builder, a: Arguments) -> list[str | None]:
    parameters = *_affine(g, a, a.running_mean.shape), a.running_mean, a.running_var
    return [g.op("BatchNormalization", a.x, *parameters, epsilon=_attribute(a.eps, a.x))]


# ---- Products and windows ----


@_converts("mm bmm")
def _matmul(g: Builder, a: Arguments) -> str:
    return g.product("MatMul", a.x, a.mat2)


@_converts("addmm")
def _addmm(g: Builder, a: Arguments) -> str:
    return g.product("Gemm", a.mat1, a.mat2, a.x, alpha=_attribute(a.alpha, a.x), beta=_attribute(a.beta, a.x))


@_converts("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@_converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _attention(g: Builder, a: Arguments) -> list[str | None]:
    require(_number(a.dropout_p) == 0 and a.query.rank == 4 and (a.scale is None or _number(a.scale) != 0))
    mask = getattr(a, "attn_mask", None) or getattr(a, "attn_bias", None)
    scale = {} if a.scale is None else {"scale": _attribute(a.scale, a.query)}
    return [g.product("Attention", a.query, a.key, a.value, mask, is_causal=int(a.is_causal), **scale)]


@_converts("convolution")
def _convolution(g: Builder, a: Arguments) -> str:
    rank = a.weight.rank - 2
    require(a.x.dtype.is_floating_point)
    window: dict[str, Any] = {"strides": _integers(a.stride, rank), "dilations": _integers(a.dilation, rank)}
    window |= {"pads": _integers(a.padding, rank) * 2, "group": _integers([a.groups], 1)[0]}
    if a.transposed:
        window["output_padding"] = _integers(a.output_padding, rank)
    return g.product("ConvTranspose" if a.transposed else "Conv", a.x, a.weight, a.bias, **window)


@_converts("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d")
def _pool(g: Builder, a: Arguments) -> list[str | None]:
    rank = 2 if "2d" in a.op else 3
    require(a.x.rank == rank + 2 and a.x.dtype.is_floating_point and getattr(a, "divisor_override", None) is None)
    window: dict[str, Any] = {"kernel_shape": _integers(a.kernel_size, rank), "ceil_mode": int(a.ceil_mode)}
    window |= {"strides": _integers(a.stride or a.kernel_size, rank), "pads": _integers(a.padding, rank) * 2}
    if a.op.startswith("avg"):
        return [g.op("AveragePool", a.x, count_include_pad=int(a.count_include_pad), **window)]
    return [g.op("MaxPool", a.x, dilations=_integers(a.dilation, rank), **window)]
