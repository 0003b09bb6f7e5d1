"""What a long-lived installation meets: kills, permissions, full disks, interrupts and sizes that grow."""

import fcntl
import json
import os
import resource
import signal
import stat

import numpy as np
import onnx
import pytest
from support import assert_close, command, make_model, open_session, random

import precast

DENSE = "g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }"


@pytest.fixture
def model(tmp_path):
    onnx.save(make_model(DENSE, w=random(8, 8)), tmp_path / "model.onnx")
    mask = os.umask(0o022)
    yield tmp_path / "model.onnx"
    os.umask(mask)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


# ---- Files ----


def test_a_build_removes_what_a_killed_one_left(model, tmp_path):
    output = tmp_path / "out/model.precast"
    output.parent.mkdir()

    def limit_files():  # the write that passes the limit is the process's end
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    line = ["build", model, "--device=cpu", "--output", output]
    command(*line, status=-25, preexec_fn=limit_files)
    assert [path.suffix for path in output.parent.iterdir()] == [".tmp"]
    others = [output.with_name(name) for name in ("model.precast.1.1.tmp", "model.precast.old.tmp")]
    others[1].touch()
    with open(others[0], "w") as live_writer:
        fcntl.flock(live_writer, fcntl.LOCK_EX)
        command(*line)
    assert set(output.parent.iterdir()) == {output, *others}


@pytest.mark.parametrize("private", [0o600, 0o640])
def test_a_file_is_no_more_readable_than_the_one_that_it_replaces(model, tmp_path, private):
    output = tmp_path / "model.precast"
    command("build", model, "--device=cpu", "--output", output)
    assert mode(output) == 0o644
    output.chmod(private)
    command("build", model, "--device=cpu", "--output", output)
    assert mode(output) == private


@pytest.mark.parametrize("secret", ["model.onnx", "data"])
def test_weights_stay_as_private_as_their_files(model, tmp_path, cache_dir, secret):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "data").chmod(0o644)
    (tmp_path / secret).chmod(0o600)
    built, saved, again = (tmp_path / f"{name}.precast" for name in ("built", "saved", "again"))
    command("build", model, "--device=cpu", "--output", built)
    open_session(model).save(saved)
    open_session(saved).save(again)
    assert [mode(path) for path in (built, saved, again, *cache_dir.rglob("*.precast"))] == [0o600] * 4


def test_a_copy_of_the_model_stays_private(model, tmp_path):
    model.chmod(0o600)
    options = precast.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    precast.InferenceSession(model, options, device="cpu")
    assert mode(tmp_path / "copy.onnx") == 0o600


def test_a_model_from_memory_is_private_in_the_default_cache(model, tmp_path, monkeypatch):
    monkeypatch.delenv("PRECAST_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    open_session(model.read_bytes())
    assert [mode(path) for path in tmp_path.rglob("*.precast")] == [0o600]


def test_a_report_that_cannot_be_written_leaves_the_old_one(model, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    report = tmp_path / "report.txt"
    report.write_text("the old report")
    line = ["explain", model, "--device=cpu", "--cache-mode=off", "--output", report]
    assert "report.txt" in command(*line, status=1, preexec_fn=limit_files, restore_signals=False).stderr
    assert (report.read_text(), list(tmp_path.glob("*.tmp"))) == ("the old report", [])


def test_a_capture_without_weights_keeps_only_what_a_build_needs(tmp_path):
    secrets = {"gain": np.float32(1.2345678), "salt": np.array([987654321987, 123456789123])}
    text = """g (float[N,2] x, int64[2] n, string[1] s) => (float[2,N] y, int64[2] m, bool[2] e) {
        scaled = Mul(x, gain) y = Reshape(scaled, shape) salted = Add(n, salt)
        m = Div(salted, two) e = Equal(s, words) }"""
    words, shape = np.array(["swordfish", "hunter2"], object), np.array([2, -1])
    model = make_model(text, **secrets, words=words, shape=shape, two=np.int64(2))
    model.doc_string = "a secret recipe"
    with precast.capture(tmp_path, omit=["weights", "inputs"]):
        open_session(model).run(None, {"x": random(3, 2), "n": np.array([1, 2]), "s": ["a"]})
    everything = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for secret in secrets["gain"].tobytes(), secrets["salt"][0].tobytes(), b"swordfish", b"hunter2", b"recipe":
        assert secret not in everything
    (engine,) = json.loads(command("replay", tmp_path, "--json").stdout)["engines"]
    assert (engine["kept"], engine["agrees"]) == (["shape", "two"], True)
    assert "these constants: shape, two" in command("replay", tmp_path, "--list").stdout


# ---- Sizes ----


def test_seeded_sizes_meet_what_the_model_requires(device, tmp_path):
    text = """g (float[B,T,D] x, float[B,P,D] past, float[B,L] mask, float[B,1,H,W] image)
              => (float[B,L,48] y, float[B,1,h,w] z) {
        all = Concat<axis=1>(past, x) wide = Unsqueeze(mask, last) joined = Concat<axis=2>(all, wide)
        y = MatMul(joined, w) z = MaxPool<kernel_shape=[40,40]>(image) }"""
    onnx.save(make_model(text, w=random(49, 48), last=np.array([2])), tmp_path / "model.onnx")
    done = command("run", tmp_path / "model.onnx", "--device", device, "--shapes=past:1x7x48,x:1x2x48")
    assert "mask:1x9" in done.stderr
    assert "x:1x32x48" in command("run", tmp_path / "model.onnx", "--device", device, "--shapes=mask:1x64").stderr


@pytest.mark.parametrize(("start", "end", "step"), [(1, 2**62, 1), (0, -1, 1), (-2, -(2**62), -1)])
def test_a_long_chain_of_slices_runs(device, start, end, step):
    count = 400 if device == "cpu" else 240
    nodes = " ".join(f"v{i + 1} = Slice(v{i}, start, end, axis, step)" for i in range(count))
    bounds = {"start": [start], "end": [end], "axis": [0], "step": [step]}
    session = open_session(make_model(f"g (float[N] v0) => (float[M] v{count}) {{ {nodes} }}", **bounds), device)
    for size in 500, count + 1:
        expected = x = random(size)
        for _ in range(count):
            expected = expected[start:end:step]
        assert_close(session.run(None, {"v0": x}), [expected])


APPENDING = """g (int64 n, float[2] x) => (float[N,2] all, float[2] last, float[M,2] other) {
    empty = SequenceEmpty<dtype=1>() first = SequenceInsert(empty, x)
    grown = Loop(n, "", first) <body = b (int64 i, bool c, seq(float[2]) s) => (bool d, seq(float[2]) t) {
        d = Identity(c) length = SequenceLength(s) at = Sub(length, one) before = SequenceAt(s, at)
        item = Add(before, x) negated = Neg(item) aside = SequenceInsert(s, negated) t = SequenceInsert(s, item) }>
    all = ConcatFromSequence<axis=0, new_axis=1>(grown) last = SequenceAt(grown, minus)
    branch = SequenceInsert(grown, x) other = ConcatFromSequence<axis=0, new_axis=1>(branch) }"""


def test_sequences_that_share_a_start_keep_their_own_ends(device):
    session = open_session(make_model(APPENDING, one=np.int64(1), minus=np.int64(-1)), device)
    x = np.array([1, -2], np.float32)
    rows = np.arange(1, 42, dtype=np.float32)[:, None] * x
    assert_close(session.run(None, {"n": np.array(40), "x": x}), [rows, rows[-1], np.vstack([rows, x])])


def test_late_steps_share_one_memory_limit(device):
    """Each loop makes a sequence of 3 MiB, which is an output."""
    loop = """s{0} = Loop(n, "", empty) <body = b{0} (int64 i, bool c, seq(float[N]) s) => (bool d, seq(float[N]) t) {{
        d = Identity(c) item = Neg(x) t = SequenceInsert(s, item) }}>"""
    x = random(1 << 16)

    def run(count):
        outputs = ", ".join(f"seq(float[N]) s{i}" for i in range(count))
        loops = "\n".join(map(loop.format, range(count)))
        text = f"g (int64 n, float[N] x) => ({outputs}) {{ empty = SequenceEmpty<dtype=1>() {loops} }}"
        session = open_session(text, device, memory_limit="8M")
        return [session.run(None, {"n": np.array(12), "x": x}) for _ in range(3)]

    assert_close(run(1)[-1], [[-x] * 12])
    with pytest.raises(precast.OutOfMemory, match="memory_limit"):
        run(3)


# ---- Memory that others share ----


def test_read_only_memory_stays_so_through_dlpack():
    array = random(3, 8)
    array.flags.writeable = False
    session = open_session(make_model(DENSE, w=np.eye(8, dtype=np.float32)))
    value = precast.OrtValue.from_dlpack(array)
    assert_close(session.run(None, {"x": value}), [array])
    assert not np.from_dlpack(value).flags.writeable
    assert np.from_dlpack(precast.OrtValue.from_dlpack(array.copy())).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        value.__dlpack__()
    with pytest.raises(precast.InvalidArgument, match="read-only"):
        session.io_binding().bind_ortvalue_output("y", array)


def test_an_output_waits_for_its_enqueued_run_unless_the_reader_follows_on_its_stream(gpu):
    session, options = open_session(make_model(DENSE, w=np.eye(8, dtype=np.float32)), gpu), precast.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    binding, x = session.io_binding(), random(3, 8)
    result = precast.OrtValue.ortvalue_from_shape_and_type([3, 8], np.float32, gpu)
    binding.bind_ortvalue_input("x", precast.OrtValue.ortvalue_from_numpy(x, gpu))
    binding.bind_ortvalue_output("y", result)
    binding.synchronize_inputs()

    def waits(read):
        session.run_with_iobinding(binding, options)
        before = session.stats()["host_waits"]
        read()
        return session.stats()["host_waits"] - before

    readers = [result.numpy, result.__dlpack__, lambda: binding.get_outputs()[0].__dlpack__(stream=2)]
    readers += [lambda: result.__dlpack__(stream=-1), lambda: result.__dlpack__(stream=binding._context.stream())]
    assert [waits(read) for read in readers] == [1, 1, 1, 0, 0]
    assert_close(result.numpy(), x)


@pytest.mark.parametrize("carried", ["float[1]", "string[1]"], ids=["planned", "late"])
def test_ctrl_c_ends_an_endless_loop_and_a_handler_that_returns_does_not(device, carried):
    text = f"""g (int64 n, {carried} x) => ({carried} y) {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, {carried} v) => (bool d, {carried} w) {{
            d = Identity(c) w = {"Neg" if "float" in carried else "Identity"}(v) }}> }}"""
    session, x = open_session(text, device), np.ones(1, np.float32) if "float" in carried else np.array(["a"], object)
    session.run(None, {"n": np.array(2), "x": x})
    handled = []

    def interrupt_the_second_time(*_):
        handled.append(1)
        if len(handled) == 2:
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, interrupt_the_second_time)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.15)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"n": np.array(2**62), "x": x})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert_close(session.run(None, {"n": np.array(2), "x": x}), [x])
