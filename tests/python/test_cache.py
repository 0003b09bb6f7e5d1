"""The cache: keyed by content, never half-written, and frozen on request."""

import ctypes
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import BUILD, assert_close, command, make_model, open_session, python, random

import precast

X = random(3, 64)
# The budget buys kernels to try by the core, and these tests need a few rivals on any machine.
BUDGET = 8 / len(os.sched_getaffinity(0))
TUNED = {"tuning_seconds": BUDGET, "opt_shapes": "x:48x64", "precision": "fp16"}


def product(seed=0, width=32, activation="Relu"):
    text = f"g (float[N,64] x) => (float[N,{width}] y) {{ h = MatMul(x, w)\n y = {activation}(h) }}"
    return make_model(text, w=random(64, width, seed=seed))


def assert_right(session, seed=0, width=32, x=X, tolerance=1e-4):
    assert_close(session.run(None, {"x": x}), [np.maximum(x @ random(64, width, seed=seed), 0)], tolerance, tolerance)


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def entries(cache_dir, pattern="*.precast"):
    return sorted((cache_dir / "v1" / "engines").glob(pattern))


def snapshot(folder):
    """Every name, time of change and byte."""
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None)
        for path in [folder, *folder.rglob("*")]
    }


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


def builds(*arguments, **options):
    return open_session(*arguments, **options).stats()["builds"]


def report(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


def build_for(target, path, output=None, **options):
    try:
        precast.build(path, output, target=target, **{"precision": "fp32", **options})
    except precast.NoDevice as error:
        pytest.skip(str(error))


# What decides a hit.


def test_files_of_one_name_with_other_weights_get_their_own_answers(device, cache_dir, tmp_path):
    paths = [saved(product(seed), tmp_path / str(seed) / "model.onnx") for seed in (0, 1)]
    for expected_builds in (1, 0):
        for seed, path in enumerate(paths):
            session = open_session(path, device)
            assert session.stats()["builds"] == expected_builds
            assert_right(session, seed)


def test_an_attribute_and_the_last_weight_bit_enter_the_key(cache_dir):
    assert builds(product(activation="LeakyRelu<alpha=0.1>")) == 1
    assert builds(product(activation="LeakyRelu<alpha=0.2>")) == 1
    model = product()
    assert builds(model) == 1
    raw = model.graph.initializer[0].raw_data
    model.graph.initializer[0].raw_data = raw[:-4] + bytes([raw[-4] ^ 1]) + raw[-3:]
    assert builds(model) == 1


def test_one_model_under_any_name_in_twenty_processes_builds_once(device, cache_dir, tmp_path):
    processes = []
    for i in range(20):
        model = product()
        model.doc_string = f"copy {i}"
        line = [BUILD / "precast", "run", saved(model, tmp_path / f"{i}.onnx"), "--device", device]
        line += ["--precision", "fp32", "--log-level", "info"]
        processes.append(subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True))
    logs = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 20, logs
    assert sum("built " in text for text in logs) == 1
    assert builds(product(), device) == 0
    assert len(entries(cache_dir, "*")) == 1


def test_a_hit_has_the_names_and_metadata_of_the_model_at_hand(device, cache_dir):
    def named(name):
        model = make_model(f"g (float[N] x) => (int64[1,K] y) {{ {name} = Neg(x)\n y = NonZero({name}) }}")
        onnx.helper.set_model_props(model, {"characters": name})
        return model

    assert builds(named("first"), device) == 1
    session = open_session(named("second"), device)
    assert session.stats()["builds"] == 0
    assert session.get_modelmeta().custom_metadata_map == {"characters": "second"}
    explanation = session.explain("json")
    assert "second_node" in explanation
    assert "first_node" not in explanation


def test_names_enter_the_key_once_an_option_picks_by_name(cache_dir):
    def named(first, second):
        return make_model(
            f"g (float[N] x) => (float[N] y) {{ {first} = Neg(x)\n {second} = Abs({first})\n y = Exp({second}) }}"
        )

    assert builds(named("a", "b"), visible="a") == 1
    assert builds(named("b", "a"), visible="a") == 1


def test_run_options_and_the_spelling_of_build_options_leave_the_key_alone(cache_dir):
    assert builds(product(), keep_fp32="Relu,MatMul", tactics="all") == 1
    assert builds(product(), keep_fp32=" MatMul , Relu,", graphs=False, threads=2, max_graphs=3, log_level="error") == 0
    assert builds(product(), keep_fp32="Relu") == 1


def test_frozen_hits_with_another_optimization_level_and_grown_ranges(device, cache_dir, tmp_path):
    ranges = tmp_path / "ranges.json"
    assert_right(open_session(product(), device, cache_mode="off", record_ranges=ranges))
    warm, serve = precast.SessionOptions(), precast.SessionOptions()
    warm.graph_optimization_level = precast.GraphOptimizationLevel.ORT_ENABLE_ALL
    serve.graph_optimization_level = precast.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_right(
        open_session(product(), device, sess_options=warm, ranges=ranges, record_ranges=ranges), x=random(70, 64)
    )
    assert json.loads(ranges.read_text())["tensors"][0]["shape"]["max"] == [70, 64]

    session = open_session(product(), device, sess_options=serve, ranges=ranges, cache_mode="frozen")
    assert_right(session, x=random(300, 64))
    assert (session.stats()["cache_hits"], session.stats()["builds"]) == (1, 0)

    # Read-write builds the better engine, which replaces the first.
    assert builds(product(), device, ranges=ranges) == 1
    assert builds(product(), device, ranges=ranges) == 0
    assert len(entries(cache_dir)) == 1


def test_engines_for_separate_ranges_live_side_by_side(cache_dir):
    for expected_builds in (1, 0):
        assert builds(product(), opt_shapes="x:2x64") == expected_builds
        assert builds(product(), opt_shapes="x:90x64") == expected_builds
    session = open_session(product(), opt_shapes="x:90x64", cache_mode="frozen")
    assert session.manifest()["ranges"]["tensors"][0]["shape"]["opt"] == [90, 64]


def test_a_fine_tuned_copy_compiles_and_times_nothing(gpu, cache_dir):
    first = open_session(product(0), gpu, **TUNED).stats()
    assert first["kernels_compiled"] > 0
    assert first["tactics_timed"] > 0
    session = open_session(product(1), gpu, **TUNED)
    assert [session.stats()[name] for name in ("builds", "kernels_compiled", "tactics_timed")] == [1, 0, 0]
    assert_right(session, 1, tolerance=2e-2)


def test_contexts_share_their_engines_weights(device):
    session = open_session(product(), device)
    before = session.stats()["weight_bytes"]
    bindings = [session.io_binding() for _ in range(4)]
    for binding in bindings:
        binding.bind_cpu_input("x", X)
        session.run_with_iobinding(binding)
    assert session.stats()["weight_bytes"] == before >= 64 * 32 * 4


# Misses.


@pytest.mark.parametrize(
    ("model", "options", "field", "detail"),
    [
        (product(seed=1), {}, "weights", "the weights differ"),
        (product(activation="Tanh"), {}, "graph", "the graph differs"),
        (product(), {"precision": "fp16"}, "precision", "the option precision is 'fp32' there and 'fp16' here"),
        (product(), {"device": "mirror"}, "architecture", "the architecture is cpu there and mirror here"),
    ],
    ids=["weights", "graph", "option", "architecture"],
)
def test_a_frozen_miss_says_how_the_nearest_entry_differs(cache_dir, tmp_path, model, options, field, detail):
    builds(product())
    builds(product(seed=2, width=8, activation="Exp"))
    before = snapshot(cache_dir)
    with pytest.raises(precast.CacheMiss, match=f"{detail}$"):
        open_session(model, cache_mode="frozen", **options)

    flags = [f"--{name}={value}" for name, value in {"device": "cpu", "precision": "fp32", **options}.items()]
    path = saved(model, tmp_path / "model.onnx")
    why = report("cache", "why", path, *flags, status=3)
    assert (why["hit"], why["differences"]) == (False, [{"field": field, "detail": detail}])
    assert detail in command("run", path, "--cache-mode=frozen", *flags, status=3).stderr
    assert snapshot(cache_dir) == before


def test_frozen_creates_nothing(cache_dir):
    with pytest.raises(precast.CacheMiss, match="holds no engine"):
        open_session(product(), cache_mode="frozen")
    assert not cache_dir.exists()


def test_off_reads_and_writes_nothing(cache_dir):
    assert builds(product(), cache_mode="off") == 1
    assert not cache_dir.exists()
    assert builds(product()) == builds(product(), cache_mode="off") == 1


def test_the_key_holds_the_architecture_and_nothing_else_of_the_machine(cache_dir, tmp_path):
    """So another driver or another card of the architecture hits."""
    path = saved(product(), tmp_path / "model.onnx")
    build_for("sm_86", path)
    why = report("cache", "why", path, "--precision=fp32", "--target=sm_86")
    assert why["hit"]
    assert set(why["key"]) == {"graph", "weights", "options", "target", "digest"}
    assert why["key"]["options"] == {"precision": "fp32"}
    why = report("cache", "why", path, "--precision=fp32", "--target=sm_89", status=3)
    assert why["reason"].endswith("the architecture is sm_86 there and sm_89 here")


def test_verbose_names_each_miss_write_and_hit(cache_dir, log):
    builds(product(), log_level="verbose")
    builds(product(), log_level="verbose")
    events = [line.split()[1] for line in log if line.startswith("cache: ")]
    assert events == ["miss", "wrote", "hit"]


# Deployment.


def test_a_cache_filled_elsewhere_serves_frozen_to_another_user(device, cache_dir, tmp_path):
    target = open_session(product(), device, cache_mode="off").manifest()["target"]
    path = saved(product(), tmp_path / "model.onnx")
    command("build", path, "--target", target, "--precision=fp32", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    ones = np.ones((5, 64), np.float32)
    assert_right(open_session(path, device, cache_mode="frozen"), x=ones)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(cache_dir, Path(folder, "cache"))
        shutil.copy(path, Path(folder, "renamed.onnx"))
        make_read_only(Path(folder))
        before = snapshot(Path(folder))
        code = """
            import os, sys, numpy, precast
            # The driver's files may be closed to the other user, and the emulator needs its own at each launch.
            emulated = sys.argv[2] == "cuda" and "emulat" in precast.values.open_device("cuda").name.lower()
            if os.getuid() == 0 and not emulated:
                os.setuid(65534)
            session = precast.InferenceSession(sys.argv[1] + "/renamed.onnx", device=sys.argv[2], precision="fp32",
                                               cache_dir=sys.argv[1] + "/cache", cache_mode="frozen")
            print(session.run(None, {"x": numpy.ones((5, 64), "f")})[0].sum(), session.stats()["cache_hits"])
        """
        total, hits = python(code, folder, device).split()
        assert snapshot(Path(folder)) == before
    assert float(total) == pytest.approx(np.maximum(ones @ random(64, 32), 0).sum(), rel=1e-4)
    assert hits == "1"


def test_pruning_an_entry_does_not_harm_its_engine(device, cache_dir):
    builds(product(), device)
    session = open_session(product(), device)
    assert report("cache", "prune", "--cache-limit=0")["bytes"] == 0
    assert not entries(cache_dir)
    assert_right(session)


def test_the_limit_evicts_the_least_recently_used(cache_dir):
    for seed in range(3):
        builds(product(seed))
    paths = entries(cache_dir)
    for path in paths:
        os.utime(path, (1000, 1000))
    builds(product(2))
    builds(product(0))
    builds(product(3), cache_limit=3 * paths[0].stat().st_size)
    assert [builds(product(seed)) for seed in (0, 2, 3, 1)] == [0, 0, 0, 1]


def test_an_engine_larger_than_the_limit_is_still_kept(cache_dir):
    assert [builds(product(), cache_limit=1) for _ in range(2)] == [1, 0]


def test_a_cache_that_anyone_can_write_is_not_used(cache_dir, log):
    builds(product())
    cache_dir.chmod(0o777)
    assert builds(product()) == 1
    assert len(log) == 1
    assert "allow_shared_cache" in log[0]
    with pytest.raises(precast.CacheMiss, match="any user.*allow_shared_cache"):
        open_session(product(), cache_mode="frozen")
    assert builds(product(), allow_shared_cache=True) == 0


def test_a_new_cache_is_private_whatever_the_umask(cache_dir):
    mask = os.umask(0)
    try:
        builds(product())
    finally:
        os.umask(mask)
    assert not [path for path in snapshot(cache_dir) if path.stat().st_mode & 0o022]


# Folders that do not cooperate.


def test_no_home_folder(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("HOME", "XDG_CACHE_HOME", "PRECAST_CACHE_DIR")}
    path = saved(product(), tmp_path / "model.onnx")
    for home in ({}, {"HOME": str(tmp_path / "absent")}):
        messages = command("run", path, "--device=cpu", env=environment | home).stderr
        assert messages.count("warning") == messages.count("no home folder") == 1
    assert not (tmp_path / "absent").exists()


def test_a_warm_cache_made_read_only_hits_and_writes_nothing(device, cache_dir, log):
    builds(product(), device)
    make_read_only(cache_dir)
    before = snapshot(cache_dir)
    assert builds(product(), device) == builds(product(), device, opt_shapes="x:7x64") == 0
    assert not log
    assert_right(open_session(product(1), device), 1)
    assert len(log) == 1
    assert "read-only" in log[0]
    assert snapshot(cache_dir) == before


def test_a_full_disk_costs_one_warning_and_leaves_no_partial_entry(device, cache_dir, tmp_path):
    path = saved(product(), tmp_path / "model.onnx")
    code = """
        import resource, sys, numpy, precast
        precast.set_log_callback(lambda level, message: print(message))
        progress = lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, -1))
        session = precast.InferenceSession(sys.argv[1], device=sys.argv[2], progress=progress)
        print(session.run(None, {"x": numpy.ones((5, 64), "f")})[0].shape)
    """
    # A compiler may need files of its own, so the kernels are there already.
    open_session(product(1), device, precision="tf32").run(None, {"x": np.ones((5, 64), np.float32)})
    before = entries(cache_dir, "*")
    warning, shape = python(code, path, device).splitlines()
    assert "not kept in the cache" in warning
    assert shape == "(5, 32)"
    assert entries(cache_dir, "*") == before
    assert not list(cache_dir.rglob("*.tmp"))


def test_filling_a_cache_that_cannot_be_written_is_an_error(tmp_path):
    path = saved(product(), tmp_path / "model.onnx")
    with pytest.raises(precast.FileError, match="cannot be filled"):
        precast.build(path, device="cpu", cache_dir=path / "cache")


# Damage.


def flip_a_weight_byte(data):
    return data[:-1000] + bytes([data[-1000] ^ 1]) + data[-999:]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (flip_a_weight_byte, "weights section does not match its checksum"),
    ],
    ids=["emptied", "halved", "flipped"],
)
def test_a_damaged_entry_is_built_again_once(device, cache_dir, log, damage, reason):
    builds(product(), device)
    (entry,) = entries(cache_dir)
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    with pytest.raises(precast.Damaged, match=reason):
        open_session(product(), device, cache_mode="frozen")
    assert reason in report("cache", "verify", status=1)["problems"][0]["problem"]

    session = open_session(product(), device)
    assert session.stats()["builds"] == 1
    assert_right(session)
    assert len(log) == 1
    assert reason in log[0]
    assert builds(product(), device) == 0
    assert entry.read_bytes() == good


def test_an_entry_under_another_keys_name_is_not_served(cache_dir):
    builds(product(0))
    (first,) = entries(cache_dir)
    builds(product(1))
    (second,) = set(entries(cache_dir)) - {first}
    shutil.copy(first, second)
    assert_right(open_session(product(1), log_level="off"), 1)


def test_a_damaged_kernel_is_compiled_again(cache_dir, tmp_path):
    path = saved(product(), tmp_path / "model.onnx")
    build_for("sm_80", path, tmp_path / "first.precast")
    kernels = sorted((cache_dir / "v1" / "kernels").iterdir())
    kernels[0].write_bytes(flip_a_weight_byte(kernels[0].read_bytes()))
    assert report("cache", "verify", status=1)["damaged"] == 1
    build_for("sm_80", path, tmp_path / "second.precast")
    assert report("cache", "verify")["kernels"] == len(kernels)
    assert (tmp_path / "first.precast").read_bytes() == (tmp_path / "second.precast").read_bytes()


def test_verify_repairs(cache_dir):
    builds(product(0))
    builds(product(1))
    entries(cache_dir)[0].write_bytes(b"")
    assert report("cache", "verify", "--repair")["problems"][0]["removed"]
    assert len(report("cache", "list")["engines"]) == 1
    entries(cache_dir)[0].chmod(0o666)  # no damage, so it stays, and stays unusable
    assert not report("cache", "verify", "--repair", status=1)["problems"][0]["removed"]


# Builds that die or are stopped.


def test_the_builder_is_killed_while_writing_and_seven_others_wait(device, cache_dir, tmp_path):
    path = saved(product(width=4096), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=X)
    code = """if True:
        import resource, signal, sys, precast
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, -1))
        def progress(*_):
            print(flush=True)
            sys.stdin.read()
        precast.InferenceSession(sys.argv[1], device=sys.argv[2], precision="fp32", progress=progress)
    """
    victim = subprocess.Popen([sys.executable, "-c", code, path, device], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    victim.stdout.readline()
    line = [BUILD / "precast", "run", path, "--device", device, "--precision=fp32", "--input", tmp_path / "in.npz"]
    others = [subprocess.Popen([*line, "--output", tmp_path / f"{i}.npz"], stdout=subprocess.DEVNULL) for i in range(7)]
    time.sleep(0.3)
    assert [process.poll() for process in others] == [None] * 7
    victim.communicate(timeout=120)
    assert victim.returncode == -signal.SIGXFSZ
    assert [process.wait(120) for process in others] == [0] * 7
    for i in range(7):
        assert_close(np.load(tmp_path / f"{i}.npz")["y"], np.maximum(X @ random(64, 4096), 0), 1e-4, 1e-4)
    assert len(entries(cache_dir, "*")) == 1
    assert report("cache", "verify")["engines"] == 1


def test_two_hundred_builds_killed_at_random_moments(cache_dir, tmp_path, log):
    width = 8192
    path = saved(product(width=width), tmp_path / "model.onnx")
    line = [BUILD / "precast", "build", path, "--device=cpu", "--precision=fp32"]
    expected = [np.maximum(X @ random(64, width), 0)]
    durations = []
    for _ in range(3):
        shutil.rmtree(cache_dir, ignore_errors=True)
        start = time.perf_counter()
        subprocess.run(line, check=True, capture_output=True)
        durations.append(time.perf_counter() - start)
    killed = 0
    for moment in np.random.default_rng(0).uniform(0, min(durations), 2000):
        for entry in entries(cache_dir):
            entry.unlink()
        process = subprocess.Popen(line, stdout=subprocess.DEVNULL)
        time.sleep(moment)
        process.kill()
        killed += process.wait() == -signal.SIGKILL
        assert_close(open_session(path).run(None, {"x": X}), expected, 1e-4, 1e-4)
        if killed == 200:
            break
    assert killed == 200
    assert not log
    report("cache", "prune")
    assert len(entries(cache_dir, "*")) == 1


def test_progress_names_stages_and_cancels(device, cache_dir):
    calls = []
    builds(product(), device, cache_mode="off", progress=lambda *call: calls.append(call))
    assert len(calls) > 2
    assert all(stage and 0 <= done <= total for stage, done, total in calls)

    seen = []
    with pytest.raises(precast.Cancelled):
        builds(product(), device, progress=lambda *call: seen.append(call) or len(seen) < 2)
    assert len(seen) == 2
    assert not entries(cache_dir, "*")
    assert builds(product(), device) == 1


def test_a_cancelled_build_does_not_wait_for_its_compiles(cache_dir, tmp_path):
    """Its kernels take seconds to compile, and one that was finished would be in the cache."""
    build_for("sm_90a", saved(make_model("g (float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / "small.onnx"))
    loaded = [word for word in Path("/proc/self/maps").read_text().split() if "libnvrtc.so" in word]
    if not hasattr(ctypes.CDLL(loaded[0]), "nvrtcSetFlowCallback"):
        pytest.skip("this NVRTC cannot be interrupted")
    kernels = snapshot(cache_dir / "v1" / "kernels")
    chain = " ".join(f"v{i + 1} = Tan(v{i})" for i in range(60))
    path = saved(make_model(f"g (double[N] v0) => (double[N] v60) {{ {chain} }}"), tmp_path / "slow.onnx")
    with pytest.raises(precast.Cancelled):
        build_for("sm_90a", path, progress=lambda stage, *_: stage != "compiling")
    assert snapshot(cache_dir / "v1" / "kernels").keys() == kernels.keys()


def test_the_compiler_leaves_the_process_its_signals(tmp_path):
    """NVRTC would take them during its first compile, and crash in its handler."""
    code = """
        import os, signal, sys, threading, precast
        handled, built = [], threading.Event()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: handled.append(number))
        def send():
            while not built.wait(0.002):
                os.kill(os.getpid(), signal.SIGINT)
                os.kill(os.getpid(), signal.SIGTERM)
        sender = threading.Thread(target=send)
        sender.start()
        precast.build(sys.argv[1], sys.argv[2], target="sm_90a", cache_mode="off")
        built.set()
        sender.join()
        print(sorted(set(handled)))
    """
    model = saved(make_model("g (float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / "small.onnx")
    assert python(code, model, tmp_path / "small.precast") == "[2, 15]\n"


def test_an_interrupt_stops_a_build(cache_dir, request):
    # A process that a script starts in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        builds(product(), progress=lambda *_: signal.raise_signal(signal.SIGINT))
    assert builds(product()) == 1


# Timings.


def timing_counts():
    return {row["gpu"]: row["count"] for row in report("cache", "list")["timings"]}


def test_a_cancelled_build_keeps_its_finished_timings(gpu, cache_dir):
    """The rivals at one size are timed together, so there are two sizes."""
    options, finished = TUNED | {"min_shapes": "x:32x64", "max_shapes": "x:48x64"}, []

    def progress(stage, done, total):
        finished.append(done if stage == "timing" else 0)
        return not finished[-1]

    with pytest.raises(precast.Cancelled):
        builds(product(), gpu, progress=progress, **options)
    assert list(timing_counts().values()) == [finished[-1]]
    timed = open_session(product(), gpu, **options).stats()["tactics_timed"]
    assert timed and list(timing_counts().values()) == [finished[-1] + timed]


def test_the_same_timings_give_the_same_bytes(device, cache_dir):
    builds(product(), device, **TUNED)
    (entry,) = entries(cache_dir)
    first = entry.read_bytes()
    entry.unlink()
    shutil.rmtree(cache_dir / "v1" / "kernels")
    stats = open_session(product(), device, **TUNED).stats()
    assert (stats["builds"], stats["tactics_timed"]) == (1, 0)
    assert entry.read_bytes() == first


def test_timings_for_other_gpus_and_kernels_are_kept_and_counted(gpu, cache_dir, tmp_path):
    timed = open_session(product(), gpu, **TUNED).stats()["tactics_timed"]
    report("cache", "export-timings", tmp_path / "timings.json")
    timings = json.loads((tmp_path / "timings.json").read_text())
    (own,) = timings["gpus"]
    timings["gpus"].append(
        {"name": "Another GPU", "target": own["target"], "nanoseconds": dict.fromkeys(own["nanoseconds"], 1)}
    )
    own["nanoseconds"]["f" * 32] = 1234
    (tmp_path / "timings.json").write_text(json.dumps(timings))
    first = entries(cache_dir)[0].read_bytes()

    shutil.rmtree(cache_dir)
    assert report("cache", "merge-timings", tmp_path / "timings.json")["added"] == 2 * timed + 1
    assert open_session(product(), gpu, **TUNED).stats()["tactics_timed"] == 0
    assert entries(cache_dir)[0].read_bytes() == first
    more = open_session(product(width=128), gpu, **TUNED).stats()["tactics_timed"]
    assert timing_counts() == {own["name"]: timed + 1 + more, "Another GPU": timed}


def test_a_build_for_an_absent_gpu_uses_its_timings(gpu, cache_dir, tmp_path):
    path = saved(product(), tmp_path / "model.onnx")
    here = open_session(path, gpu, tactics="own", **TUNED).manifest()
    flags = [
        "--target",
        here["target"],
        "--precision=fp16",
        "--tactics=own",
        "--opt-shapes=x:48x64",
        f"--tuning-seconds={BUDGET}",
    ]
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert not command("build", path, "--output", tmp_path / "tuned.precast", *flags, env=no_gpu).stderr
    assert precast.InferenceSession(tmp_path / "tuned.precast").manifest()["timings"] == here["timings"]
    flags.append(f"--timing-dir={tmp_path}/none")
    warning = command("build", path, "--output", tmp_path / "untuned.precast", *flags, env=no_gpu).stderr
    assert "untuned" in warning
    assert "h_node" in warning


def test_read_write_times_what_was_built_untimed(gpu, cache_dir):
    assert builds(product(), gpu, **TUNED | {"tuning_seconds": 0}) == 1
    assert builds(product(), gpu, cache_mode="frozen", **TUNED) == 0
    assert [builds(product(), gpu, **TUNED) for _ in range(2)] == [1, 0]
    assert builds(product(), gpu, **TUNED | {"tuning_seconds": 0}) == 0


def test_merging_timings_keeps_those_that_are_there(cache_dir, tmp_path):
    def write(name, times):
        gpus = [{"name": "A GPU", "target": "sm_89", "nanoseconds": times}]
        (tmp_path / name).write_text(json.dumps({"format": "precast-timings", "version": 1, "gpus": gpus}))
        return tmp_path / name

    assert report("cache", "merge-timings", write("a.json", {"a" * 32: 1, "b" * 32: 2}))["added"] == 2
    assert report("cache", "merge-timings", write("b.json", {"b" * 32: 9, "c" * 32: 3}))["added"] == 1
    report("cache", "export-timings", tmp_path / "all.json")
    assert list(json.loads((tmp_path / "all.json").read_text())["gpus"][0]["nanoseconds"].values()) == [1, 2, 3]
    (tmp_path / "bad.json").write_text('{"format": "precast-timings", "version": 1, "gpus": [{}]}')
    assert '"name" is missing' in command("cache", "merge-timings", tmp_path / "bad.json", status=1).stderr
    assert "absent.json" in command("cache", "merge-timings", tmp_path / "absent.json", status=1).stderr
