"""Installs Precast into clean environments outside the checkout. It needs a package index and takes minutes.

pytest tests/packages
"""

import json
import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoders import Decoder, save_tokenizer
from support import make_model, random

import precast

ROOT = Path(__file__).resolve().parents[2]
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PRECAST_"))}
INSIDE_ONNX_RUNTIME = """
import numpy, onnxruntime, precast.provider
session = onnxruntime.InferenceSession("model.onnx", precast.provider.session_options(cache_dir="parts"))
print(session.get_providers()[0], session.run(None, {"x": numpy.ones((3, 64), "float32")})[0].shape)
"""
CHAT = """
import json, sys, openai
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
reply = client.chat.completions.create(model="decoder", messages=[{"role": "user", "content": "Hi"}], max_tokens=8)
print(json.dumps(reply.choices[0].message.content))
"""


def output_of(*line, cwd):
    result = subprocess.run(list(map(str, line)), cwd=cwd, env=CLEAN, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("precast-*-cp310-abi3-*.whl")
    return path


@pytest.fixture
def last_commit():
    return f"git+{ROOT.as_uri()}"


def environment_with(folder, *packages):
    """Gives its folder of programs."""
    venv.create(folder / "venv", with_pip=True)
    output_of(folder / "venv" / "bin" / "pip", "install", *packages, cwd=folder)
    return folder / "venv" / "bin"


@pytest.mark.parametrize("source", ["wheel", "last_commit"])
def test_a_clean_environment_runs_a_model(tmp_path, source, request):
    programs = environment_with(tmp_path, request.getfixturevalue(source), "onnx", "onnxruntime")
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


def test_the_extras_generate_quantize_and_serve(tmp_path, wheel):
    programs, on_cpu = environment_with(tmp_path, f"{wheel}[generate]"), ["--device=cpu", "--cache-dir=cache"]
    assert not {"torch", "ray", "onnx"} & set(output_of(programs / "pip", "list", cwd=tmp_path).split())

    save_tokenizer(Decoder().save(tmp_path / "decoder"))
    with precast.Generator(tmp_path / "decoder", device="cpu", cache_mode="off") as generator:
        expected = generator.generate([{"role": "user", "content": "Hi"}], max_new_tokens=8)[0].text
    flags = ["--chat", "--prompt=Hi", "--max-new-tokens=8", *on_cpu]
    assert output_of(programs / "precast", "generate", "decoder", *flags, cwd=tmp_path) == expected + "\n"

    onnx.save(make_model("g (float[N,64] x) => (y) { y = MatMul(x, w) }", w=random(64, 64)), tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", x=random(8, 64))
    flags = ["--to=int8", "--samples=sample.npz", "--output=int8.onnx", *on_cpu]
    output_of(programs / "precast", "quantize", "model.onnx", *flags, cwd=tmp_path)
    assert "int8 x int8" in output_of(programs / "precast", "explain", "int8.onnx", *on_cpu, cwd=tmp_path)

    output_of(programs / "pip", "install", f"{wheel}[serve]", "openai", cwd=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [programs / "precast", "serve", "decoder", f"--port={port}", "--json", *on_cpu]
    with subprocess.Popen(line, cwd=tmp_path, env=CLEAN, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(next(text for text in server.stdout if text.startswith("{")))["url"]
            assert json.loads(output_of(programs / "python", "-c", CHAT, url, cwd=tmp_path)) == expected
        finally:
            server.terminate()
    assert server.returncode == 0
