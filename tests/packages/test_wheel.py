"""Installs Precast into clean environments outside the checkout. It needs a package index and takes minutes.

pytest tests/packages
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PRECAST_"))}
INSIDE_ONNX_RUNTIME = """
import numpy, onnxruntime, precast.provider
session = onnxruntime.InferenceSession("model.onnx", precast.provider.session_options(cache_dir="parts"))
print(session.get_providers()[0], session.run(None, {"x": numpy.ones((3, 64), "float32")})[0].shape)
"""


def output_of(*line, cwd):
    result = subprocess.run(list(map(str, line)), cwd=cwd, env=CLEAN, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("precast-*-cp310-abi3-*.whl")
    return path


def last_commit(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, last_commit])
def test_a_clean_environment_runs_a_model(tmp_path, source):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / "bin"
    output_of(programs / "pip", "install", source(tmp_path), "onnx", "onnxruntime", cwd=tmp_path)
    assert output_of(programs / "python", ROOT / "examples" / "deploy.py", ".", cwd=tmp_path).startswith("(500, 10)")
    flags = ["--precision=fp16", "--cache-dir=cache", "--cache-mode=frozen", "--shapes=x:3x64"]
    assert "y: float32 [3,10]" in output_of(programs / "precast", "run", "model.onnx", *flags, cwd=tmp_path)
    assert (
        output_of(programs / "python", "-c", INSIDE_ONNX_RUNTIME, cwd=tmp_path) == "PrecastExecutionProvider (3, 10)\n"
    )
    backends = "from importlib.metadata import entry_points; print(*entry_points(group='torch_dynamo_backends').names)"
    assert output_of(programs / "python", "-c", backends, cwd=tmp_path) == "precast\n"
    (tmp_path / "program.py").write_text("import onnxruntime; print(onnxruntime.InferenceSession.__module__)")
    assert output_of(programs / "python", "-m", "precast.compat", "program.py", cwd=tmp_path) == "precast.session\n"
