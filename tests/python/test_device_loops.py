"""Loops whose condition is on the device, which a GPU runs without the host."""

import threading

import numpy as np
import pytest
from support import assert_close, check, command, is_emulated, make_model, open_session, python, random, reference

import precast

YES = np.array(True)
FOREVER = np.array(2**63 - 1)

# `left` falls by `one` in each trip, and is a float so that the host cannot count the trips.
LOOP = """g (float left, int64 most, bool go, {inputs}) => ({outputs}) <float one = {{1}}, float zero = {{0}}> {{
    rest, {results} = Loop(most, go, left, {carried})
        <body = b (int64 i, bool c, float l, {parameters}) => (bool d, float m, {gives}) {{
        m = Sub(l, one) d = Greater(m, zero) {body} }}> }}"""


def loop(inputs, outputs, parameters, gives, body, **initializers):
    def names(ports):
        return ", ".join(port.split()[-1] for port in ports.split("; "))

    text = LOOP.format(
        inputs=inputs,
        outputs=outputs,
        results=names(outputs),
        carried=names(inputs),
        parameters=parameters,
        gives=gives,
        body=body,
    )
    return make_model(text.replace("; ", ", "), **initializers)


def trips(count, most=FOREVER, go=YES, **feeds):
    return {"left": np.array(count, np.float32), "most": np.array(most), "go": go, **feeds}


def waits(session, feeds):
    before = session.stats()["host_waits"]
    session.run(None, feeds)
    return session.stats()["host_waits"] - before


def turning():
    """Its state turns, so no two trips give the same."""
    turn = np.linalg.qr(random(8, 8))[0]
    return loop("float[N,8] x", "float[N,8] y; float[?,N,8] all", "a", "u, s", "u = MatMul(a, w) s = Neg(u)", w=turn)


def test_a_loop_ends_at_any_trip(device):
    """Around the ends of itineraries, by its condition, by its limit, and before it starts."""
    x = random(3, 8)
    requests = [trips(count, x=x) for count in (1, 2, 31, 32, 33, 34, 150, 1)]
    requests += [trips(100, most, x=x) for most in (1, 32, 33, 100, 101)]
    session = check(turning(), device, *requests, trips(5, x=random(20, 8)), atol=1e-4)
    y, stack = session.run(None, trips(5, go=np.array(False), x=x))
    assert_close(y, x)
    assert len(stack) == 0


def test_the_host_waits_for_many_trips_at_once(gpu):
    session = open_session(turning(), gpu)
    feeds = trips(30, x=random(3, 8))
    assert waits(session, feeds) <= waits(session, trips(1, x=random(3, 8)))
    assert waits(session, trips(300, x=random(3, 8))) < 60
    assert waits(open_session(turning(), gpu, graphs="off"), feeds) >= 30


@pytest.mark.parametrize("options", [{"graphs": "off"}, {"max_graphs": 1}, {"disable_passes": "conditions"}])
def test_the_bits_are_those_of_any_other_way(gpu, options):
    sessions = open_session(turning(), gpu), open_session(turning(), gpu, **options)
    for feeds in trips(70, x=random(3, 8)), trips(40, x=random(40, 8)), trips(3, x=random(3, 8)):
        assert_close(*(session.run(None, feeds) for session in sessions), rtol=0, atol=0)


def test_stacks_take_items_of_any_size(device):
    """A byte, a word, a row that is aligned in every other trip, a carried value, and one from outside."""
    body = """f = Cast <to = 1> (i) u = Add(a, f) odd = Mod(i, two) flag = Cast <to = 9> (odd) word = Cast <to = 6> (i)
        outer = Identity(x) old = Identity(a)"""
    outputs = "float[N] y; bool[?] flags; int32[?] words; float[?,N] sums; float[?,N] olds; float[?,N] outers"
    model = loop(
        "float[N] x", outputs, "a", "u, flag, word, u2, old, outer", body + " u2 = Identity(u)", two=np.array(2)
    )
    sizes = [(40, 6), (70, 1), (3, 20001), (5, 0)]
    check(model, device, *(trips(count, x=random(size)) for count, size in sizes))


def test_carried_values_may_swap_places(device):
    body = "p = Identity(b2) q = Identity(c2) r = Sub(a, b2)"
    ports = "float[3] {0}1; float[3] {0}2; float[3] {0}3"
    model = loop(ports.format("x"), ports.format("y"), "a, b2, c2", "p, q, r", body)
    feeds = {f"x{i}": random(3, seed=i) for i in (1, 2, 3)}
    check(model, device, *(trips(count, **feeds) for count in (1, 2, 3, 4, 32, 35)), rtol=1e-3)


DECODER = """g (int64[1] first, int64[1] last, float[N,16] prompt) => (int64[?,1] tokens, float[?,16] cache)
        <bool yes = {1}, int64 most = {200}> {
    end, cache, tokens = Loop(most, yes, first, prompt)
        <body = b (int64 i, bool c, token, past) => (bool d, next, present, word) {
        [lookup] row = Gather(table, token) present = Concat <axis = 0> (past, row)
        scores = Gemm <transB = 1> (row, present) weights = Softmax(scores) seen = MatMul(weights, present)
        hint = MatMul(seen, head) plan = Gather(script, token) logits = Add(hint, plan)
        next = ArgMax <axis = 1, keepdims = 0> (logits) word = Identity(next)
        stop = Equal(next, last) d = Not(stop) }> }"""


def decoder(rows=100):
    """Token n is followed by n + 1."""
    script = 50 * np.roll(np.eye(100, dtype=np.float32), 1, axis=1)
    return make_model(DECODER, table=random(rows, 16), head=random(16, 100) / 4, script=script)


def decoding(first, last):
    return {"first": np.array([first]), "last": np.array([last]), "prompt": random(3, 16)}


def test_a_decoder_grows_its_cache_and_stops_at_a_token(device):
    session = check(decoder(), device, decoding(0, 1), decoding(5, 75), decoding(90, 20))
    assert session.run(None, decoding(5, 75))[0].ravel().tolist() == list(range(6, 76))
    if device == "cuda":
        assert waits(session, decoding(5, 75)) < 35


# As TorchScript writes `while i < len(steps) and (steps[i] > 0 or x > bar): x += 1`, with a `break` at 60.
BRANCHES = """g (float[N] steps, float bar) => (float y)
        <bool yes = {1}, bool no = {0}, float zero = {0}, float one = {1}, float top = {60}> {
    y = Loop("", yes, zero) <body = b (int64 i, bool c, x) => (bool d, next) {
        next = Add(x, one) count = Size(steps) inside = Less(i, count)
        more = If(inside) <else_branch = e () => (e1) { e1 = Identity(no) }, then_branch = t () => (t1) {
            step = Gather(steps, i) rises = Greater(step, zero)
            t1 = If(rises) <then_branch = tt () => (t2) { t2 = Identity(yes) },
                            else_branch = te () => (e2) { e2 = Greater(next, bar) }> }>
        ends = Equal(next, top)
        d = If(ends) <then_branch = bt () => (t3) { t3 = Identity(no) },
                      else_branch = be () => (e3) { e3 = Identity(more) }> }> }"""


def test_and_or_and_break_need_no_host(device):
    """The Gather would fail in the last trip, if its branch were taken."""
    rising, dips = np.ones(100, np.float32), np.array([1, 1, -1, 1, -1, 1], np.float32)
    cases = [(rising, 0), (rising[:40], 0), (rising[:0], 0), (dips, 2.5), (dips, 3.5)]
    requests = [{"steps": steps, "bar": np.array(bar, np.float32)} for steps, bar in cases]
    session = check(make_model(BRANCHES), device, *requests)
    assert [session.run(None, feeds)[0] for feeds in requests] == [60, 41, 1, 7, 3]
    assert ("picks a branch" in session.explain()) == (device == "cpu")
    if device == "cuda":
        assert waits(session, requests[0]) < 10


def test_an_index_fails_only_in_a_trip_that_is_made(device):
    session = check(decoder(rows=10), device, decoding(0, 10))
    with pytest.raises(precast.OutOfRange, match="'lookup'"):
        session.run(None, decoding(0, 11))
    assert len(session.run(None, decoding(2, 7))[0]) == 5


def test_a_loop_runs_again_after_a_trim(gpu):
    session = check(decoder(), gpu, decoding(0, 40))
    session.trim()
    assert session.run(None, decoding(5, 9))[0].ravel().tolist() == [6, 7, 8, 9]


def test_a_capture_of_a_loop_replays(gpu, tmp_path):
    """The trips stay on the device meanwhile, and the last request fails in one of them."""
    session = check(decoder(rows=50), gpu, decoding(0, 1), decoding(2, 45), capture=tmp_path / "capture")
    assert waits(session, decoding(0, 45)) < 35
    with pytest.raises(precast.OutOfRange, match="'lookup'"):
        session.run(None, decoding(0, 60))
    said = command("replay", tmp_path / "capture").stdout
    assert "the same bytes" in said and said.count("the same bits") == 3 and "fails as recorded" in said
    command("replay", tmp_path / "capture", "--device", "cpu")


def test_a_check_of_sizes_fails_only_in_a_trip_that_is_made(device):
    body = """k = Unsqueeze(i, first) size = Sub(five, k) [fill] u = ConstantOfShape <value = float[1] {2}> (size)
        s = ReduceSum <keepdims = 0> (u) t = Add(a, s)"""
    model = loop("float x", "float y", "a", "t", body, first=np.array([0]), five=np.array([5]))
    session = check(model, device, *(trips(count, x=random()) for count in (1, 5, 6)))
    with pytest.raises(precast.InvalidArgument, match="'fill'"):
        session.run(None, trips(7, x=random()))


def test_products_that_read_through_tensor_maps_follow_their_buffers(gpu):
    turn = np.linalg.qr(random(128, 128))[0].astype(np.float16)
    model = loop("float16[128,128] x", "float16[128,128] y", "a", "u", "u = MatMul(a, w)", w=turn)
    x = random(128, 128, dtype=np.float16)
    on_device, on_host = (open_session(model, gpu, precision="fp16", graphs=graphs) for graphs in ("on", "off"))
    for count in 3, 4:
        y = on_device.run(None, trips(count, x=x))
        assert_close(y, on_host.run(None, trips(count, x=x)), rtol=0, atol=0)
        expected = x.astype(np.float32) @ np.linalg.matrix_power(turn.astype(np.float32), count)
        assert_close(y[0].astype(np.float32), expected, rtol=1e-2, atol=1e-2)


def test_a_memory_limit_holds_what_a_loop_needs_and_no_more(gpu):
    """Room for trips that never come does not fit."""
    model = loop("float[N] x", "float[N] y; float[?,N] all", "a", "u, s", "u = Neg(a) s = Abs(a)")
    session = check(model, gpu, trips(2, x=random(8192)), memory_limit=400_000)
    with pytest.raises(precast.OutOfMemory):
        session.run(None, trips(40, x=random(8192)))


def test_a_loop_that_never_ends_can_be_cancelled(device):
    session = open_session(loop("float x", "float y", "a", "u", "u = Neg(a)"), device)
    session.run(None, trips(2, x=random()))
    options = precast.RunOptions()
    timer = threading.Timer(0.1, lambda: setattr(options, "terminate", True))
    timer.start()
    with pytest.raises(precast.Cancelled):
        session.run(None, trips(np.inf, x=random()), options)
    timer.join()
    assert_close(session.run(None, trips(3, x=random()))[0], np.asarray(-random()))


@pytest.mark.parametrize("setting", [("PRECAST_EMULATOR_DRIVER", "12020"), ("PRECAST_EMULATOR_NO_LOOPS", "1")])
def test_the_host_directs_the_loop_where_the_driver_cannot(gpu, setting, tmp_path, monkeypatch):
    if not is_emulated(gpu):
        pytest.skip("needs the emulator's driver")
    feeds = trips(9, x=random(3, 8))
    (tmp_path / "model.onnx").write_bytes(turning().SerializeToString())
    precast.build(tmp_path / "model.onnx", tmp_path / "model.precast", device=gpu, precision="fp32")
    np.savez(tmp_path / "feeds.npz", **feeds)
    monkeypatch.setenv(*setting)
    code = """import sys, numpy, precast
        session = precast.InferenceSession(sys.argv[1] + "/model.precast")
        numpy.save(sys.argv[1] + "/all.npy", session.run(None, dict(numpy.load(sys.argv[1] + "/feeds.npz")))[1])
        print(session.stats()["host_waits"])"""
    assert int(python(8 * " " + code, tmp_path)) >= 9
    assert_close(np.load(tmp_path / "all.npy"), reference(turning(), feeds)[1])
