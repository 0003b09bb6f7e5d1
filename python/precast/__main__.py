"""The `precast` command of a wheel, and `python -m precast`: hands over to the program in C."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    installed, built = package / "bin" / "precast", package.parents[1] / "precast"
    os.environ.setdefault("PRECAST_PYTHON", sys.executable)
    os.execv(installed if installed.exists() else built, ["precast", *sys.argv[1:]])


if __name__ == "__main__":
    main()
