"""The `device` fixture of tests/python."""

import runpy
from pathlib import Path

device = runpy.run_path(str(Path(__file__).resolve().parents[1] / "python" / "conftest.py"))["device"]
