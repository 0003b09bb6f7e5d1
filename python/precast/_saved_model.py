"""What Precast writes to `SessionOptions.optimized_model_filepath`."""

import os
import warnings
from pathlib import Path

from .errors import FileError, Unsupported

_ONNX_START = b"\x08"  # the tag of the IR version, which no engine file starts with
_EXTERNAL_KEY = b"\n\x08location"  # as protobuf stores it in each tensor that has external data


def _save_with_external_data(source: Path, target: Path) -> None:
    try:
        import onnx
    except ImportError as error:
        raise Unsupported("optimized_model_filepath: to move external data, pip install onnx") from error
    model = onnx.load(source)
    data = target.with_name(f"{target.name}.data")
    data.unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, target, format="protobuf", save_as_external_data=True, location=data.name)


def save_model(source: str | bytes, path: str | os.PathLike[str]) -> None:
    """Programs and ONNX Runtime's own tools go on to open this file, so it gets the model as it is."""
    target = Path(path)
    try:
        if isinstance(source, str) and target.exists() and target.samefile(source):
            return
        content = Path(source).read_bytes() if isinstance(source, str) else source
        if target.suffix == ".ort" or not content.startswith(_ONNX_START):
            warnings.warn(f"{target} is not written: Precast saves only an ONNX model, and as ONNX", stacklevel=4)
        elif isinstance(source, str) and _EXTERNAL_KEY in content and not target.parent.samefile(Path(source).parent):
            _save_with_external_data(Path(source), target)
        else:
            # Another process may have the old file mapped.
            partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
            partial.write_bytes(content)
            partial.replace(target)
    except OSError as error:
        raise FileError(f"cannot write {target}, the optimized_model_filepath: {error.strerror}") from error
