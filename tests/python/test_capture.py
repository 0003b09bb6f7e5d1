"""Capture and replay."""

import json
import shutil
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from support import BUILD, ROOT, assert_close, make_model, open_session, python, random

import precast

PLUGIN = BUILD / "tests/plugins/libfaulty_operators.so"
KEPT = ROOT / "tests/data/capture-1"


def dense(width=24, seed=0):
    return make_model(
        f"g (float[N,{width}] x) => (float[N,{width}] y) {{ p = MatMul(x, w) s = Add(p, b) y = Softmax(s) }}",
        w=random(width, width, seed=seed),
        b=random(width, seed=seed),
    )


LOOKUP = "g (float[4] table, int64[N] index) => (float[N] y) { y = Gather(table, index) }"


def command(*words):
    return subprocess.run(
        [BUILD / "precast", *map(str, words)], capture_output=True, text=True, timeout=120, check=False
    )


def replay(folder, *flags, status=0):
    result = command("replay", folder, "--json", *flags)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def refusal(folder, *flags):
    result = command("replay", folder, *flags)
    assert result.returncode == 1, result.stdout
    return result.stderr


def numbers(engine):
    return [request["number"] for request in engine["requests"]]


def assert_exact(report, engines):
    assert (report["agrees"], report["whole"], len(report["engines"])) == (True, True, engines)
    for engine in report["engines"]:
        assert engine["same_bytes"], engine
        assert engine["requests"]
        assert all(request["same_bits"] for request in engine["requests"]), engine


@pytest.fixture
def captured(tmp_path):
    """One engine on the CPU with three requests."""
    session = open_session(dense(), capture=tmp_path / "capture")
    for rows in (1, 2, 3):
        session.run(None, {"x": random(rows, 24)})
    return tmp_path / "capture"


def test_three_engines_on_two_threads_replay_without_their_models(device, tmp_path, cache_dir, monkeypatch):
    convolution = make_model(
        "g (float[N,8,9,9] x) => (float[N,8,7,7] y) { c = Conv(x, w) y = Relu(c) }", w=random(8, 8, 3, 3)
    )
    counting = make_model("g (float[N] x) => (int64[1,K] y) { r = Relu(x) y = NonZero(r) }")
    onnx.save(dense(64), tmp_path / "dense.onnx", save_as_external_data=True, location="dense.data")
    onnx.save(convolution, tmp_path / "convolution.onnx")

    def serve(jobs):
        for source, shape, precision in jobs:
            session = open_session(source, device, precision=precision, tuning_seconds=0.2)
            for rows in (1, 5, 2):
                session.run(None, {"x": random(rows, *shape)})

    work = [
        [(tmp_path / "dense.onnx", (64,), "fp16"), (counting, (), "fp32")],
        [(tmp_path / "convolution.onnx", (8, 9, 9), "tf32")],
    ]
    with precast.capture(tmp_path / "capture"):
        threads = [threading.Thread(target=serve, args=(jobs,)) for jobs in work]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for name in ("dense.onnx", "dense.data", "convolution.onnx"):
        (tmp_path / name).unlink()
    shutil.rmtree(cache_dir)
    monkeypatch.delenv("PRECAST_TUNING_SECONDS")
    folder = (tmp_path / "capture").rename(tmp_path / "moved here")

    assert_exact(replay(folder), engines=3)
    on_cpu = replay(folder, "--device", "cpu")
    assert [numbers(engine) for engine in on_cpu["engines"]] == [[1, 2, 3]] * 3
    assert all(any("target" in line for line in engine["differences"]) for engine in on_cpu["engines"]) == (
        device != "cpu"
    )


@pytest.mark.parametrize(
    ("operator", "cause", "last_line"),
    [("DieInBuild", signal.SIGKILL, "build"), ("CrashIfLarge", signal.SIGABRT, "request 8")],
)
def test_a_process_that_dies_leaves_a_capture_that_dies_there(
    device, tmp_path, monkeypatch, operator, cause, last_line
):
    model = make_model(
        f"g (float[N] x) => (float[N] y) {{ r = Relu(x) y = faulty.{operator}(r) }}", domains={"faulty": 1}
    )
    onnx.save(model, tmp_path / "model.onnx")
    code = f"""
import numpy, precast
session = precast.InferenceSession("model.onnx", device="{device}", plugins="{PLUGIN}")
for value in range(0, 200, 15):
    session.run(None, {{"x": numpy.full(3, value, "float32")}})
"""
    monkeypatch.setenv("PRECAST_CAPTURE", "capture")
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=120, check=False).returncode == -cause
    monkeypatch.delenv("PRECAST_CAPTURE")
    (tmp_path / "model.onnx").unlink()

    result = command("replay", tmp_path / "capture", "--plugins", PLUGIN)
    assert result.returncode == -cause
    assert result.stdout.splitlines()[-1].strip() == last_line
    without_plugin = replay(tmp_path / "capture", status=1)["engines"][0]
    assert f"faulty::{operator}" in without_plugin["missing_operators"]


def test_the_first_requests_each_failure_and_the_latest_are_kept(device, tmp_path):
    session = open_session(LOOKUP, device, capture=tmp_path, capture_requests=2)
    for number in range(1, 31):
        feeds = {"table": random(4, seed=number), "index": np.array([9 if number in (7, 20) else 1])}
        if number in (7, 20):
            with pytest.raises(precast.OutOfRange):
                session.run(None, feeds)
        else:
            session.run(None, feeds)
    engine = replay(tmp_path)["engines"][0]
    assert numbers(engine) == [1, 2, 7, 20, 30]
    assert "fails as recorded" in engine["requests"][2]["result"]
    # Five tables, two distinct indices and three outputs.
    assert len(list((tmp_path / "engine-0001/blobs").iterdir())) == 10


def test_requests_are_bounded_by_size(tmp_path):
    session = open_session(dense(), capture=tmp_path, capture_requests=100, capture_limit="100K")
    for seed in range(20):
        session.run(None, {"x": random(100, 24, seed=seed)})
    assert numbers(replay(tmp_path)["engines"][0]) == [1, 2, 3, 4, 20]
    session.run(None, {"x": random(5000, 24)})
    assert sum(path.stat().st_size for path in (tmp_path / "engine-0001/blobs").iterdir()) < 100 << 10
    assert "leaves out" in replay(tmp_path)["engines"][0]["requests"][-1]["result"]


def test_threads_that_share_an_engine_leave_a_whole_capture(tmp_path):
    session = open_session(dense(), capture=tmp_path, capture_requests=0)

    def serve():
        for seed in range(40):
            session.run(None, {"x": random(2, 24, seed=seed % 2)})

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_exact(replay(tmp_path), engines=1)


def test_processes_take_numbers_of_their_own(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    python(
        """
        import os, numpy, precast
        session = precast.InferenceSession("model.onnx", device="cpu", capture="capture")
        child = os.fork()
        session.run(None, {"x": numpy.full((1, 24), child, "float32")})
        os.waitpid(child, 0) if child else os._exit(0)
        """,
        cwd=tmp_path,
    )
    assert command("run", tmp_path / "model.onnx", "--device", "cpu", "--capture", tmp_path / "capture").returncode == 0
    assert_exact(replay(tmp_path / "capture"), engines=3)
    assert len(list((tmp_path / "capture/blobs").iterdir())) == 1


def test_a_late_capture_takes_in_live_engines(device, tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    from_path, from_memory = open_session(tmp_path / "model.onnx", device), open_session(dense(seed=1), device)
    idle = open_session(dense(seed=2), device)
    feeds = {"x": random(2, 24)}
    with precast.capture(tmp_path / "capture"):
        from_path.run(None, feeds)
        from_memory.run(None, feeds)
    from_path.run(None, feeds)
    idle.run(None, feeds)

    assert_exact(replay(tmp_path / "capture", "--engine", 1), engines=1)
    assert "--trust" in refusal(tmp_path / "capture")
    report = replay(tmp_path / "capture", "--trust")
    assert_exact(report, engines=2)
    assert [numbers(engine) for engine in report["engines"]] == [[1], [1]]


def test_an_engine_file_is_captured_as_that_file_and_can_be_written_back(device, tmp_path):
    open_session(dense(), device).save(tmp_path / "first.precast")
    open_session(tmp_path / "first.precast", device, capture=tmp_path / "capture").run(None, {"x": random(2, 24)})
    assert "--trust" in refusal(tmp_path / "capture")
    assert_exact(replay(tmp_path / "capture", "--trust", "--output", tmp_path / "second.precast"), engines=1)
    assert (tmp_path / "second.precast").read_bytes() == (tmp_path / "first.precast").read_bytes()


def test_an_engine_file_without_its_weights_leaves_nothing_to_replay(tmp_path):
    open_session(dense()).save(tmp_path / "model.precast")
    open_session(tmp_path / "model.precast", capture=tmp_path / "capture", capture_omit="weights")
    assert "can be replayed" in refusal(tmp_path / "capture", "--trust")


def test_an_engine_cached_from_a_copy_of_the_model_is_the_same_build(device, tmp_path, cache_dir):
    copy = dense()
    copy.doc_string = "another"
    open_session(copy, device)
    open_session(dense(), device, capture=tmp_path / "capture").run(None, {"x": random(2, 24)})
    engine = replay(tmp_path / "capture")["engines"][0]
    assert engine["result"].startswith("the same build")
    assert engine["requests"][0]["same_bits"]


def test_a_build_alone_replays_to_the_same_file(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    (tmp_path / "ranges.txt").write_text("x:7x24")
    precast.build(
        tmp_path / "model.onnx",
        tmp_path / "first.precast",
        device="cpu",
        ranges=tmp_path / "ranges.txt",
        capture=tmp_path / "capture",
    )
    (tmp_path / "ranges.txt").unlink()
    replay(tmp_path / "capture", "--output", tmp_path / "second.precast")
    assert (tmp_path / "second.precast").read_bytes() == (tmp_path / "first.precast").read_bytes()


def test_a_failed_build_fails_again(tmp_path):
    with pytest.raises(precast.InvalidModel):
        open_session(dense().SerializeToString()[:900], capture=tmp_path)
    assert "fails as recorded" in replay(tmp_path)["engines"][0]["result"]


def test_what_is_omitted_leaves_no_bytes(tmp_path):
    table, bias, x = random(50, 6), random(6, seed=1), random(1, 1, 3, 6, seed=2)
    model = make_model(
        """g (int64[3] ids, float[1,1,3,6] x) => (float[3,6] rows, float[1,1,3,6] same, float[1,1,6,12] y) {
            rows = Gather(table, ids) same = Identity(x) s = Add(x, bias) y = Resize(s, "", scales) }""",
        table=table,
        bias=bias,
        scales=np.array([1, 1, 2, 2], np.float32),
    )
    with precast.capture(tmp_path, omit=["weights", "inputs"]):
        open_session(model).run(None, {"ids": np.array([7, 8, 9]), "x": x})
    everything = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for secret in (*table.ravel(), *bias, *x.ravel()):
        assert secret.tobytes() not in everything
    request = replay(tmp_path)["engines"][0]["requests"][0]
    assert (request["agrees"], request["same_bits"]) == (True, False)


@pytest.mark.parametrize("values", [random(64), 7919 * np.arange(1 << 40, (1 << 40) + 64)], ids=["floats", "ints"])
def test_a_constants_list_is_omitted_too(tmp_path, values):
    kind, attribute = ("float", "value_floats") if values.dtype == np.float32 else ("int64", "value_ints")
    model = make_model(f"g ({kind}[64] x) => ({kind}[64] y) {{ w = Constant<{attribute}=[1]>() y = Add(x, w) }}")
    model.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute(attribute, values.tolist()))
    with precast.capture(tmp_path, omit=["weights", "inputs"]):
        np.testing.assert_array_equal(open_session(model).run(None, {"x": np.zeros_like(values)})[0], values)
    everything = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for secret in values:
        in_a_list = onnx.helper.make_attribute("", [secret.item()])
        in_a_list.ClearField("name")
        in_a_list.ClearField("type")
        assert secret.tobytes() not in everything
        assert in_a_list.SerializeToString() not in everything


def test_strings_sequences_and_empty_optionals_replay(tmp_path):
    model = """g (string[N] text, seq(float[2]) list, optional(float[2]) maybe)
        => (string[N] a, seq(float[2]) b, bool c) {
        a = StringConcat(text, text) b = SequenceErase(list) c = OptionalHasElement(maybe) }"""
    feeds = {"text": np.array(["é", "", "a\0b"], object), "list": [random(2), random(2, seed=1)], "maybe": None}
    open_session(model, capture=tmp_path).run(None, feeds)
    assert_exact(replay(tmp_path), engines=1)


def test_device_tensors_are_captured_before_the_run_overwrites_them(accelerator, tmp_path):
    session = open_session("g (float[5] x) => (float[5] y) { y = Exp(x) }", accelerator, capture=tmp_path)
    value = precast.OrtValue.ortvalue_from_numpy(random(5), accelerator)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_close(value.numpy(), np.exp(random(5)))
    assert_exact(replay(tmp_path), engines=1)


def test_another_precision_is_named_and_compared_within_a_tolerance(captured):
    engine = replay(captured, "--precision", "fp16")["engines"][0]
    assert engine["differences"] == ["the option precision was 'fp32' and is 'fp16'"]
    assert not any(request["same_bits"] for request in engine["requests"])
    strict = replay(captured, "--precision", "fp16", "--tolerance", "1e-7", status=1)
    assert "output 'y' has a relative error" in strict["engines"][0]["requests"][0]["result"]


def test_a_capture_is_private(captured):
    for path in [captured, *captured.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_capture_that_cannot_be_written_warns_once(tmp_path, log):
    (tmp_path / "file").touch()
    session = open_session(dense(), capture=tmp_path / "file/capture")
    for _ in range(3):
        assert session.run(None, {"x": random(2, 24)})[0].shape == (2, 24)
    assert len([message for message in log if "capture" in message]) == 1


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record, indent=2))


def input_blob(folder, request):
    record = json.loads((folder / f"engine-0001/request-{request:06}.json").read_text())
    return folder / "engine-0001/blobs" / record["inputs"][0]["data"]["blob"]


@pytest.mark.parametrize("loss", ["half a record", "half a blob", "no blob"])
def test_a_capture_that_is_cut_short_replays_as_far_as_it_is_whole(captured, loss):
    path = captured / "engine-0001/request-000003.json" if loss == "half a record" else input_blob(captured, 3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    if loss == "no blob":
        path.unlink()
    report = replay(captured)
    assert not report["whole"]
    assert numbers(report["engines"][0]) == [1, 2]
    assert path.name in report["engines"][0]["cut_short"]
    assert "cut short" in command("replay", captured).stdout


def test_a_damaged_blob_is_an_error(captured):
    blob = input_blob(captured, 2)
    blob.write_bytes(bytes(blob.stat().st_size))
    assert f"{blob.name} is damaged" in refusal(captured)


@pytest.mark.parametrize("name", ["engine.json", "request-000001.json"])
@pytest.mark.parametrize("state", ["Done", "failed"])
def test_a_record_with_no_outcome_to_compare_is_an_error(captured, name, state):
    path = captured / "engine-0001" / name
    path.write_text(path.read_text().replace('"done"', f'"{state}"'))
    assert f"{name} is damaged: its state" in refusal(captured)


def test_no_path_leaves_the_folder(captured, tmp_path):
    blob = input_blob(captured, 1)
    blob.rename(tmp_path / "outside")
    blob.symlink_to(tmp_path / "outside")
    assert "outside the capture's folder" in refusal(captured)
    edit(captured / "engine-0001/engine.json", lambda record: record["model"].update(blob="../../outside"))
    assert "outside the capture's folder" in refusal(captured)


def test_recorded_options_load_and_write_no_files(captured, tmp_path):
    paths = {
        name: str(tmp_path / name) for name in ("plugins", "dump", "cache_dir", "record_ranges", "capture", "ranges")
    }
    paths["capture"] += "-again"
    edit(captured / "engine-0001/engine.json", lambda record: record["options"].update(paths))
    assert_exact(replay(captured), engines=1)
    assert list(tmp_path.iterdir()) == [captured]


def test_a_newer_format_and_a_folder_that_is_no_capture_are_named(captured, tmp_path):
    edit(captured / "engine-0001/engine.json", lambda record: record.update(version=2))
    assert "format version 2" in refusal(captured)
    assert "is not a capture" in refusal(tmp_path)


def test_the_first_version_of_the_format_still_replays():
    report = replay(KEPT)
    assert report["whole"]
    assert [[request["agrees"] for request in engine["requests"]] for engine in report["engines"]] == [[True, True]]
