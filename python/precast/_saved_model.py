"""What Precast writes to `SessionOptions.optimized_model_filepath`."""

import os
import tempfile
import warnings
from pathlib import Path

from .errors import FileError, Unsupported

_ONNX_START = b"\x08"  # the tag of the IR version, which no engine file starts with
_EXTERNAL_KEY = b"\n\x08location"  # as protobuf stores it in each tensor that has external data


def _write_with_external_data(source: Path, target: Path) -> None:
    try:
        import onnx
    except ImportError as error:
        raise Unsupported("optimized_model_filepath: to move external data, pip install onnx") from error
    onnx.save(onnx.load(source), target, format="protobuf", save_as_external_data=True, location=f"{target.name}.data")


def _move_into_place(written: Path, target: Path, source: str | bytes) -> None:
    """By a rename, since another process may have the old file mapped. No more users can read it than could before."""
    mode, group = written.stat().st_mode, written.stat().st_gid
    for other in target, *([Path(source)] if isinstance(source, str) else []):
        if other.exists() and not (old := other.stat()).st_mode & 0o004:
            mode &= (old.st_mode & 0o070 if old.st_gid == group else 0) | 0o700
    written.chmod(mode)
    written.replace(target)


def save_model(source: str | bytes, path: str | os.PathLike[str]) -> None:
    """Programs and ONNX Runtime's own tools go on to open this file, so it gets the model as it is."""
    target = Path(path)
    try:
        if isinstance(source, str) and target.exists() and target.samefile(source):
            return
        content = Path(source).read_bytes() if isinstance(source, str) else source
        if target.suffix == ".ort" or not content.startswith(_ONNX_START):
            warnings.warn(f"{target} is not written: Precast saves only an ONNX model, and as ONNX", stacklevel=4)
            return
        with tempfile.TemporaryDirectory(".tmp", target.name, target.parent) as folder:
            moves = isinstance(source, str) and not target.parent.samefile(Path(source).parent)
            if moves and _EXTERNAL_KEY in content:
                _write_with_external_data(Path(os.fsdecode(source)), Path(folder, target.name))
            else:
                Path(folder, target.name).write_bytes(content)
            for written in sorted(Path(folder).iterdir(), reverse=True):  # the data first
                _move_into_place(written, target.with_name(written.name), source)
    except OSError as error:
        raise FileError(f"cannot write {target}, the optimized_model_filepath: {error.strerror}") from error
