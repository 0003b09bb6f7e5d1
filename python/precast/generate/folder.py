"""A language model's folder: its ONNX file, and what its configuration says about generating."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FileError, InvalidModel

MODEL_FILES = ("model.onnx", "onnx/model.onnx", "decoder_with_past_model.onnx", "onnx/decoder_with_past_model.onnx")
CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
NEEDS_EXTRA = "text needs the packages of precast[generate]"


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is not there."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InvalidModel(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidModel(f"{path} does not hold a JSON object")
    return content


@dataclass
class Folder:
    path: Path
    model: Path
    context_length: int | None
    end_tokens: list[int]
    sampling: dict[str, Any]  # the model's own defaults


def _find_model(folder: Path, model_file: str | os.PathLike[str] | None) -> Path | None:
    named = model_file or read_json(folder / "genai_config.json").get("model", {}).get("decoder", {}).get("filename")
    return next((folder / name for name in ([named] if named else MODEL_FILES) if (folder / name).is_file()), None)


def _download(name: str, model_file: str | os.PathLike[str] | None) -> Path:
    """Takes the small files and one model, since a repository may hold many."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise FileError(f"there is no folder {name}, and the Hugging Face Hub needs precast[generate]") from error
    for candidate in [os.fspath(model_file)] if model_file else MODEL_FILES:
        try:
            folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", f"{candidate}*"]))
        except Exception as error:
            raise FileError(f"{name} is no folder here, and the Hugging Face Hub does not give it: {error}") from error
        if _find_model(folder, model_file):
            break
    return folder


def _locate(model: str | os.PathLike[str], model_file: str | os.PathLike[str] | None) -> tuple[Path, Path]:
    path = Path(model).expanduser()
    if path.is_file():
        return path.parent.parent if path.parent.name == "onnx" else path.parent, path
    if not path.is_dir():
        if (
            not isinstance(model, str)
            or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)
            or path.suffix in (".onnx", ".precast")
        ):
            raise FileError(f"there is no file or folder {path}")
        path = _download(model, model_file)
    found = _find_model(path, model_file)
    if not found:
        raise FileError(
            f"{model} has no {model_file or ' or '.join(MODEL_FILES)}; ONNX Runtime GenAI's builder or Optimum "
            "exports one, and model_file names another"
        )
    return path, found


def open_folder(model: str | os.PathLike[str], model_file: str | os.PathLike[str] | None) -> Folder:
    """`model` is a folder, a file in one, or a repository of the Hugging Face Hub."""
    path, found = _locate(model, model_file)
    genai, config = read_json(path / "genai_config.json"), read_json(path / "config.json")
    settings = config | config.get("text_config", {}) | read_json(path / "generation_config.json")
    settings |= genai.get("search", {}) | genai.get("model", {})
    ends = settings.get("eos_token_id")
    names = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if settings.get("do_sample") else [])]
    sampling = {"temperature": 1.0 if settings.get("do_sample") else 0.0}
    return Folder(
        path,
        found,
        next((settings[key] for key in CONTEXT_KEYS if settings.get(key)), None),
        [ends] if isinstance(ends, int) else list(ends or []),
        sampling | {name: settings[name] for name in names if settings.get(name) is not None},
    )
