"""The fixtures of tests/python."""

import runpy
from pathlib import Path

_fixtures = runpy.run_path(str(Path(__file__).resolve().parents[1] / "python" / "conftest.py"))
_private_environment, device, place = (_fixtures[name] for name in ("_private_environment", "device", "place"))
