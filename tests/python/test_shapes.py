"""One engine for every shape: sizes that the data decides, empty tensors and control flow."""

import os

import capi
import numpy as np
import pytest
from capi import Context, Engine, ints, parse
from numpy.testing import assert_allclose, assert_array_equal
from support import random, reference


def is_real_gpu(engine):
    return engine.device.handle and b"NVIDIA" in capi.raw("device_name", engine.device.handle, result=capi.c.c_char_p)


def test_a_frozen_engine_serves_any_count(device, tmp_path):
    model = parse(
        """(float[N] s, float[N,16] d) => (float[K,K] y) {
            hit = Greater(s, zero) at = NonZero(hit) rows = Squeeze(at, first)
            picked = Gather(d, rows) turned = Transpose(picked) y = MatMul(picked, turned) }""",
        zero=np.float32(0),
        first=ints(0),
    )
    Engine(
        model,
        device,
        cache_dir=tmp_path,
        cache_mode="read-write",
        opt_shapes="s:100,d:100x16",
    ).close()
    engine = Engine(model, device, cache_dir=tmp_path, cache_mode="frozen")
    context = Context(engine)
    for size, hits in ((100, 10), (100, 0), (100, 1), (100, 100), (5000, 3000)):
        s = np.float32(np.random.default_rng(0).permutation(size) < hits)
        d = random(size, 16)
        assert_allclose(context.run(s, d)[0], d[s > 0] @ d[s > 0].T, atol=1e-4)
    assert (engine["builds"], engine["kernels_compiled"], engine["tactics_timed"]) == (
        0,
        0,
        0,
    )


def test_unseen_shapes_of_convolutions_compile_nothing(device):
    weights = {f"w{i}": random(4, 4 if i else 3, 3, 3, seed=i) / 4 for i in range(6)}
    layers = " ".join(f"x{i + 1} = Conv<pads = [1,1,1,1]>(x{i}, w{i})" for i in range(6))
    model = parse(f"(float[B,3,48,W] x0) => (float[B,4,48,W] x6) {{ {layers} }}", **weights)
    engine = Engine(model, device)
    context, compiled = Context(engine), engine["kernels_compiled"]
    # Six layers see six pixels to the right, so a narrower image has the same answers but for its last six columns.
    whole = random(8, 3, 48, 480)
    [expected] = reference(model, {"x0": whole})
    widths = np.random.default_rng(0).permutation(np.arange(90, 481))[: 200 if is_real_gpu(engine) else 3]
    for run, width in enumerate(widths):
        x = np.ascontiguousarray(whole[: 1 + run % 8, ..., :width])
        [y] = context.run(x)
        assert np.abs(y[..., :-6] - expected[: len(x), ..., : width - 6]).max() < 1e-3
        if run % 25 == 0:
            assert_allclose(y, reference(model, {"x0": x})[0], atol=1e-3)
    assert context.run(whole[:0])[0].shape == (0, 4, 48, 480)
    assert engine["kernels_compiled"] == compiled


@pytest.mark.parametrize("k", [3841, 100_000])
def test_top_k_has_no_cap_and_breaks_ties_low(device, k):
    model = parse("(float[1,100000] x, int64[1] k) => (float[1,K] v, int64[1,K] at) { v, at = TopK(x, k) }")
    x = np.float32(np.arange(100_000) % 1000)[None]
    values, at = Context(Engine(model, device)).run(x, ints(k))
    assert_array_equal(at[0, :3], [999, 1999, 2999])
    assert_array_equal(at[0], np.argsort(-x[0], kind="stable")[:k])
    assert_array_equal(values[0], x[0, at[0]])


def test_branches_may_differ_in_rank(device):
    model = parse(
        """(float[2,C,3] x) => (float[] y) {
            size = Shape<start = 1, end = 2>(x) single = Equal(size, one)
            picked = If(single) <then_branch = a () => (float[2,3] less) { less = Squeeze(x, one) },
                                 else_branch = b () => (float[2,C,3] same) { same = Identity(x) }>
            y = Relu(picked) }""",
        one=ints(1),
    )
    context = Context(Engine(model, device))
    for channels, shape in ((1, (2, 3)), (4, (2, 4, 3)), (1, (2, 3))):
        x = random(2, channels, 3)
        assert_array_equal(context.run(x)[0], np.maximum(x, 0).reshape(shape), strict=True)


def test_a_run_without_detections_leaves_no_trace(device):
    model = parse(
        """(float[1,6,4] boxes, float[1,1,6] scores) => (float[K,4] kept, float[4] total, float[M,4] joined) {
            chosen = NonMaxSuppression(boxes, scores, most, overlap, threshold)
            index = Gather<axis = 1>(chosen, two) flat = Squeeze(boxes, first) kept = Gather(flat, index)
            total = ReduceSum<keepdims = 0>(kept, first) joined = Concat<axis = 0>(kept, extra) }""",
        most=ints(6),
        overlap=np.float32([0.5]),
        threshold=np.float32([0.5]),
        two=np.int64(2),
        first=ints(0),
        extra=np.float32([[1, 2, 3, 4]]),
    )
    context = Context(Engine(model, device))
    boxes = np.float32([[[i, i, i + 9, i + 9] for i in (0, 1, 20, 21, 40, 60)]])
    scores = np.float32([[[0.9, 0.8, 0.7, 0.95, 0.6, 0.1]]])
    first, empty, again = (context.run(boxes, s) for s in (scores, scores / 10, scores))
    assert_array_equal(first[0], boxes[0, [3, 0, 4]])
    for got, expected in zip(empty, (np.zeros((0, 4)), np.zeros(4), [[1, 2, 3, 4]]), strict=True):
        assert_array_equal(got, np.float32(expected), strict=True)
    for got, expected in zip(again, first, strict=True):
        assert_array_equal(got, expected)


def test_axes_that_share_a_question_mark_are_unrelated(device):
    model = parse("(float[N,3,N,N] x) => (float[N,3,N,N] y) { y = Relu(x) }")
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "?"
    x = random(2, 3, 48, 320)
    assert_array_equal(Context(Engine(model, device)).run(x)[0], np.maximum(x, 0))


def test_axes_of_one_name_may_broadcast(device):
    text = """(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,length,8] y) {
        rows = Gather(table, ids) wide = Unsqueeze(mask, last) weight = Cast<to = 1>(wide) y = Mul(rows, weight) }"""
    table = random(50, 8)
    context = Context(Engine(parse(text, table=table, last=ints(2)), device))
    ids = np.arange(48).reshape(2, 24)
    for mask in (ids % 2, ids[:1] % 3, ids % 5):
        assert_array_equal(context.run(ids, mask)[0], table[ids] * np.float32(mask[..., None]))


def test_resize_takes_its_sizes_from_an_input(device):
    model = parse("""(float[1,2,H,W] x, int64[4] sizes) => (float[1,2,A,B] y) {
        pooled = MaxPool<kernel_shape = [2,2]>(x) y = Resize<mode = "nearest">(pooled, , , sizes) }""")
    context, x = Context(Engine(model, device)), random(1, 2, 6, 7)
    for sizes in (ints(1, 2, 9, 4), ints(1, 2, 3, 30)):
        assert_array_equal(
            context.run(x, context.device.upload(sizes))[0],
            reference(model, {"x": x, "sizes": sizes})[0],
        )


def test_a_huge_output_is_right_past_element_two_to_the_31(device):
    engine = Engine(
        parse("(uint8[A,1] a, uint8[1,B] b) => (uint8[A,B] y) { y = Add(a, b) }"),
        device,
    )
    if device == "cuda" and not is_real_gpu(engine):
        pytest.skip("too slow in the emulator")
    if device != "cuda" and not os.environ.get("PRECAST_TEST_HUGE"):
        pytest.skip("takes 2.1 GB of memory; set PRECAST_TEST_HUGE=1")
    a, b = (
        np.uint8(np.arange(65536) % 251)[:, None],
        np.uint8(np.arange(32769) % 241)[None],
    )
    context = Context(engine)
    context.call("set_output", 0, None, 0, engine.device.ordinal)
    context.bind(a, b)
    context.call("run")
    y = context.view(0)
    assert y.dims == (65536, 32769)
    for row in (0, 65533, 65534, 65535):
        part = capi.Tensor.of(np.uint8, (32769,), y.data + row * 32769, y.device)
        assert_array_equal(part.numpy(engine.device), a[row] + b[0])


LOOP = """(int64 count, float[N,2] start, float[1,2] row) => (float[M,2] grown, float[K,1,2] rows) {
    grown, rows = Loop(count, , start) <body = step (int64 i, bool go, float[L,2] past)
                                                => (bool on, float[P,2] longer, float[1,2] scaled) {
        on = Identity(go) factor = Cast<to = 1>(i) scaled = Mul(row, factor)
        longer = Concat<axis = 0>(past, scaled) }> }"""


def test_a_loop_grows_and_stacks(device):
    context = Context(Engine(parse(LOOP), device))
    row = random(1, 2)
    for count, length in ((3, 2), (0, 2), (150, 0), (1, 5)):
        grown, rows = context.run(np.array(count), random(length, 2), row)
        added = np.arange(count, dtype=np.float32)[:, None] * row
        assert_array_equal(grown, np.concatenate([random(length, 2), added]), strict=True)
        assert_array_equal(rows.reshape(-1, 2), added, strict=True)


def test_a_loop_swaps_what_it_carries_and_ends_on_its_data(device):
    model = parse(
        """(float[1] a, float[1] b) => (float[1] p, float[1] q) {
            p, q = Loop( , yes, a, b) <body = step (int64 i, bool go, float[1] u, float[1] v)
                                               => (bool on, float[1] first, float[1] second) {
                first = Identity(v) second = Add(u, v) below = Less(second, bound) on = Squeeze(below) }> }""",
        yes=np.array(True),
        bound=np.float32([100]),
    )
    context = Context(Engine(model, device))
    assert_array_equal(context.run(np.float32([0]), np.float32([1])), [[89], [144]])
    assert_array_equal(context.run(np.float32([70]), np.float32([80])), [[80], [150]])


def test_a_loop_may_carry_and_stack_one_tensor(device):
    model = parse(
        """(int64 count, float[N] x) => (float[N] last, float[K,N] all, float[K,N] again) {
        last, all, again = Loop(count, , x) <body = step (int64 i, bool go, float[N] a)
                                                     => (bool on, float[N] b, float[N] c, float[N] d) {
            b = Add(a, x) c = Identity(b) d = Identity(b)
            total = ReduceSum<keepdims = 0>(b) on = Less(total, bound) }> }""",
        bound=np.float32(4000),
    )
    context = Context(Engine(model, device))
    for size, count in ((64, 9), (64, 200), (3, 50)):
        last, stacked, again = context.run(np.array(count), np.ones(size, np.float32))
        expected = np.arange(2, min(count + 1, -(-4000 // size)) + 1)[:, None] * np.ones(size)
        assert_array_equal(stacked, expected)
        assert_array_equal(again, expected)
        assert_array_equal(last, expected[-1])
