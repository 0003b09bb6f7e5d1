"""The proof that a model's rows are independent, on which batching rests."""

import numpy as np
import pytest
from support import assert_close, make_model, open_session, random

CONSTANTS = {
    "w": random(8, 8),
    "bias": random(8),
    "kernel": random(4, 1, 3, 3),
    "zero": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "second": np.array([1]),
    "back": np.array([-1]),
    "far": np.array([-(2**62)]),
    "pair": np.array([2, 0]),
    "flat": np.array([-1, 8]),
}

INDEPENDENT = {
    "layer": "h = MatMul(x, w)\n g = Add(h, bias)\n y = LayerNormalization(g, bias)",
    "attention": "k = Transpose<perm=[0,2,1]>(x)\n s = MatMul(x, k)\n p = Softmax(s)\n y = MatMul(p, x)",
    "flattened": "f = Reshape(x, flat)\n h = MatMul(f, w)\n shape = Shape(x)\n y = Reshape(h, shape)",
    "batch in the middle": "t = Transpose<perm=[1,0,2]>(x)\n g = Gather(t, pair)\n s = Softmax<axis=0>(g)\n"
    "y = Transpose<perm=[1,0,2]>(s)",
    "image": "i = Unsqueeze(x, second)\n c = Conv<pads=[1,1,1,1]>(i, kernel)\n"
    "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)\n y = ReduceMean<keepdims=0>(p, second)",
    "lookup": "i = ArgMax<axis=2, keepdims=0>(x)\n y = Gather(w, i)",
    "scan": "y = CumSum(x, one)",
    "sort": "y, i = TopK(x, second)",
}
DEPENDENT = {
    "mean of the batch": "m = ReduceMean(x, first)\n y = Sub(x, m)",
    "softmax of the batch": "y = Softmax<axis=0>(x)",
    "scan of the batch": "y = CumSum(x, zero)",
    "reversed": "y = Slice(x, back, far, first, back)",
    "first row": "r = Gather(x, first)\n y = Add(x, r)",
    "batch as a number": "s = Shape<end=1>(x)\n n = Cast<to=1>(s)\n y = Mul(x, n)",
    "position as a number": "s = Shape(x)\n n = Gather(s, zero)\n r = Range(zero, n, one)\n f = Cast<to=1>(r)\n"
    "u = Unsqueeze(f, second)\n v = Unsqueeze(u, second)\n y = Add(x, v)",
    "interleaved": "t = Transpose<perm=[1,0,2]>(x)\n shape = Shape(x)\n y = Reshape(t, shape)",
    "shared scale": "q, scale, point = DynamicQuantizeLinear(x)\n y = DequantizeLinear(q, scale, point)",
    "products of rows": "f = Reshape(x, flat)\n t = Transpose(f)\n g = MatMul(t, f)\n y = MatMul(x, g)",
}


def session_of(body, device):
    return open_session(
        make_model(f"g (float[B,T,8] x) => (float[B,U,C] y) {{ {body} }}", **CONSTANTS), device, visible="t"
    )


def joined_and_apart(session):
    x = random(3, 4, 8)
    return session.run(None, {"x": x})[0], np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows_are_proved_so(device, body):
    session = session_of(body, device)
    assert_close(*joined_and_apart(session), 1e-4, 1e-4)
    assert session.can_batch({"x": (3, 4, 8)})


@pytest.mark.parametrize("body", DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_rows_are_not(device, body):
    session = session_of(body, device)
    assert not np.allclose(*joined_and_apart(session), 1e-4, 1e-4)
    assert not session.can_batch({"x": (3, 4, 8)})


def test_every_input_and_output_must_have_the_batch():
    add = open_session("g (float[B,T] a, float[B,T] b) => (float[B,T] y) { y = Add(a, b) }")
    assert add.can_batch({"a": (2, 5), "b": (2, 5)})
    assert not add.can_batch({"a": (2, 5), "b": (1, 5)})
    assert not add.can_batch({"a": (2, 5), "b": (2,)})
    assert not open_session("g (float[B] a, float[1] b) => (float[B] y) { y = Add(a, b) }").can_batch({"a": (1,)})
    assert not open_session("g (float[B] a) => (int64[1,K] y) { y = NonZero(a) }").can_batch({"a": (1,)})
