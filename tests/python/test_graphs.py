"""Graphs never change an answer: replays, splits, streams, the caller's own capture, threads and memory."""

import ctypes as c
from concurrent.futures import ThreadPoolExecutor

import capi
import numpy as np
import pytest
from capi import Context, Engine, Tensor, fails, ints, parse
from numpy.testing import assert_allclose, assert_array_equal
from support import random

DOUBLE = "(float[N] x) => (float[N] y) { y = Add(x, x) }"
MLP = "(float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }"
W = random(16, 16) / 4


def mlp(x):
    return np.maximum(x @ W, 0) @ W


class Driver:
    """The caller's own use of CUDA: a stream in the primary context, and captures of it."""

    def __init__(self, device):
        self.library, self.device = c.CDLL("libcuda.so.1"), device
        self.stream = capi.make("stream_create", device.handle)

    def call(self, name, *arguments):
        result = self.library[name](*(c.c_int64(a) if isinstance(a, int) else a for a in arguments))
        assert result == 0, f"{name} gave {result}"

    def __enter__(self):
        primary = c.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", c.byref(primary), self.device.ordinal)
        self.call("cuCtxPushCurrent_v2", primary)
        return self

    def __exit__(self, *_):
        capi.raw("stream_free", self.device.handle, self.stream)
        self.call("cuCtxPopCurrent_v2", c.byref(c.c_void_p()))

    def capture(self, work):
        graph, ready = c.c_void_p(), c.c_void_p()
        self.call("cuStreamBeginCapture_v2", self.stream, 0)
        try:
            work()
        finally:
            self.call("cuStreamEndCapture", self.stream, c.byref(graph))
        self.call("cuGraphInstantiateWithFlags", c.byref(ready), graph, 0)
        self.call("cuGraphDestroy", graph)
        return ready

    def replay(self, ready):
        self.call("cuGraphLaunch", ready, self.stream)
        self.call("cuStreamSynchronize", self.stream)


def test_new_buffers_and_sizes_never_change_a_kept_answer(device):
    engine = Engine(parse(DOUBLE), device)
    context, kept = Context(engine), []
    buffers = {2: random(2), 5000: random(5000)}
    for run in range(10):
        x = random((2, 5000)[run % 2], seed=run)
        buffers[len(x)][:] = x
        context.run((x.copy(), buffers[len(x)], engine.device.upload(x))[run % 3])
        kept.append((context.take(0), 2 * x))
    for value, expected in kept:
        assert_array_equal(value.numpy(), expected)
    assert (engine["graph_captures"], engine["graph_replays"]) == ((2, 10) if device == "cuda" else (0, 0))


def test_one_graph_serves_a_bucket(gpu):
    engine = Engine(parse(MLP, w=W), gpu)
    context = Context(engine)
    for rows in range(97, 128, 3):
        assert_allclose(context.run(random(rows, 16))[0], mlp(random(rows, 16)), atol=1e-4)
    assert engine["graph_captures"] == 1
    assert engine["launches_direct"] == 0


def test_buckets_with_the_same_launches_share_a_graph(gpu):
    engine = Engine(parse(DOUBLE), gpu, tuning_seconds=0)
    context = Context(engine)
    for size in (2, 3, 5, 7, 11, 13, 2):
        assert_array_equal(context.run(random(size))[0], 2 * random(size))
    assert (engine["graph_captures"], engine["live_graphs"]) == (1, 1)


def test_both_sides_of_a_count_replay(device):
    before = " ".join(f"a{i + 1} = MatMul(a{i}, w)" for i in range(20))
    after = " ".join(f"b{i + 1} = MatMul(b{i}, w)" for i in range(20))
    model = parse(
        f"""(float[12,16] a0, bool[12] keep) => (float[K,16] b20) {{ {before}
            column = Gather<axis = 1>(a20, zero) finite = Equal(column, column) hit = And(finite, keep)
            at = NonZero(hit) rows = Gather(at, zero) b0 = Gather(a20, rows) {after} }}""",
        w=np.linalg.qr(W)[0],
        zero=np.int64(0),
    )
    engine, plain = (Engine(model, device, disable_passes="compose", graphs=graphs) for graphs in ("on", "off"))
    replayed, direct = Context(engine), Context(plain)
    for count in (5, 6, 11, 5):  # the first segment has one bucket, and the second two
        inputs = random(12, 16, seed=count), np.arange(12) < count
        got = replayed.run(*inputs)[0]
        assert_array_equal(got, direct.run(*inputs)[0])
        assert_allclose(
            got,
            (inputs[0] @ np.linalg.matrix_power(np.linalg.qr(W)[0], 40))[:count],
            atol=1e-3,
        )
    assert (engine["graph_captures"], engine["graph_replays"]) == ((3, 5) if device == "cuda" else (0, 0))
    assert direct.engine["graph_replays"] == 0


def counting_op(streams, capturable, device_name):
    """An identity that notes each call's stream."""

    def shape(call):
        call[0].outputs[0] = call[0].inputs[0]

    def compute(call):
        x, y, stream = call[0].inputs[0], call[0].outputs[0], call[0].stream
        streams.append(stream)
        if stream:
            device = capi.Device(capi.make("device_open", device_name))
            device.copy(y.data, y.device, x.data, x.device, 4 * int(np.prod(x.dims)), stream)
        else:
            c.memmove(y.data, x.data, 4 * int(np.prod(x.dims)))

    functions = [capi.CallFunction(capi.guarded(f)) for f in (shape, compute, compute)]
    return capi.CustomOp(c.sizeof(capi.CustomOp), b"test", b"Count", b"1", *functions, capturable, None)


COUNTED = "(float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) r = Relu(h) s = test.Count(r) y = MatMul(s, w) }"


@pytest.mark.parametrize("capturable", [False, True])
def test_a_custom_operator_runs_once_a_run_on_one_stream(device, capturable):
    streams = []
    engine = Engine(
        parse(COUNTED, w=W),
        device,
        [counting_op(streams, capturable, device)],
        tuning_seconds=0.2,
    )
    context = Context(engine)
    assert streams == []
    for run, rows in enumerate((3, 3, 40, 3), 1):
        x = random(rows, 16, seed=run)
        assert_allclose(context.run(x)[0], mlp(x), atol=1e-4)
        assert len(streams) == run
    assert set(streams) == {capi.raw("context_stream", context.handle) if device == "cuda" else None}


DECODER = """(float[1,2,1,16] x, float[1,2,P,16] keys, float[1,2,P,16] values)
    => (float[1,2,1,16] y, float[1,2,Q,16] all_keys, float[1,2,Q,16] all_values) {
    q = MatMul(x, w) k = Relu(q) v = Tanh(q)
    all_keys = Concat<axis = 2>(keys, k) all_values = Concat<axis = 2>(values, v)
    turned = Transpose<perm = [0,1,3,2]>(all_keys) scores = MatMul(q, turned) weights = Softmax(scores)
    mixed = MatMul(weights, all_values) y = MatMul(mixed, w) }"""


def test_a_decoder_split_at_attention_replays_the_rest(device):
    def decode(engine):
        context, replies = Context(engine), []
        for index in range(3):
            context.call("set_output", index, None, 0, engine.device.ordinal)
        cache = [np.zeros((1, 2, 0, 16), np.float32)] * 2
        for step in range(256):
            replies.append(context.run(random(1, 2, 1, 16, seed=step), *cache)[0])
            cache = [context.take(1), context.take(2)]
        return replies

    whole, split = (
        Engine(parse(DECODER, w=W), device),
        Engine(parse(DECODER, w=W), device, split_ops="attention"),
    )
    assert_allclose(decode(split), decode(whole), atol=1e-5)
    if device == "cuda":
        assert whole["launches_direct"] == 0
        assert whole["graph_captures"] <= 32
        assert split["launches_direct"] >= 256
        assert split["graph_replays"] >= 2 * 256


def test_threads_share_an_engine_while_another_loads_and_frees(device):
    engine = Engine(parse(MLP, w=W), device)

    def serve(thread):
        context = Context(engine)
        for run in range(12):
            x = random(1 + (7 * thread + 11 * run) % 50, 16, seed=thread)
            assert_allclose(context.run(x)[0], mlp(x), atol=1e-4)

    def churn():
        for _ in range(4):
            assert_array_equal(Context(Engine(parse(DOUBLE), device)).run(random(3))[0], 2 * random(3))

    with ThreadPoolExecutor(9) as pool:
        for future in [
            pool.submit(churn),
            *(pool.submit(serve, thread) for thread in range(8)),
        ]:
            future.result()
    assert engine["runs"] == 96


def test_a_run_can_be_part_of_the_callers_capture(gpu):
    streams = []
    engine = Engine(parse(COUNTED, w=W), gpu, [counting_op(streams, True, gpu)])
    context, device = Context(engine), engine.device
    x, y = device.upload(random(5, 16)), device.upload(np.zeros((5, 16), np.float32))
    with Driver(device) as driver:
        context.call("context_set_stream", driver.stream)
        context.bind(x)
        context.bind_output(0, y)
        ready = driver.capture(lambda: context.call("enqueue"))
        assert_array_equal(y.numpy(), 0)
        for seed in (1, 2):
            # Other requests and a trim in between must leave the caller's graph whole, and it them.
            context.call("set_output", 0, None, 0, capi.HOST)
            assert_allclose(context.run(random(300, 16))[0], mlp(random(300, 16)), atol=1e-4)
            if seed == 2:
                context.call("trim")
            fresh = random(5, 16, seed=seed)
            device.copy(
                x.tensor.data,
                device.ordinal,
                fresh.ctypes.data,
                capi.HOST,
                fresh.nbytes,
            )
            driver.replay(ready)
            assert_allclose(y.numpy(), mlp(fresh), atol=1e-4)
        driver.call("cuGraphExecDestroy", ready)
        context.close()


def test_a_model_that_needs_the_host_leaves_the_callers_capture_valid(gpu):
    engine = Engine(parse("(float[N] x) => (int64[1,K] y) { y = NonZero(x) }"), gpu)
    context, device = Context(engine), engine.device
    x = device.upload(np.float32([1, 0, 2, 3]))
    with Driver(device) as driver:
        context.call("context_set_stream", driver.stream)
        context.call("set_output", 0, None, 0, device.ordinal)
        context.bind(x)

        def work():
            with fails(capi.UNSUPPORTED, "stream capture", "y_node"):
                context.call("enqueue")
            driver.call("cuMemsetD8Async", x.tensor.data, 0, 4, driver.stream)

        ready = driver.capture(work)
        driver.replay(ready)
        driver.call("cuGraphExecDestroy", ready)
        assert_array_equal(context.run(x)[0], [[2, 3]])
        context.close()


def test_enqueued_runs_each_answer_their_own_request(gpu):
    engine = Engine(parse(MLP, w=W), gpu)
    context, device = Context(engine), engine.device
    requests = [random(30 + run % 2, 16, seed=run % 2) for run in range(20)]
    x = device.upload(requests[1])
    replies = [device.upload(np.zeros_like(request)) for request in requests]
    with Driver(device) as driver:
        context.call("context_set_stream", driver.stream)
        for request, reply in zip(requests, replies, strict=True):
            device.copy(
                x.tensor.data,
                device.ordinal,
                request.ctypes.data,
                capi.HOST,
                request.nbytes,
                driver.stream,
            )
            context.bind(Tensor.of(np.float32, request.shape, x.tensor.data, device.ordinal))
            context.bind_output(0, reply, capacity=request.nbytes)
            context.call("enqueue")
        assert engine["host_waits"] == 0
        context.call("wait")
        context.close()
    for request, reply in zip(requests, replies, strict=True):
        assert_allclose(reply.numpy(), mlp(request), atol=1e-4)


def test_the_callers_cuda_context_is_left_as_it_was(gpu):
    context = Context(Engine(parse(DOUBLE), gpu))

    def current_after_a_run():
        context.run(random(3))
        current = c.c_void_p(1)
        assert c.CDLL("libcuda.so.1").cuCtxGetCurrent(c.byref(current)) == 0
        return current.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(current_after_a_run).result() is None


def test_shrinking_and_growing_reads_nothing_stale(device):
    text = """(float[N,8] table, int64[K] index) => (float[8] y) {
        rows = Gather(table, index) mixed = MatMul(rows, eye) y = ReduceMean<keepdims = 0>(mixed, first) }"""
    context = Context(Engine(parse(text, first=ints(0), eye=np.eye(8, dtype=np.float32)), device))
    for size, count in (
        (1000, 64),
        (10, 49),
        (3, 1),
        (2000, 131_072),
        (10, 49),
        (1000, 64),
    ):
        table = np.float32(np.arange(size * 8).reshape(size, 8) % 17)
        index = np.arange(count) * 7 % size
        total = table[index].sum(0, dtype=np.float64)
        assert_allclose(
            context.run(context.device.upload(table), index)[0],
            total / count,
            rtol=2e-7,
        )


def test_prepare_records_ahead_and_runs_nothing(gpu):
    engine = Engine(parse(MLP, w=W), gpu)
    context = Context(engine)
    for rows in (4, 60):
        context.call("prepare", c.byref(Tensor.of(np.float32, (rows, 16))))
    assert (
        engine["graph_captures"],
        engine["graph_replays"],
        engine["launches_direct"],
    ) == (2, 0, 0)
    for rows in (4, 55):
        assert_allclose(context.run(random(rows, 16))[0], mlp(random(rows, 16)), atol=1e-4)
    assert engine["graph_captures"] == 2


def test_the_least_recently_used_graph_goes(gpu):
    engine = Engine(parse(DOUBLE), gpu, max_graphs=2)
    context = Context(engine)
    for size in (1000, 3000, 1000, 9000, 1000, 3000):
        assert_array_equal(context.run(random(size))[0], 2 * random(size))
    assert (
        engine["graph_captures"],
        engine["graph_evictions"],
        engine["live_graphs"],
    ) == (4, 2, 2)
    context.close()
    assert engine["live_graphs"] == 0


IMAGE = "(float[H,W] x) => (float[H,W] y) { t = Transpose(x) s = CumSum(t, zero) y = Transpose(s) }"


def check_image(context, height, width):
    got = context.run(np.ones((height, width), np.float32))[0]
    assert got.shape == (height, width)
    assert (got == np.arange(1, width + 1)).all()


def test_memory_levels_off_and_comes_back(device):
    engine = Engine(parse(IMAGE, zero=np.int64(0)), device)
    context, used = Context(engine), []
    for height, width in np.random.default_rng(0).integers(1, 24, (5000, 2)):
        check_image(context, height, width)
        used.append(engine["working_bytes"])
    assert used[-1] == used[2500]
    check_image(context, 1000, 1000)
    assert engine["working_bytes"] >= 4_000_000
    context.call("trim")
    assert (engine["working_bytes"], engine["live_graphs"]) == (0, 0)
    check_image(context, 7, 5)
    assert engine["working_bytes"] <= used[-1]


def test_a_memory_limit_refuses_one_request_and_serves_the_next(device):
    limit = 3 << 20
    engine = Engine(parse(IMAGE, zero=np.int64(0)), device, memory_limit=limit)
    context = Context(engine)
    check_image(context, 7, 5)
    with fails(capi.OUT_OF_MEMORY, "memory_limit"):
        check_image(context, 1000, 1000)
    for side in (7, 250, 200, 170, 140, 100, 250):
        check_image(context, side, side)
        assert engine["working_bytes"] <= limit


def test_branches_side_by_side_change_no_bit(gpu, log):
    chains = " ".join(
        f"{name}{i + 1} = MatMul({name}{i}, w) {name}{i + 2} = Sin({name}{i + 1})"
        for name in "abc"
        for i in range(0, 12, 2)
    )
    text = f"""(float[N,16] a0, float[M,16] b0, float[N,16] c0) => (float[N,M] y) {{ {chains}
        sum = Add(a12, c12) turned = Transpose(b12) y = MatMul(sum, turned) }}"""
    beside, in_order = (Context(Engine(parse(text, w=W), gpu, branches=count, log_level="verbose")) for count in (4, 1))
    for n, m in ((40, 9), (33, 0), (5, 70), (40, 9)):
        inputs = random(n, 16), random(m, 16, seed=1), random(n, 16, seed=2)
        assert_array_equal(beside.run(*inputs)[0], in_order.run(*inputs)[0])
    assert any("in branches" in message for message in log)
