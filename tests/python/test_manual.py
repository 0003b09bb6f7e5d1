"""Runs what the manual's pages on deployment, ranges, formats and Python show."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT, command, python


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.fixture
def folder(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRECAST_DEVICE", "cpu")
    subprocess.run([sys.executable, ROOT / "examples" / "make_model.py", "model.onnx"], check=True)
    return tmp_path


@pytest.mark.parametrize("page", ["deployment.md", "ranges.md"])
def test_commands(folder, page):
    for line in filter(None, "".join(blocks(page, "sh")).splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "precast"
        assert "warning" not in command(*arguments).stderr


def test_python(folder):
    assert python("".join(blocks("python.md", "python"))).startswith("cpu [4, 10]")


def test_formats(tmp_path, cache_dir):
    for name, text in zip(("timings.json", "ranges.json"), blocks("formats.md", "json"), strict=True):
        (tmp_path / name).write_text(text)
    assert json.loads(command("cache", "merge-timings", tmp_path / "timings.json", "--json").stdout)["added"] == 1
    assert "7 runs recorded" in command("ranges", "show", tmp_path / "ranges.json").stdout
