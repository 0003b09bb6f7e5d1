"""Checks that every #include keeps to the table of layers in docs/architecture.md, and that no folder is crowded."""

import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLIENTS = ("cli", "python", "integrations", "bench", "examples")
MOST_FILES = 20
LISTS = ("src/ops", "src/build/passes", "src/backend/cpu")  # a file for each entry, so they may grow


def read_layers() -> dict[str, set[str]]:
    """What each folder of src/ may include: itself, those that its row names, and whatever they may."""
    allowed: dict[str, set[str]] = {}
    for folder, names in re.findall(
        r"^\| `src/(\w+)` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.M
    ):
        allowed[folder] = {folder}.union(*(allowed[name] for name in re.findall(r"\w+", names)))
    return allowed


def faults_in(path: Path, layers: dict[str, set[str]]) -> list[str]:
    parts, text = path.relative_to(ROOT).parts, path.read_text()
    allowed = layers[parts[1]] if parts[0] == "src" else set()
    faults = [
        name for name in re.findall(r'#include "(\w+/[^"]+)"', text) if name.split("/")[0] in layers.keys() - allowed
    ]
    if parts[:3] != ("src", "backend", "cuda"):
        faults += re.findall(r'#include [<"]((?:backend/cuda/|cuda|cublas|cudnn|nvrtc)[^>"]*)', text)
    return [f"{'/'.join(parts)}: may not include {name}" for name in faults]


def crowded(paths: list[Path]) -> list[str]:
    counts = Counter(path.parent.relative_to(ROOT).as_posix() for path in paths if path.suffix == ".c")
    return [
        f"{folder}: has {count} C files, and the limit is {MOST_FILES}"
        for folder, count in counts.items()
        if count > MOST_FILES and folder not in LISTS
    ]


def main() -> int:
    layers = read_layers()
    paths = sorted(path for folder in ("src", *CLIENTS) for path in (ROOT / folder).rglob("*.[ch]"))
    faults = [fault for path in paths for fault in faults_in(path, layers)] + crowded(paths)
    print("\n".join(faults) or f"{len(paths)} files keep to their layers")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
