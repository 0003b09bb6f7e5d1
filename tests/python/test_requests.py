"""Bindings: bad requests, the caller's buffers, and outputs that are not plain results."""

import ctypes as c
import gc
import os
import threading
import time

import capi
import numpy as np
import pytest
from capi import Context, Engine, Tensor, fails, ints, parse
from numpy.testing import assert_allclose, assert_array_equal
from support import random

ADD = "(float[N,3] a, float[M,3] b) => (float[N,3] y) { y = Add(a, b) }"
DOUBLE = "(float[N] x) => (float[N] y) { y = Add(x, x) }"
GATHER = "(float[N,4] table, int64[K] index) => (float[K,4] y) { y = Gather(table, index) }"


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (None, ["input 'b' is missing"]),
        (np.zeros((2, 3), np.float64), ["'b'", "float64", "float32"]),
        (np.zeros(3, np.float32), ["'b'", "[3]", "rank 2"]),
        (np.zeros((2, 4), np.float32), ["'b'", "[2,4]", "axis 1", "size 3"]),
        (
            np.zeros((5, 3), np.float32),
            ["y_node", "'a' has the shape [2,3]", "'b' has the shape [5,3]"],
        ),
        (Tensor.of(np.float32, (2, 3)), ["'b'", "no data"]),
        (Tensor.of(np.float32, (-2, 3), 64), ["'b'", "negative"]),
        (Tensor.of(np.float32, (2, 3), 64, device=7), ["'b'", "GPU 7"]),
    ],
)
def test_a_bad_input_is_named_and_the_next_run_is_right(device, b, words):
    context = Context(Engine(parse(ADD), device))
    a = random(2, 3)
    assert_array_equal(context.run(a, a)[0], a + a)
    for _ in range(2):
        with fails(capi.INVALID_ARGUMENT, *words):
            context.run(a, b)
    assert_array_equal(context.run(a, a[:1])[0], a + a[:1])


def test_an_optional_input_has_its_shape_checked_too(device):
    context = Context(Engine(parse("(optional(float[N,2]) x) => (bool y) { y = OptionalHasElement(x) }"), device))
    with fails(capi.INVALID_ARGUMENT, "'x'", "[5]", "rank 2"):
        context.run(random(5))
    with fails(capi.INVALID_ARGUMENT, "'x'", "[5,3]", "axis 1"):
        context.run(random(5, 3))
    assert [context.run(x)[0] for x in (random(5, 2), None)] == [True, False]


def test_calls_out_of_turn_are_errors(device):
    context = Context(Engine(parse(DOUBLE), device))
    with fails(capi.INVALID_ARGUMENT, "until a run succeeds"):
        context.view(0)
    with fails(capi.INVALID_ARGUMENT, "no input 1"):
        context.bind(random(2), random(2))
    with fails(capi.INVALID_ARGUMENT, "no output 3"):
        context.call("set_output", 3, None, 0, capi.HOST)


def test_an_index_out_of_range_names_its_node(device):
    context = Context(Engine(parse(GATHER), device))
    table = random(5, 4)
    for rows, index in ((5, 5), (5, -6), (5, 1 << 40), (0, 0)):
        with fails(
            capi.OUT_OF_RANGE if rows else capi.INVALID_ARGUMENT,
            "y_node",
            "Gather",
            "out of range",
        ):
            context.run(table[:rows], ints(0, index))
        assert_array_equal(context.run(table, ints(-5, 4))[0], table[[0, 4]])


def test_an_enqueued_run_reports_its_index_at_the_wait(accelerator):
    context = Context(Engine(parse(GATHER), accelerator))
    context.bind(random(5, 4), ints(9))
    context.call("enqueue")
    with fails(capi.OUT_OF_RANGE, "y_node"):
        context.call("wait")
    context.call("wait")


def test_a_buffer_that_is_too_small_gets_the_size_and_no_overrun(device):
    context = Context(Engine(parse("(float[2,3] x) => (int64[2,K] y) { y = NonZero(x) }"), device))
    x = np.float32([[1, 2, 0], [3, 0, 4]])
    buffer = context.device.upload(np.full(10, -7, np.int64))
    context.bind_output(0, buffer, capacity=56)
    with fails(capi.BUFFER_TOO_SMALL, "'y'", "[2,4]", "64 bytes"):
        context.run(x)
    assert_array_equal(buffer.numpy(), -7)
    context.bind_output(0, buffer, capacity=64)
    assert_array_equal(context.run(x)[0], np.nonzero(x))
    assert_array_equal(buffer.numpy(), [0, 0, 1, 1, 0, 1, 0, 2, -7, -7])


def test_buffers_need_only_the_alignment_of_an_element(device):
    context = Context(Engine(parse(DOUBLE), device))
    x = random(65)
    source, target = (
        context.device.upload(x),
        context.device.upload(np.zeros(66, np.float32)),
    )
    context.bind_output(0, target, offset=4)
    context.run(Tensor.of(np.float32, (64,), source.tensor.data + 4, context.device.ordinal))
    assert_array_equal(target.numpy(), [0, *(2 * x[1:]), 0])


def test_an_output_may_be_an_inputs_buffer(device):
    context = Context(Engine(parse("(float[N,N] x) => (float[N,N] y) { y = Transpose(x) }"), device))
    x = random(70, 70)
    both = context.device.upload(x)
    context.bind_output(0, both)
    for expected in (x.T, x, x.T):
        context.run(both)
        assert_array_equal(both.numpy(), expected)


def test_two_inputs_may_be_swapped_in_place(device):
    model = parse("(float[4] a, float[4] b) => (float[4] p, float[4] q) { p = Identity(b) q = Identity(a) }")
    context = Context(Engine(model, device))
    a, b = (context.device.upload(random(4, seed=seed)) for seed in (1, 2))
    context.bind_output(0, a)
    context.bind_output(1, b)
    context.run(a, b)
    assert_array_equal(a.numpy(), random(4, seed=2))
    assert_array_equal(b.numpy(), random(4, seed=1))


@pytest.mark.parametrize("on_device", [False, True])
def test_outputs_that_are_inputs_constants_or_repeats_have_their_own_memory(device, on_device):
    text = "(float[N] x) => (float[N] x, float[2] k, float[N] y, float[N] z) { y = Neg(x) z = Identity(y) }"
    context = Context(Engine(parse(text, k=np.float32([1, 2])), device))
    for index in range(4 * on_device):
        context.call("set_output", index, None, 0, context.device.ordinal)
    x = context.device.upload(random(3))
    context.run(x)
    kept = [context.take(index) for index in range(4)]
    assert len({value.tensor.data for value in (x, *kept)}) == 5
    context.run(random(3, seed=1))
    context.close()
    context.engine.close()
    for value, expected in zip(kept, (random(3), [1, 2], -random(3), -random(3)), strict=True):
        assert_array_equal(value.numpy(), expected)


def test_an_empty_input_may_have_any_address(device):
    text = "(float[N,2] past, float[1,2] x) => (float[M,2] y) { y = Concat<axis = 0>(past, x) }"
    context = Context(Engine(parse(text), device))
    for ordinal in (capi.HOST, context.device.ordinal):
        for address in (None, 1, 16):
            assert_array_equal(
                context.run(Tensor.of(np.float32, (0, 2), address, ordinal), random(1, 2))[0],
                random(1, 2),
            )


def test_a_size_that_overflows_is_an_error(device):
    text = "(float[1] x, int64[2] size) => (float[A,B] y) { y = Expand(x, size) }"
    context = Context(Engine(parse(text), device))
    for size, code in (
        (1 << 32, capi.LIMIT),
        (1 << 31, capi.LIMIT),
        (1 << 29, capi.OUT_OF_MEMORY),
    ):
        with fails(code):
            context.run(random(1), ints(size, size))
    assert_array_equal(context.run(np.float32([3]), ints(2, 1))[0], [[3], [3]])


def test_a_loop_that_never_ends_can_be_cancelled(device):
    text = """(int64 count, float[2] x) => (float[2] y) {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
            on = Identity(go) b = Neg(a) }> }"""
    context = Context(Engine(parse(text), device))
    over = threading.Event()

    def cancel():
        while not over.wait(0.02):
            capi.raw("cancel", context.handle)

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        with fails(capi.CANCELLED):
            context.run(np.array(1 << 39), random(2))
    finally:
        over.set()
        thread.join()
    assert_array_equal(context.run(np.array(3), random(2))[0], -random(2))


def test_a_profile_lists_the_steps_and_leaves_the_answer(device):
    w = random(16, 8)
    text = "(float[N,16] x) => (float[N,8] y) { p = MatMul(x, w) y = Softmax(p) }"
    context = Context(Engine(parse(text, w=w), device))
    expected = context.run(random(40, 16))[0]
    report = context.profile()
    assert_array_equal(context.view(0).numpy(), expected)
    assert sum(step["flops"] for step in report["steps"]) == 2 * 40 * 16 * 8
    assert {"MatMul", "Softmax"} <= {op for step in report["steps"] for op in step["op_types"]}
    assert_allclose(report["microseconds"], sum(step["microseconds"] for step in report["steps"]))
    assert 40 * 8 * 4 <= report["live_bytes"] <= report["arena_bytes"]
    assert all((step["tactic"] is not None) == (device == "cuda") for step in report["steps"])


def test_a_profile_of_a_long_segment_times_each_step(gpu):
    chain = " ".join(f"x{i + 1} = Cos(x{i})" for i in range(200))
    context = Context(Engine(parse(f"(float[64] x0) => (float[64] x200) {{ {chain} }}"), gpu, disable_passes="*"))
    expected = context.run(random(64))[0]
    times = [step["microseconds"] for step in context.profile()["steps"]]
    assert_array_equal(context.view(0).numpy(), expected)
    assert len(times) == 200
    assert all(sum(times[first : first + 40]) > 0 for first in range(0, 200, 40))


def in_child(work):
    """Runs `work` in the child of a fork, and gives whether it returned True within ten seconds."""
    gc.collect()
    child = os.fork()
    if not child:
        passed = False
        try:
            passed = work()
        finally:
            os._exit(0 if passed else 1)
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return status == 0
        time.sleep(0.01)
    os.kill(child, 9)
    os.waitpid(child, 0)
    return False


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_the_cpu_works_and_the_gpu_says_why_not(device):
    context = Context(Engine(parse(DOUBLE), device, threads=2))
    x = random(300_000 if device != "cuda" else 8)
    assert_array_equal(context.run(x)[0], 2 * x)

    def work():
        if device != "cuda":
            return np.array_equal(context.run(x)[0], 2 * x)
        for attempt in (
            lambda: context.run(x),
            lambda: Context(context.engine),
            lambda: Engine(parse(ADD), device),
        ):
            with fails(capi.NO_DEVICE, "fork"):
                attempt()
        context.close()
        context.engine.close()
        return True

    assert in_child(work)
    assert_array_equal(context.run(x)[0], 2 * x)


def test_prepare_checks_its_shapes(device):
    context = Context(Engine(parse(ADD), device))
    with fails(capi.INVALID_ARGUMENT, "y_node"):
        context.call(
            "prepare",
            (Tensor * 2)(Tensor.of(np.float32, (2, 3)), Tensor.of(np.float32, (4, 3))),
        )
    with fails(capi.INVALID_ARGUMENT, "'a'", "rank"):
        context.call("prepare", c.byref((Tensor * 2)()))
