"""Seeded random graphs, made of the patterns that the passes rewrite and of whatever may lie between."""

from dataclasses import dataclass

import numpy as np
import onnx
from graphs import Graph
from onnx import TensorProto, helper, numpy_helper

MAX_ELEMENTS = 20_000


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple  # an int, or for a dynamic size a string that equal sizes share

    @property
    def rank(self):
        return len(self.shape)

    def resized(self, name, axis, size):
        return Value(name, (*self.shape[:axis], size, *self.shape[axis + 1 :]))


def typical(size):
    return size if isinstance(size, int) else 4 ** (size.count("n") + size.count("m"))


def combine(a, operator, b):
    if isinstance(a, int) and isinstance(b, int):
        return a * b if operator == "*" else a + b
    return f"({a}{operator}{b})"


class RandomGraph:
    """Each `op_` method makes a value from `x`, or gives None where it does not apply."""

    def __init__(self, seed, length):
        self.g = Graph(seed)
        self.random = np.random.default_rng([seed, 1])
        shape = self.pick([("n", "m", 16), ("n", 8, "m", 6), (2, 3, 8, "m"), ("n", 24), (2, 8, 4, 4), (1, "m", 8)])
        self.values = [Value(self.g.input(name, shape), shape) for name in ("x", "y")]
        operations = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        operations += [self.op_binary, self.op_linear, self.op_conv, self.op_unary, self.op_transpose] * 2
        while len(self.values) < length + 2:
            x = self.values[-1] if self.chance(0.7) else self.pick(self.values)
            made = self.pick(operations)(x)
            if made and 0 < made.rank <= 5 and np.prod([typical(size) for size in made.shape]) <= MAX_ELEMENTS:
                self.values.append(made)
        outputs = [value.name for value in self.values[2:-1] if self.chance(0.12)]
        self.model = self.g.model(self.values[-1].name, *outputs)

    def feed(self):
        return self.g.feed(n=self.pick([1, 2, 3, 5]), m=self.pick([1, 2, 4, 7]))

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, x):
        return int(self.random.integers(x.rank))

    def static_axis(self, x, least=2):
        axes = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size >= least]
        return self.pick(axes) if axes else None

    def alike(self, x):
        return self.pick([value for value in self.values if value.shape == x.shape])

    def sizes(self, x, start, end):
        return self.g.Shape(x.name, start=start, end=end)

    def op_unary(self, x):
        op_type = self.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Sin", "Elu", "HardSwish", "Softplus"])
        return Value(getattr(self.g, op_type)(x.name), x.shape)

    def op_binary(self, x):
        def fits(y):
            return y.rank <= x.rank and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

        y, op_type = self.pick([y for y in self.values if fits(y)]), self.pick(["Add", "Add", "Sub", "Mul", "Max"])
        other = self.g.Tanh(y.name) if op_type == "Mul" else y.name
        return Value(getattr(self.g, op_type)(*self.random.permutation([x.name, other]).tolist()), x.shape)

    def op_constant(self, x):
        axis = self.static_axis(x) if self.chance(0.7) else None
        shape = () if axis is None else (x.shape[axis], *[1] * (x.rank - axis - 1))
        constant = self.random.uniform(0.5, 1.5, shape)
        return Value(getattr(self.g, self.pick(["Add", "Sub", "Mul", "Div"]))(x.name, constant), x.shape)

    def op_where(self, x):
        y = self.alike(x)
        return Value(self.g.Where(self.g.Less(x.name, y.name), x.name, y.name), x.shape)

    def op_wrapping_integers(self, _):
        x, g = self.values[0], self.g
        small = g.Cast(g.Cast(g.Mul(x.name, 64.0), to=TensorProto.INT32), to=TensorProto.INT8)
        return Value(g.Mul(g.Cast(small, to=TensorProto.FLOAT), 1 / 64), x.shape)

    def op_transpose(self, x):
        order = self.random.permutation(x.rank).tolist()
        return Value(self.g.Transpose(x.name, perm=order), tuple(x.shape[axis] for axis in order))

    def op_join_axes(self, x):
        axis = self.axis(x)
        if axis + 1 < x.rank:
            target = self.g.Concat(self.sizes(x, 0, axis), [-1], self.sizes(x, axis + 2, x.rank), axis=0)
            size = combine(x.shape[axis], "*", x.shape[axis + 1])
            return Value(self.g.Reshape(x.name, target), (*x.shape[:axis], size, *x.shape[axis + 2 :]))

    def op_split_axis(self, x):
        axis, factor = self.static_axis(x), self.pick([1, 2, 3, 4])
        if axis is not None and x.shape[axis] % factor == 0:
            parts = [factor, x.shape[axis] // factor]
            target = self.g.Concat(self.sizes(x, 0, axis), parts, self.sizes(x, axis + 1, x.rank), axis=0)
            return Value(self.g.Reshape(x.name, target), (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))

    def op_slice(self, x):
        axis = self.static_axis(x)
        if axis is not None:
            size = x.shape[axis]
            start, end, step = self.pick(
                [(0, size // 2, 1), (size // 2, size, 1), (0, size, 2), (-1, -size - 1, -1), (1, 2, 1)]
            )
            return x.resized(
                self.g.Slice(x.name, [start], [end], [axis], [step]), axis, len(range(size)[start:end:step])
            )

    def op_take_one(self, x):
        axis = self.axis(x)
        return Value(self.g.Gather(x.name, self.pick([0, -1]), axis=axis), x.shape[:axis] + x.shape[axis + 1 :])

    def op_gather(self, x):
        axis = self.static_axis(x)
        if axis is not None:
            return x.resized(self.g.Gather(x.name, self.random.integers(-2, x.shape[axis], 4), axis=axis), axis, 4)

    def op_concat(self, x):
        axis = self.axis(x)
        return x.resized(self.g.Concat(x.name, self.alike(x).name, axis=axis), axis, combine(x.shape[axis], "*", 2))

    def op_pad(self, x):
        axis = self.axis(x)
        return x.resized(
            self.g.Pad(x.name, [1, 2], self.pick([0.0, 0.5]), [axis]), axis, combine(x.shape[axis], "+", 3)
        )

    def op_expand(self, x):
        axis = self.axis(x)
        wider = self.g.Expand(self.g.Unsqueeze(x.name, [axis]), [3] + [1] * (x.rank - axis))
        return Value(wider, (*x.shape[:axis], 3, *x.shape[axis:]))

    def op_reduce(self, x):
        axis = self.axis(x)
        return x.resized(getattr(self.g, self.pick(["ReduceMean", "ReduceMax", "ReduceL2"]))(x.name, [axis]), axis, 1)

    def op_softmax(self, x):
        return Value(getattr(self.g, self.pick(["Softmax", "LogSoftmax"]))(x.name, axis=self.axis(x)), x.shape)

    def op_spelled_norm(self, x):
        g, axes = self.g, [self.axis(x)]
        centred = g.Sub(x.name, g.ReduceMean(x.name, axes)) if self.chance(0.5) else x.name
        return Value(g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), axes), 0.1))), x.shape)

    def op_cumsum(self, x):
        return Value(self.g.Mul(self.g.CumSum(x.name, self.axis(x)), 0.25), x.shape)

    def op_top_k(self, x):
        axis = self.static_axis(x)
        if axis is not None:
            return x.resized(self.g.TopK(x.name, [2], axis=axis, outputs=2)[0], axis, 2)

    def op_scatter_rows(self, x):
        if isinstance(x.shape[0], int):
            rows = self.random.permutation(x.shape[0])[: max(x.shape[0] // 2, 1)]
            updates = self.g.Slice(self.alike(x).name, [0], [len(rows)], [0])
            return Value(self.g.ScatterND(x.name, rows[:, None], updates), x.shape)

    def op_select(self, x):
        """Keeps every other row, by a mask whose count only a run knows."""
        g, axis = self.g, int(self.random.integers(x.rank))
        positions = g.Range(0, g.Squeeze(self.sizes(x, axis, axis + 1)), 1)
        never = g.Cast(g.ReduceMax(g.Mul(self.values[0].name, 0.0), keepdims=0), to=TensorProto.INT64)
        mask = g.Equal(g.Mod(positions, 2), never)
        if self.chance(0.5):
            y = g.Compress(x.name, mask, axis=axis)
        else:
            y = g.Gather(x.name, g.Squeeze(g.NonZero(mask), [0]), axis=axis)
        return x.resized(y, axis, f"{x.shape[axis]}/2")

    def op_linear(self, x):
        if isinstance(x.shape[-1], int):
            size = self.pick([x.shape[-1], 3, 8, 16])
            return x.resized(self.g.linear(x.name, x.shape[-1], size, self.chance(0.6)), x.rank - 1, size)

    def op_linear_of_concat(self, x):
        if isinstance(size := x.shape[-1], int):
            sides = self.random.permutation([x.name, self.g.linear(self.alike(x).name, size, 8)]).tolist()
            return Value(self.g.linear(self.g.Concat(*sides, axis=-1), size + 8, size), x.shape)

    def swapped(self, x):
        return self.g.Transpose(x.name, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def op_gram(self, x):
        if x.rank >= 2:
            product = self.g.MatMul(x.name, self.swapped(self.alike(x)))
            return x.resized(self.g.Tanh(self.g.Mul(product, 0.1)), x.rank - 1, x.shape[-2])

    def op_attention(self, x):
        if x.rank >= 2:
            g = self.g
            q = g.Mul(x.name, 0.25) if self.chance(0.5) else g.Tanh(x.name)
            scores = g.Div(g.MatMul(q, self.swapped(self.alike(x))), 2.0)
            if self.chance(0.5):
                scores = g.Add(scores, g.ReduceMean(self.swapped(x), [-2]))
            weights = g.Softmax(scores, axis=self.pick([-1, -1, -1, -2]))
            return Value(g.MatMul(weights, self.alike(x).name), x.shape)

    def shrunk(self, name, x, channels, stride):
        sizes = [-(-size // stride) if isinstance(size, int) else f"{size}/{stride}" for size in x.shape[2:]]
        return Value(name, (x.shape[0], channels, *(x.shape[2:] if stride == 1 else sizes)))

    def op_conv(self, x):
        if x.rank == 4 and isinstance(inputs := x.shape[1], int):
            group, stride = self.pick([1, 1, 1, inputs]), self.pick([1, 1, 2])
            outputs = self.pick([inputs, 3, 8]) if group == 1 else inputs
            y = self.g.conv(x.name, inputs, outputs, self.pick([1, 3, 5]), stride, group=group)
            if self.chance(0.3):
                y = self.g.BatchNormalization(y, *self.random.uniform(0.5, 1.5, (4, outputs)))
            return self.shrunk(y, x, outputs, stride)

    def op_pool(self, x):
        if x.rank == 4:
            stride, pool = self.pick([1, 2]), self.pick([self.g.MaxPool, self.g.AveragePool])
            return self.shrunk(
                pool(x.name, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2), x, x.shape[1], stride
            )

    def op_resize(self, x):
        if x.rank == 4:
            y = self.g.Resize(x.name, "", [1.0, 1.0, 2.0, 1.0], mode=self.pick(["nearest", "linear"]))
            return x.resized(y, 2, combine(x.shape[2], "*", 2))

    def op_if(self, x):
        then, otherwise = Graph(parent=self.g), Graph(parent=self.g)
        first = then.Add(then.Relu(x.name), self.alike(x).name)
        second = otherwise.Softmax(otherwise.Neg(x.name), axis=-1)
        condition = self.g.Greater(self.g.Size(self.values[0].name), 100)
        return Value(
            self.g.If(condition, then_branch=then.graph([first]), else_branch=otherwise.graph([second])), x.shape
        )

    def op_loop(self, x):
        body, tag, appends = Graph(parent=self.g), len(self.g.nodes), self.chance(0.5)
        iteration, again = body.input(f"i{tag}", [], np.int64), body.input(f"again{tag}", [], bool)
        state = body.input(f"state{tag}", None)
        piece = body.Sin(body.Add(self.alike(x).name, body.Cast(iteration, to=TensorProto.FLOAT)))
        result = body.Concat(state, piece, axis=0) if appends else body.Tanh(body.Add(state, piece))
        y = self.g.Loop(2, True, x.name, body=body.graph([body.Identity(again), result]))
        return x.resized(y, 0, combine(x.shape[0], "*", 3 if appends else 1))


class AwkwardGraph(RandomGraph):
    """Adds integers that wrap, arithmetic on positions, sizes that may be 0, and blocks that only pass values on."""

    INTEGERS = (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64)

    def feed(self):
        return self.g.feed(n=self.pick([0, 1, 2, 5]), m=self.pick([0, 1, 4, 7]))

    def length(self, x, axis):
        return self.g.Squeeze(self.sizes(x, axis, axis + 1))

    def along(self, vector, x, axis):
        return self.g.Unsqueeze(vector, list(range(1, x.rank - axis))) if axis + 1 < x.rank else vector

    def body(self, carried):
        body, tag = Graph(parent=self.g), len(self.g.nodes)
        iteration, again = body.input(f"i{tag}", [], np.int64), body.input(f"again{tag}", [], bool)
        return body, iteration, body.Identity(again), *(body.input(f"{name}{tag}", None) for name in carried)

    def op_integers(self, _):
        g, dtype = self.g, np.dtype(self.pick(self.INTEGERS))
        a, b = (
            g.Cast(g.Cast(g.Mul(x.name, 64.0), to=TensorProto.INT64), to=helper.np_dtype_to_tensor_dtype(dtype))
            for x in self.values[:2]
        )
        for _ in range(3):
            op_type = self.pick(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "BitwiseAnd", "BitwiseXor"])
            constant = np.array(self.pick([1, 2, 7, 64, -3, -1, 2**31 - 1, 2**62 + 1])).astype(dtype)
            a = getattr(g, op_type)(a, constant if op_type in ("Div", "Mod") or self.chance(0.5) else b)
        return Value(g.Mul(g.Cast(g.Mod(a, np.array(101, dtype)), to=TensorProto.FLOAT), 1 / 64), self.values[0].shape)

    def op_positions(self, x):
        g, axis = self.g, self.axis(x)
        length = self.length(x, axis)
        at = g.Range(0, length, 1)
        for _ in range(3):
            op_type = self.pick(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
            at = getattr(g, op_type)(at, self.pick([2, 3, -2, 5, g.Add(length, 1)]))
        return Value(g.Gather(x.name, g.Mod(at, g.Max(length, 1)), axis=axis), x.shape)

    def op_open_slice(self, x):
        axis, (start, end, step) = self.axis(x), self.pick([(1, 999, 1), (0, -1, 1), (-1, -999, -2), (0, 2, 1)])
        if isinstance(x.shape[axis], str):
            y = self.g.Slice(x.name, [start], [end], [axis], [step])
            return x.resized(y, axis, f"{x.shape[axis]}[{start}:{end}]")

    def op_scatter_twice(self, x):
        g, axis = self.g, self.axis(x)
        at = g.Expand(self.along(g.Div(g.Range(0, self.length(x, axis), 1), 2), x, axis), g.Shape(x.name))
        reduction = self.pick(["none", "add", "max"])
        return Value(g.ScatterElements(x.name, at, self.alike(x).name, axis=axis, reduction=reduction), x.shape)

    def op_loop_over_rows(self, x):
        body, iteration, again = self.body("")
        row = body.Gather(x.name, iteration)
        so_far = body.ReduceSum(body.Slice(x.name, [0], body.Unsqueeze(iteration, [0]), [0]), [0], keepdims=0)
        y = self.g.Loop(self.length(x, 0), True, body=body.graph([again, self.pick([row, body.Tanh(row), so_far])]))
        return Value(self.g.Reshape(y, self.g.Shape(x.name), allowzero=1), x.shape)

    def op_loop_that_joins(self, x):
        (body, _, again, joined, piece), axis = self.body("uv"), self.axis(x)
        longer = body.Concat(*self.random.permutation([joined, self.pick([piece, x.name])]).tolist(), axis=axis)
        following = self.pick([body.Sin(piece), body.Identity(piece), body.Identity(x.name)])
        count = self.g.Mod(self.g.Size(self.values[0].name), 5)
        y, _ = self.g.Loop(count, True, x.name, x.name, outputs=2, body=body.graph([again, longer, following]))
        return x.resized(y, axis, f"nn{len(self.g.nodes)}")

    def op_if_that_repeats(self, x):
        then, otherwise = Graph(parent=self.g), Graph(parent=self.g)
        positive = then.Relu(x.name)
        first, second = self.g.If(
            self.g.Greater(self.g.ReduceSum(self.values[0].name, keepdims=0), 0.0),
            outputs=2,
            then_branch=then.graph([positive, then.Identity(positive)]),
            else_branch=otherwise.graph([otherwise.Identity(self.alike(x).name), otherwise.Neg(x.name)]),
        )
        self.values.append(Value(first, x.shape))
        return Value(second, x.shape)


class ExtremeGraph(RandomGraph):
    """Adds layers that take an offset out exactly, and is fed values that are hard on rounding."""

    OFFSET = 1e5
    KINDS = ("huge", "tiny", "far from zero", "of all sizes", "infinite", "NaN")

    def feed(self, kind):
        feed = self.g.feed(n=self.pick([2, 3]), m=self.pick([4, 7]))
        for x in feed.values():
            if kind in ("huge", "tiny"):
                x *= 1e15 if kind == "huge" else 1e-15
            elif kind == "far from zero":
                x += self.OFFSET
            elif kind == "of all sizes":
                x *= 10.0 ** self.random.integers(-8, 9, x.shape)
            else:
                x.flat[self.random.integers(x.size)] = np.nan if kind == "NaN" else self.pick([np.inf, -np.inf])
        return feed

    def op_centring(self, _):
        x = self.pick(self.values[:2])
        if isinstance(size := x.shape[-1], int):
            if self.chance(0.5):
                y = self.g.Sub(self.g.MatMul(x.name, np.eye(size)), np.full(size, self.OFFSET))
            else:
                y = self.g.MatMul(x.name, np.eye(size) - np.roll(np.eye(size), 1, 0))
            return self.pick([self.op_linear, self.op_linear_of_concat, self.op_constant])(Value(y, x.shape))

    def op_two_layers(self, x):
        if isinstance(size := x.shape[-1], int):
            return Value(self.g.linear(self.g.linear(x.name, size, 32), 32, size), x.shape)

    def op_layer_norm(self, x):
        if isinstance(size := x.shape[-1], int):
            y = self.g.LayerNormalization(x.name, self.g.weights(size), self.g.weights(size))
            return self.op_linear(Value(y, x.shape))

    def in_float64(self):
        """The model with the same constants, and float64 wherever it has float32."""
        model = onnx.load_from_string(self.model)
        graphs = [model.graph]
        for graph in graphs:
            for tensor in graph.initializer:
                if tensor.data_type == TensorProto.FLOAT:
                    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(float), tensor.name))
            for declared in graph.input:
                if declared.type.tensor_type.elem_type == TensorProto.FLOAT:
                    declared.type.tensor_type.elem_type = TensorProto.DOUBLE
            for attribute in (attribute for node in graph.node for attribute in node.attribute):
                graphs += [attribute.g] if attribute.HasField("g") else []
                if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                    attribute.i = TensorProto.DOUBLE
        return model
