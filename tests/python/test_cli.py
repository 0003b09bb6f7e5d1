"""The precast command."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import BUILD, ROOT, assert_close, make_model, random

PRECAST = BUILD / "precast"
WEIGHTS = random(4, 3)


def precast(*words, status=0, **keywords):
    result = subprocess.run(
        [PRECAST, *map(str, words)], capture_output=True, text=True, timeout=120, check=False, **keywords
    )
    assert result.returncode == status, result.stderr
    return result


def report(*words, status=0):
    return json.loads(precast(*words, "--json", status=status).stdout)


def save(path, text, **initializers):
    onnx.save(make_model(text, **initializers), path)
    return path


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRECAST_DEVICE", "cpu")
    monkeypatch.setenv("PRECAST_PRECISION", "fp32")


@pytest.fixture
def model(tmp_path):
    """Also saves a request for it in request.npz."""
    np.savez("request.npz", x=random(2, 4), ids=np.array([1, 0]))
    text = """g (float[n,4] x, int64[n] ids) => (float[n,3] y, int64[n] twice) {
        backwards = Neg(ids)
        rows = Gather(x, backwards)
        y = MatMul(rows, w)
        twice = Add(ids, ids)
    }"""
    return save(tmp_path / "mödel one.onnx", text, w=WEIGHTS)


def check_answer(path):
    with np.load(path) as outputs:
        assert list(outputs) == ["y", "twice"]
        assert_close([outputs["y"], outputs["twice"]], [random(2, 4)[[1, 0]] @ WEIGHTS, np.array([2, 0])])


# ---- run ----


def test_run_writes_and_reports_the_outputs(model, device):
    result = report("run", model, "--input", "request.npz", "--output", "out.npz", "--device", device)
    check_answer("out.npz")
    assert result["inputs"] == "x:2x4,ids:2"
    assert not result["seeded"]
    assert result["outputs"][1] == {
        "name": "twice",
        "dtype": "int64",
        "shape": [2],
        "first": [2, 0],
        "min": 0,
        "max": 2,
        "mean": 1.0,
        "not_finite": 0,
    }


def test_inputs_by_name_and_by_position(model):
    np.save("a=b.npy", random(2, 4))
    onnx.save_tensor(onnx.numpy_helper.from_array(np.array([1, 0]), "ids"), "ids.pb")
    np.savez("unnamed.npz", random(2, 4), np.array([1, 0]))
    for inputs in (["ids.pb", "x=a=b.npy"], ["a=b.npy", "ids=request.npz"], ["unnamed.npz"]):
        precast("run", model, *(f"--input={name}" for name in inputs), "-o", "out.npz")
        check_answer("out.npz")


def test_one_output_to_a_file_of_its_own(model):
    precast("run", model, "-i", "request.npz", "-o", "twice=t.npy", "-o", "twice=t.pb")
    assert_close(np.load("t.npy"), np.array([2, 0]))
    assert_close(onnx.numpy_helper.to_array(onnx.load_tensor("t.pb")), np.array([2, 0]))
    assert "one tensor, not 2" in precast("run", model, "-o", "all.npy", status=1).stderr
    assert "no output 'z'" in precast("run", model, "-o", "z=all.npy", status=2).stderr


def test_other_types_are_converted_with_a_notice(model):
    np.savez("wide.npz", x=random(2, 4).astype(np.float64), ids=np.array([1, 0], np.int32))
    notices = precast("run", model, "-i", "wide.npz", "-o", "out.npz").stderr
    assert "'x' is converted from float64 to float32" in notices
    assert "'ids' is converted from int32 to int64" in notices
    check_answer("out.npz")
    np.savez("half.npz", x=random(2, 4), ids=np.array([1, 0.5]))
    assert "element 1 is 0.5, which int64 cannot hold" in precast("run", model, "-i", "half.npz", status=1).stderr


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": random(2, 4)}, "ids"),
        ({"x": random(2, 4), "idz": np.array([0, 0])}, "no input 'idz'; it has x, ids"),
        ({"x": random(2, 5), "ids": np.array([0, 0])}, "'x'"),
        ({"x": random(2, 4), "ids": np.array([0, 7])}, "rows_node"),
    ],
)
def test_a_bad_request_is_named(model, feeds, message):
    np.savez("bad.npz", **feeds)
    assert message in report("run", model, "-i", "bad.npz", status=1)["error"]


def test_seeded_inputs_repeat_and_follow_shared_axes(model):
    first, again, other = (report("run", model, "--shapes", "x:5x4", *seed) for seed in ([], [], ["--seed", 1]))
    assert first["inputs"] == "x:5x4,ids:5"
    assert first["outputs"] == again["outputs"] != other["outputs"]
    assert "seeded inputs, x:1x4,ids:1" in precast("run", model).stderr


def test_sequences_strings_and_special_values():
    text = """g (seq(float[2]) items, string[2] words) => (seq(float[2]) same, string[2] echo, float[2] logs) {
        same = Identity(items)
        echo = Identity(words)
        first = SequenceAt(items, zero)
        logs = Log(first)
    }"""
    model = save("m.onnx", text, zero=np.int64(0))
    np.savez("items.npz", np.float32([0, -1]), np.float32([3, 4]))
    np.save("words.npy", np.array(["né", "\x1b[2J"]))
    words = ["run", model, "-i", "items=items.npz", "-i", "words=words.npy"]
    outputs = {output["name"]: output["first"] for output in report(*words)["outputs"]}
    assert outputs == {"same.0": [0, -1], "same.1": [3, 4], "echo": ["né", "\x1b[2J"], "logs": ["-inf", "nan"]}
    assert "né ?[2J" in precast(*words).stdout


# ---- Usage ----


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "a command is needed"),
        (["rum", "m"], "did you mean 'run'"),
        (["run"], "usage: precast run MODEL"),
        (["run", "m", "n"], "'n' is one argument too many"),
        (["run", "m", "--cache-dri=x"], "did you mean --cache-dir"),
        (["run", "m", "--precision", "fp17"], "did you mean 'fp16'"),
        (["run", "m", "--threads"], "--threads needs a value"),
        (["run", "m", "--seed", "1", "--seed", "2"], "--seed is given twice"),
        (["bench", "m", "--profile=1"], "takes no value"),
        (["bench", "m", "--runs", "0"], "--runs needs a number from 1 up"),
        (["cache", "why"], "usage: precast cache why MODEL"),
        (["cache", "wipe"], "not one of list, verify"),
        (["ranges", "show"], "give range files"),
    ],
)
def test_wrong_usage_exits_with_2(words, message):
    result = precast(*words, status=2)
    assert message in result.stderr
    assert not result.stdout


def test_help_and_the_manual_list_every_command_and_flag():
    import precast as package

    manual = (ROOT / "docs" / "cli.md").read_text()
    options = {"--" + name.replace("_", "-") for name, *_ in package._native.option_table()}
    commands = re.findall(r"^  ([a-z]+) ", precast("--help").stdout, re.MULTILINE)
    assert {"run", "build", "bench", "explain", "ranges", "cache", "serve", "doctor"} <= set(commands)
    for command in commands:
        assert f"precast {command}" in manual
        flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", precast("help", command).stdout, re.MULTILINE))
        assert options <= flags
        if command not in ("replay", "reduce"):  # debugging.md has theirs
            assert not [flag for flag in flags - options if flag not in manual]


def test_a_flag_overrides_its_variable(model, cache_dir, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE_MODE", "frozen")
    precast("run", model, status=3)
    precast("run", model, "--cache_mode=off", "--graphs", "off", "--allow-shared-cache")


@pytest.mark.parametrize("exists", [True, False])
def test_an_output_that_is_a_link_is_written_through(model, exists):
    """As /dev/stdout is one, to the file that the shell opened."""
    for words, name in (["run", model], "y.npz"), (["build", model], "m.precast"):
        if exists:
            Path("real-" + name).write_text("old")
        os.symlink("real-" + name, name)
        precast(*words, "--output", name)
        assert Path(name).is_symlink()
    assert list(np.load("real-y.npz")) == ["y", "twice"]
    precast("run", "real-m.precast")


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    precast("run", model, "--cache-dir=~/engines", "--record-ranges=~/seen.json")
    assert sorted(os.listdir("home")) == ["engines", "seen.json"]
    assert not os.path.exists("~")


def test_a_tolerance_without_a_check_is_wrong_usage(model):
    assert "--check" in precast("run", model, "--tolerance", 1, status=2).stderr


def test_a_full_disk_is_an_error(model):
    with open("/dev/full", "w") as full:
        assert subprocess.run([PRECAST, "run", model], stdout=full, stderr=subprocess.PIPE, check=False).returncode == 1


# ---- The other commands ----


def test_build_writes_an_engine_that_runs_alone(model):
    assert report("build", model, "--output", "m.precast")["manifest"]["target"] == "cpu"
    model.unlink()
    precast("run", "m.precast", "-i", "request.npz", "-o", "out.npz")
    check_answer("out.npz")
    assert "It will load on this machine" in precast("explain", "m.precast").stdout


def test_the_cache_from_miss_to_repair(model, cache_dir):
    assert not report("cache", "why", model, status=3)["hit"]
    precast("build", model)
    assert report("run", model, "--cache-mode", "frozen")["counters"]["cache_hits"] == 1
    assert "precision" in precast("cache", "why", model, "--precision", "fp16", status=3).stdout

    (entry,) = report("cache", "list")["engines"]
    row = rf"{Path(entry['path']).name} +\d{{4}}-\d\d-\d\d \d\d:\d\d +[\d.]+ KiB +g +cpu +yes +no +precision=fp32\n"
    assert re.search(row + r".*limit: 20.0 GiB", precast("cache", "list").stdout, re.DOTALL)
    precast("cache", "verify")
    os.truncate(entry["path"], entry["bytes"] // 2)
    assert "cut short" in precast("cache", "list").stdout
    precast("cache", "verify", status=1)
    precast("cache", "verify", "--repair")
    precast("build", model)
    assert report("cache", "prune", "--cache-limit", "1")["removed"] == 1
    precast("cache", "export-timings", "timings.json")
    assert report("cache", "merge-timings", "timings.json")["added"] == 0


def test_bench_times_each_case_and_traces_its_steps(model, device):
    words = ["bench", model, "--device", device, "--runs", 5, "--shapes", "x:2x4", "--shapes", "x:9x4"]
    cases = report(*words, "--trace", "trace.json")["cases"]
    assert [(case["inputs"], case["runs"]) for case in cases] == [("x:2x4,ids:2", 5), ("x:9x4,ids:9", 5)]
    assert all(0 < case["min"] <= case["median"] <= case["p90"] <= case["p99"] for case in cases)
    with open("trace.json") as file:
        slices = [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]
    assert [event["cat"] for event in slices] == [step["kind"] for case in cases for step in case["profile"]["steps"]]
    assert "y_node" in precast(*words, "--profile").stdout


def test_explain_in_each_format(model):
    assert "y_node" in json.dumps(report("explain", model))
    precast("explain", model, "--html", "-i", "request.npz", "-o", "page.html")
    with open("page.html") as page:
        assert "y_node" in page.read()


def test_ranges_are_recorded_merged_and_converted(model):
    for size in (2, 9):
        precast("run", model, "--shapes", f"x:{size}x4", "--record-ranges", f"{size}.json")
    precast("ranges", "merge", "2.json", "9.json", "-o", "both.pbtxt")
    text = precast("ranges", "convert", "both.pbtxt", "--to", "trtexec").stdout
    assert re.search(r"--minShapes=\S*x:2x4", text)
    assert re.search(r"--maxShapes=\S*x:9x4", text)
    assert "9x4" in precast("ranges", "show", "both.pbtxt").stdout
    provider = report("ranges", "convert", "--opt-shapes", "x:3x4", "--to", "onnxruntime")
    assert provider["trt_profile_max_shapes"] == "x:3x4"


def test_doctor_lists_its_checks():
    checks = report("doctor")["checks"]
    assert {"GPU", "CPU"} <= {check["name"] for check in checks}
    assert precast("doctor").stdout.count("\nfound ") == sum(check["found"] for check in checks)


def test_serve_hands_its_arguments_to_python(tmp_path):
    (tmp_path / "precast").mkdir()
    (tmp_path / "precast" / "__init__.py").touch()
    (tmp_path / "precast" / "serve.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    environment = {**os.environ, "PRECAST_PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    assert precast("serve", "m", "--port", "1", status=7, env=environment).stdout == "['m', '--port', '1']\n"
    environment["PRECAST_PYTHON"] = str(tmp_path / "none")
    assert "cannot start" in precast("serve", "m", status=1, env=environment).stderr


# ---- The terminal ----


def start_with_sigint(*words, **keywords):
    """A test runner in the background has SIGINT ignored, which its children would inherit."""
    launcher = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    return subprocess.Popen([sys.executable, "-c", launcher, PRECAST, *words], **keywords)


def test_ctrl_c_ends_a_loop_that_never_does():
    text = """g (float[1] x) => (float[1] y) {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[1] v) => (bool again, float[1] next) {
            again = Identity(go)
            next = Neg(v)
        }>
    }"""
    model = save("m.onnx", text, yes=np.bool_(True))
    with start_with_sigint("run", model, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "seeded inputs" in process.stderr.readline()
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
            assert "interrupted" in process.stderr.read()
        finally:
            process.kill()


def test_ctrl_c_ends_the_command_that_judges_a_reduction():
    model = save("m.onnx", "g (float[1] x) => (float[1] y) { y = Neg(x) }")
    check = "echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 100"
    with start_with_sigint("reduce", model, "--output=small.onnx", "--device=cpu", "--check", check) as process:
        try:
            while not Path("pid").exists():
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            process.kill()
    assert not Path("/proc", Path("pid").read_text().strip()).exists()


@pytest.mark.parametrize(("command", "flag"), [("run", "--seed"), ("bench", "--runs"), ("replay", "--engine")])
def test_a_count_is_a_whole_number(command, flag):
    model = save("m.onnx", "g (float[1] x) => (float[1] y) { y = Neg(x) }")
    assert f"{flag} needs a whole number, not '1.5'" in precast(command, model, flag, "1.5", status=2).stderr


def catches_sigint(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return status.startswith("Name:\tprecast") and int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16) & 2


def test_a_build_shows_a_bar_on_a_terminal_and_can_be_stopped(model, cache_dir):
    terminal, child_end = pty.openpty()
    termios.tcflow(child_end, termios.TCOOFF)  # holds the build at its first bar
    with start_with_sigint("build", model, "-o", "m.precast", stderr=child_end) as process:
        try:
            while process.poll() is None and not catches_sigint(process):
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            termios.tcflow(child_end, termios.TCOON)
            assert process.wait(60) == -signal.SIGINT
            assert re.match(rb"\r\[=* *\] \w+", os.read(terminal, 200))
        finally:
            process.kill()
            os.close(child_end)
            os.close(terminal)
    assert not os.path.exists("m.precast")


@pytest.mark.parametrize("before", [[], ["build"], ["bench", "model.onnx"]])
def test_the_flags_of_trtexec_get_precasts_own(before):
    said = precast(*before, "--onnx=model.onnx", "--fp16", "--saveEngine=model.plan", "--streams=4", status=2).stderr
    advice = dict(line.split(maxsplit=1) for line in said.splitlines()[1:])
    assert list(advice) == ["--onnx", "--fp16", "--saveEngine", "--streams"]
    assert advice["--fp16"] == "--precision fp16"
    assert "--contexts N" in advice["--streams"]


def test_bench_runs_several_contexts_at_once(model, device):
    alone, shared = (report("bench", model, "--device", device, "--runs=5", *more) for more in ([], ["--contexts=3"]))
    assert "per_second" not in alone["cases"][0]
    assert shared["contexts"] == 3
    assert shared["cases"][0]["per_second"] > 0
    assert shared["counters"]["runs"] - alone["counters"]["runs"] == 3 * (2 + 5)
