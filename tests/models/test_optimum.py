"""flan-t5-small passes float16's range, and still generates float32's text at precision=fp16."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import precast

OPTIMUM = Path(precast.__file__).resolve().parents[2] / "optimum"

pytestmark = pytest.mark.skipif(not OPTIMUM.exists(), reason="`make test-models` installs Optimum")


def generate(folder, device, *launcher):
    path = os.pathsep.join([str(OPTIMUM), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, *launcher, Path(__file__).with_name("generate_with_optimum.py"), folder, device]
    environment = os.environ | {"PYTHONPATH": path, "PRECAST_PRECISION": "fp16"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The export's folder, and ONNX Runtime's text in float32."""
    folder = tmp_path_factory.mktemp("t5") / "flan-t5-small"
    return folder, generate(folder, "cpu")[0]


def test_t5_in_fp16_generates_the_text_of_float32(device, exported):
    if device == "mirror":
        pytest.skip("Optimum has no name for the mirror")
    folder, expected = exported
    text, log = generate(folder, device, "-m", "precast.compat")
    assert text == expected
    assert "Haus" in text[0]
    assert "too large for float16" in log
