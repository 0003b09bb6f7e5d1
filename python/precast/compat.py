"""Runs a program that imports `onnxruntime` on Precast, with no other change.

python -m precast.compat script.py [ARGUMENT...]
python -m precast.compat -m module [ARGUMENT...]

Or call `install()` before the program's imports.
"""

import os
import runpy
import sys
from pathlib import Path

_SHIM = str(Path(__file__).with_name("_shim"))


def install() -> None:
    """Makes `import onnxruntime` give Precast, here and in the workers that `multiprocessing` starts."""
    loaded = sys.modules.get("onnxruntime")
    if loaded is not None and not str(getattr(loaded, "__file__", "")).startswith(_SHIM):
        raise RuntimeError("onnxruntime is already imported; call precast.compat.install() before anything imports it")
    if _SHIM in sys.path:
        sys.path.remove(_SHIM)
    sys.path.insert(0, _SHIM)


def _main(arguments: list[str]) -> None:
    as_module = arguments[:1] == ["-m"]
    if len(arguments) < 1 + as_module or (arguments[0].startswith("-") and not as_module):
        wants_help = arguments[:1] in (["-h"], ["--help"])
        print(__doc__, file=sys.stdout if wants_help else sys.stderr)
        sys.exit(0 if wants_help else 2)
    sys.argv = arguments[as_module:]
    if not as_module:
        if not os.path.exists(sys.argv[0]):
            sys.exit(f"precast.compat: there is no script {sys.argv[0]}")
        # As Python does for a script, in place of the current folder.
        if sys.path[0] == os.getcwd():
            del sys.path[0]
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    install()
    # Any Python that the program starts gets Precast too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SHIM, os.environ.get("PYTHONPATH")]))
    if as_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
