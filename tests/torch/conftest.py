"""The fixtures and helpers of tests/python, and the benchmark's modules."""

import runpy
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(_ROOT / "tests" / "python"), str(_ROOT / "bench")]
_fixtures = runpy.run_path(str(_ROOT / "tests" / "python" / "conftest.py"))
_private_environment, device = _fixtures["_private_environment"], _fixtures["device"]
cache_dir, gpu, log = _fixtures["cache_dir"], _fixtures["gpu"], _fixtures["log"]
