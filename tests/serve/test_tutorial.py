"""Follows docs/tutorial.md as its reader does, but for the installation, which tests/packages covers."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from servers import free_port
from support import BUILD, python
from test_manual import blocks, shell

# They differ between machines: what is measured, and the processor.
VARYING = re.compile(r"-?\d+\.\d+(?:e-\d+)?(?![.\d:])|\d+ cores, \S+|\d+ nodes in int8, \d+")


def assert_shown(shown, printed):
    """Each line is printed, in order. An ellipsis stands for any text."""
    lines = iter(printed.splitlines())
    for line in shown:
        parts = (re.escape(VARYING.sub("#", " ".join(part.split()))) for part in line.split("..."))
        pattern = re.compile(".*".join(parts))
        if line.strip(". "):
            assert any(pattern.fullmatch(VARYING.sub("#", " ".join(each.split()))) for each in lines), (line, printed)


@contextmanager
def in_the_foreground(typed):
    """Gives the line that says that it is ready."""
    with subprocess.Popen(["bash", "-c", f"exec {typed}"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stdout if line.startswith("serving"))
        finally:
            server.terminate()
    assert server.returncode == 0


def test_the_tutorial_leads_to_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(BUILD), str(Path(sys.executable).parent), os.environ["PATH"]]))
    for name, value in {"DEVICE": "cpu", "CACHE_DIR": tmp_path / "cache", "PYTHON": sys.executable}.items():
        monkeypatch.setenv(f"PRECAST_{name}", str(value))
    port, (installation, *steps) = free_port(), blocks("tutorial.md")
    assert "pip install" in installation[1]
    with ExitStack() as running:
        for language, text in steps:
            text = text.replace("8000", str(port))
            typed, *shown = text.removeprefix("$ ").splitlines()
            if language == "sh":
                shell(text)
            elif language == "python":
                assert python(text).split() == re.findall(r"(?m)^print\(.*# (\S+)$", text)
            elif typed.startswith("precast serve"):
                assert_shown(shown, running.enter_context(in_the_foreground(typed)))
            else:
                done = subprocess.run(typed, shell=True, capture_output=True, text=True, timeout=600, check=False)
                assert bool(done.returncode) == shown[0].startswith("precast: error"), done.stderr
                assert_shown(shown, done.stderr if done.returncode else done.stdout)
