"""A language model's folder: its ONNX file, and what its configuration says about generating."""

import json
import math
import numbers
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FileError, InvalidArgument, InvalidModel, Unsupported

MODEL_FILES = tuple(
    f"{place}{name}.onnx"
    for name in ("model", "decoder_with_past_model", "decoder_model_merged")
    for place in ("", "onnx/")
)
SMALL_FILES = ("*.json", "*.jinja", "*_Dense/model.safetensors")  # the last of a sentence-transformers model
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
CONTEXT_KEYS = (
    "context_length",
    "max_position_embeddings",
    "n_positions",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
)
# These would change transformers' tokens, and the generator lacks them. Each has the value that asks for nothing.
LACKED_SETTINGS: dict[str, Any] = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "stop_strings": [],
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("top_h", "forced_eos_token_id", "exponential_decay_length_penalty", "watermarking_config")),
}
NEEDS_EXTRA = "text needs the packages of precast[generate]"
UNSTATED_CONTEXT = 2048
ENGINE_MAGIC = b"\x89PRECAST"


def is_engine_file(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(ENGINE_MAGIC)) == ENGINE_MAGIC


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _section(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = fields.get(name)
    return section if isinstance(section, dict) else {}


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is not there. A null counts as left out."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_without_nulls) if path.is_file() else {}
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
    rotary_switch: int | None  # the length past which the model has other rotary frequencies
    ignored: list[str]  # the lacked settings that it asks for

    def engine_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The given ones, and what makes the model a generator's."""
        if self.ignored:
            warnings.warn(f"the generator ignores the model's {', '.join(self.ignored)}", stacklevel=3)
        options = dict(given)
        length = options.pop("context_length", None)
        length = int(length) if isinstance(length, str) and length.isdecimal() else length
        if isinstance(length, numbers.Integral) and int(length) > (self.context_length or math.inf):
            raise InvalidArgument(f"context_length is {length}, but the model's own is {self.context_length}")
        if is_engine_file(self.model):
            return options | {"context_length": length} if length else options
        length = length or self.context_length or UNSTATED_CONTEXT
        if self.rotary_switch and isinstance(length, numbers.Integral) and int(length) > self.rotary_switch:
            length = self.rotary_switch
            message = f"the model changes its rotary frequencies past {length} tokens, so the context ends there"
            warnings.warn(message, stacklevel=3)
        return options | {"context_length": length}


def _find_model(folder: Path, model_file: str | os.PathLike[str] | None) -> Path | None:
    """`model_file` may be a path from the current folder too."""
    if model_file:
        files = [file for file in (folder / model_file, Path(model_file).absolute()) if file.is_file()]
        if files and not files[0].samefile(files[-1]):
            raise InvalidArgument(f"model_file may mean {files[0]} or {files[1]}; give the one as an absolute path")
        return files[0] if files else None
    named = str(_section(_section(read_json(folder / "genai_config.json"), "model"), "decoder").get("filename", ""))
    return next((folder / name for name in ([named] if named else MODEL_FILES) if (folder / name).is_file()), None)


def _no_model(model: str | os.PathLike[str], wanted: str | os.PathLike[str] | None, files: Iterable[str]) -> FileError:
    if others := sorted(file for file in files if file.endswith(".onnx")):
        return FileError(f"{model} has no {wanted or MODEL_FILES[0]}; model_file picks one of {', '.join(others[:20])}")
    command = shlex.join(["optimum-cli", "export", "onnx", "--model", os.fspath(model), "FOLDER"])
    return FileError(f"{model} has no {wanted or 'ONNX file'}; export one, for example with: {command}")


def _download(name: str, model_file: str | os.PathLike[str] | None) -> Path:
    """Takes the small files and one model, since a repository may hold many."""
    try:
        from huggingface_hub import list_repo_files, snapshot_download
    except ImportError as error:
        raise FileError(f"there is no folder {name}, and the Hugging Face Hub needs precast[generate]") from error
    try:
        files = list_repo_files(name)
    except Exception:  # the cache may have it; if not, the download says why the Hub cannot be asked
        files = []
    candidates = [os.fspath(model_file)] if model_file else MODEL_FILES
    wanted = [file for file in candidates if file in files][:1]
    if files and not wanted and not (model_file and os.path.isfile(model_file)):
        raise _no_model(name, model_file, files)
    try:
        patterns = [*SMALL_FILES, *(f"{file}*" for file in wanted)]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise FileError(f"{name} is no folder here, and the Hugging Face Hub does not give it: {error}") from error


def locate(model: str | os.PathLike[str], model_file: str | os.PathLike[str] | None) -> tuple[Path, Path]:
    path = Path(model).expanduser()
    if path.is_file():
        if model_file:
            raise InvalidArgument(f"model_file picks a file of a folder, but {path} is a file itself")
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
        near = (file for depth in range(3) for file in path.glob("*/" * depth + "*.onnx"))
        raise _no_model(model, model_file, (str(file.relative_to(path)) for file in near))
    # A repository may have a folder of the builder's for each device and precision.
    return found.parent if (found.parent / "genai_config.json").is_file() else path, found


def _checked(path: Path, name: str, value: Any, *kinds: type) -> Any:
    """A whole number may have been written with a point."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if type(value) not in kinds:
        raise InvalidModel(f"the configuration in {path} has {json.dumps(value)} for {name}, which is not valid")
    return value


def _sampling(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    draws = _checked(path, "do_sample", settings.get("do_sample", False), bool, int)
    names = ["repetition_penalty", *(["temperature", "top_k", "top_p"] if draws else [])]
    sampling = {name: _checked(path, name, settings[name], int, float) for name in names if name in settings}
    # Configurations that were made for servers turn top-k off with -1.
    return {"temperature": 1.0 if draws else 0.0} | sampling | {"top_k": max(sampling.get("top_k", 0), 0)}


def _rotary_switch(path: Path, settings: Mapping[str, Any]) -> int | None:
    """Only the configuration may tell, since an export by tracing keeps just the frequencies for short sequences."""
    rotary = {**settings, **_section(settings, "rope_scaling"), **_section(settings, "rope_parameters")}
    key = "original_max_position_embeddings"
    return _checked(path, key, rotary[key], int) if "long_factor" in rotary and key in rotary else None


def open_folder(model: str | os.PathLike[str], model_file: str | os.PathLike[str] | None) -> Folder:
    """`model` is a folder, a file in one, or a repository of the Hugging Face Hub."""
    path, found = locate(model, model_file)
    genai, config = read_json(path / "genai_config.json"), read_json(path / "config.json")
    if config.get("is_encoder_decoder"):
        raise Unsupported(f"{model} has an encoder and a decoder, but the generator takes a decoder alone")
    settings = config | _section(config, "text_config") | read_json(path / "generation_config.json")
    settings |= _section(genai, "search") | _section(genai, "model")
    lengths = (_checked(path, key, settings[key], int) for key in CONTEXT_KEYS if key in settings)
    given = settings.get("eos_token_id", [])
    ends = [_checked(path, "eos_token_id", token, int) for token in (given if isinstance(given, list) else [given])]
    context = next((length for length in lengths if length > 0), None)
    # A model that was trained with a vocabulary of its own may still have its family's default.
    words = _checked(path, "vocab_size", settings.get("vocab_size", 2**31), int)
    ends = [token for token in ends if 0 <= token < words]
    ignored = [name for name, nothing in LACKED_SETTINGS.items() if settings.get(name, nothing) != nothing]
    return Folder(path, found, context, ends, _sampling(path, settings), _rotary_switch(path, settings), ignored)
