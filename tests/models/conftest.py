"""The fixtures and helpers of tests/python."""

import runpy
import sys
from pathlib import Path

_FOLDER = Path(__file__).resolve().parents[1] / "python"
sys.path.append(str(_FOLDER))
_fixtures = runpy.run_path(str(_FOLDER / "conftest.py"))
_private_environment, device = _fixtures["_private_environment"], _fixtures["device"]
