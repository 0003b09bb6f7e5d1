"""What `cmake --install` gives, and the examples. tests/packages/ has the slow checks of the wheel."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest
from support import BUILD, ROOT, make_model

import precast

EXAMPLES = ROOT / "examples"


def output_of(*line, **keywords):
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=300, check=False, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved since."""
    if not (BUILD / "libprecast.a").exists():
        pytest.skip("the build folder is not complete")
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return shutil.move(folder / "first", folder / "moved")


def assert_example_runs(program, folder, **keywords):
    onnx.save(make_model("g (float[N,T] x) => (float[T,N] y) { y = Transpose(x) }"), folder / "model.onnx")
    assert output_of(program, folder / "model.onnx", "x:2x5", **keywords) == "y: float32 5x2\n"


def test_the_installed_command_finds_its_library(prefix):
    assert precast.__version__ in output_of(prefix / "bin" / "precast", "doctor")


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_the_c_example_with_pkg_config(prefix, tmp_path, static):
    (description,) = prefix.rglob("precast.pc")
    library = description.parents[1]
    environment = os.environ | {"PKG_CONFIG_PATH": str(description.parent)}
    assert output_of("pkg-config", "--modversion", "precast", env=environment).strip() == precast.__version__
    flags = output_of("pkg-config", "--cflags", "--libs", *["--static"] * static, "precast", env=environment).split()
    flags = (
        [flag.replace("-lprecast", "-l:libprecast.a") for flag in flags]
        if static
        else [*flags, f"-Wl,-rpath,{library}"]
    )
    output_of(
        "cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", EXAMPLES / "run.c", *flags, "-o", tmp_path / "run"
    )
    assert_example_runs(tmp_path / "run", tmp_path)


def test_the_c_example_with_cmake(prefix, tmp_path):
    output_of("cmake", "-S", EXAMPLES, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert_example_runs(tmp_path / "run", tmp_path)


def test_the_header_is_also_cpp():
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    output_of("c++", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-x", "c++", ROOT / "include" / "precast.h")


def test_the_python_example(device, tmp_path):
    printed = output_of(sys.executable, EXAMPLES / "deploy.py", tmp_path, env=os.environ | {"PRECAST_DEVICE": device})
    assert printed == "(500, 10) from 0 builds; 1 request outside the ranges\n"


def test_the_package_hands_over_to_the_command():
    assert "usage: precast COMMAND" in output_of(sys.executable, "-m", "precast", "--help")
