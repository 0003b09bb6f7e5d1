"""Cards, drivers and compilers that are not at hand, through the emulator's driver."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest
from support import BUILD, command, make_model, python

EMULATOR = BUILD / "tests/emulator"
pytestmark = pytest.mark.skipif(
    not (EMULATOR / "libcuda.so.1").exists() or not shutil.which("clang++"), reason="needs the emulator and clang++"
)


@pytest.fixture
def model(tmp_path, cache_dir):
    onnx.save(make_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.array([1, -2], np.float32))
    return tmp_path / "model.onnx"


@pytest.fixture
def machine(tmp_path):
    """Gives the environment of a machine with these versions of NVRTC. A second 12 is in a toolkit's folder."""

    def describe(*compilers, **settings):
        folders = [tmp_path / "driver"]
        folders[0].mkdir(exist_ok=True)
        shutil.copy(EMULATOR / "libcuda.so.1", folders[0])
        environment = os.environ | {f"PRECAST_EMULATOR_{name.upper()}": str(x) for name, x in settings.items()}
        for version in compilers:
            folder = tmp_path / f"nvrtc-{version}/lib"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(EMULATOR / "libnvrtc.so.13", folder / f"libnvrtc.so.{version[:2]}")
            folders.append(folder)
            environment["CUDA_HOME"] = str(folder.parent)
        return environment | {
            "LD_LIBRARY_PATH": ":".join(map(str, folders)),
            "PRECAST_TACTICS": "own",
            "CUDA_VISIBLE_DEVICES": "0",
        }

    return describe


def run(model, environment, *flags, status=0):
    output = model.with_name("y.npy")
    line = ["run", model, "--input", model.with_name("x.npy"), "--output", f"y={output}", *flags]
    done = command(*line, env=environment, status=status)
    assert status or np.load(output).tolist() == [-1, 2]
    return done.stderr


def manifest(path):
    data = path.read_bytes().decode("latin-1")
    return json.JSONDecoder().raw_decode(data, data.rindex("{", 0, data.index("precast-engine")))[0]


def engines(cache_dir):
    return [manifest(path) for path in cache_dir.rglob("*.precast")]


def doctor(environment):
    checks = json.loads(command("doctor", "--json", env=environment).stdout)["checks"]
    return {check["name"]: f"{check['detail']}; {check.get('advice', '')}" for check in checks}


def test_a_card_before_ampere_leaves_the_model_to_the_cpu(model, machine):
    environment = machine("13.0", arch=75)
    assert "running on the CPU: GPU 0, Emulated GPU 0, is sm_75" in run(model, environment)
    assert "needs sm_80" in run(model, environment, "--device=cuda", status=1)
    assert "needs sm_80" in doctor(environment)["cuda:0"]


@pytest.mark.parametrize(
    ("arch", "compiler", "code", "is_ptx"),
    [(103, "13.0", 103, False), (121, "12.8", 120, False), (110, "12.9", 103, True), (130, "13.0", 121, True)],
)
def test_a_newer_card_runs_the_nearest_code(model, machine, cache_dir, arch, compiler, code, is_ptx):
    environment = machine(compiler, arch=arch, driver=13000 if compiler == "13.0" else 12090)
    assert run(model, environment) == ""
    ((target, form),) = [(each["target"], each["code"]) for each in engines(cache_dir)]
    assert (target, form["architecture"], form["ptx"]) == (f"sm_{arch}", code, is_ptx)
    assert (f"for sm_{code}" in doctor(environment).get("cuda:0 code", "")) == (code != arch)


def test_an_engine_that_needs_more_shared_memory_is_refused(model, machine):
    engine = model.with_suffix(".precast")
    command("build", model, "--target=sm_100", "--ptx", "--output", engine, env=machine("13.0"))
    assert "more shared memory" in run(engine, machine("13.0", arch=121), status=1)


@pytest.mark.parametrize(
    ("driver", "compilers", "chosen"),
    [(12040, ["13.0", "12.8"], 12080), (13000, ["12.8", "13.0"], 13000), (12040, ["12.0", "12.6"], 12060)],
)
def test_the_compiler_suits_the_driver(model, machine, cache_dir, driver, compilers, chosen):
    run(model, machine(*compilers, driver=driver))
    assert [each["code"]["compiler"] for each in engines(cache_dir)] == [chosen]


@pytest.mark.parametrize(
    ("compiler", "arch", "advice"),
    [
        ("13.0", 90, "pip install 'nvidia-cuda-nvrtc-cu12'"),
        ("12.6", 120, "pip install 'nvidia-cuda-nvrtc-cu12==12.4.*'"),
    ],
)
def test_a_compiler_that_does_not_suit_is_explained(model, machine, compiler, arch, advice):
    environment = machine(compiler, arch=arch, driver=12040)
    if not doctor(environment)["NVRTC"].startswith(compiler):
        pytest.skip("this machine has an NVRTC that suits")
    assert advice in run(model, environment, status=1)
    assert advice in doctor(environment)["cuda:0 code"]


def test_a_cache_serves_an_older_driver_too(model, machine):
    run(model, machine("13.0"))
    older = machine("12.4", driver=12040)
    assert "cannot load code from NVRTC 13.0" in run(model, older, "--cache-mode=frozen", status=3)
    run(model, older)
    run(model, older, "--cache-mode=frozen")


def test_the_build_takes_the_cards_sizes_and_timings_carry_them(machine, tmp_path, cache_dir):
    text = "g (float[256,64] x) => (float[256,64] y) { y = MatMul(x, w) }"
    model, here, there = (tmp_path / name for name in ("model.onnx", "here.precast", "there.precast"))
    onnx.save(make_model(text, w=np.ones((64, 64), np.float32)), model)
    command("build", model, "--output", here, env=machine("13.0", multiprocessors=16))
    assert manifest(here)["multiprocessors"] == 16

    gpu = {"name": "a slice", "target": "sm_90a", "multiprocessors": 16, "cache_bytes": 1 << 20}
    timings = {"format": "precast-timings", "version": 1, "gpus": [gpu | {"nanoseconds": {"0" * 32: 1}}]}
    (tmp_path / "timings.json").write_text(json.dumps(timings))
    command("cache", "merge-timings", tmp_path / "timings.json")
    command("build", model, "--target=sm_90a", "--output", there, env=machine("13.0") | {"CUDA_VISIBLE_DEVICES": "-1"})
    assert here.read_bytes() == there.read_bytes()


@pytest.mark.parametrize("error", [226, 721, 810, 911])
def test_an_error_that_ends_the_context_is_a_fault(model, machine, error):
    code = """
        import os, sys, numpy as np, precast, pytest

        session, feed = precast.InferenceSession(sys.argv[1]), {"x": np.ones(2, np.float32)}
        for error in sys.argv[2], "0":
            os.environ["PRECAST_EMULATOR_ERROR"] = error
            with pytest.raises(precast.DeviceFault, match=sys.argv[2]):
                session.run(None, feed)
    """
    python(code, model, error, env=machine("13.0"))


def test_a_kernel_with_too_many_arguments_fails_in_the_build(machine, tmp_path):
    names = [f"x{i}" for i in range(60)]
    inputs = ", ".join(f"float[{','.join(f'{name}_{axis}' for axis in range(10))}] {name}" for name in names)
    onnx.save(make_model(f"g ({inputs}) => (y) {{ y = Sum({', '.join(names)}) }}"), tmp_path / "model.onnx")
    done = command("build", tmp_path / "model.onnx", env=machine("13.0"), status=1)
    assert "'y_node' needs more sizes and tensors than the limit of 512" in done.stderr
