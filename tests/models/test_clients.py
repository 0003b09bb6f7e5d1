"""piper, rapidocr and fastembed give the same results through precast.compat as on ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import catalogue
import numpy as np
import pytest


def results_of(client, path, *launcher):
    script = Path(__file__).with_name("clients.py")
    environment = os.environ | {"PRECAST_PRECISION": "fp32"}
    subprocess.run([sys.executable, *launcher, script, client, path], env=environment, check=True, timeout=600)
    return dict(np.load(path))


@pytest.mark.skipif("PRECAST_TEST_MODELS" in os.environ, reason="the clients need the network")
@pytest.mark.parametrize("client", ["piper", "rapidocr", "fastembed"])
def test_client_gives_its_usual_results(client, tmp_path):
    usual = results_of(client, tmp_path / "usual.npz")
    ours = results_of(client, tmp_path / "ours.npz", "-m", "precast.compat")
    assert str(usual.pop("engine")).startswith("onnxruntime")
    assert str(ours.pop("engine")).startswith("precast")
    if client == "rapidocr":
        assert list(ours.pop("text")) == list(usual.pop("text")) == catalogue.SENTENCES[:2]
        # Boxes are whole pixels at a threshold, and ONNX Runtime's own means over this page are off by 4e-4.
        np.testing.assert_allclose(ours.pop("boxes"), usual.pop("boxes"), atol=1)
    for name, expected in usual.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-3, strict=True, err_msg=name)
