"""Reads a sentence-transformers folder: how text becomes tokens, and how the encoder's output becomes one vector."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Each takes one text's [tokens, width]. They are in the order in which sentence-transformers joins them.
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}
# Older folders have a flag for each, named "pooling_mode_" and this.
_POOLING_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_NO_LIMIT = 1 << 20  # a tokenizer that knows no length states a huge one


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array | float
    tanh: bool

    def __call__(self, vectors: Array) -> Array:
        result: Array = vectors @ self.weight.T + self.bias
        return np.tanh(result) if self.tanh else result


def normalize(vectors: Array) -> Array:
    result: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return result


@dataclass(frozen=True)
class Recipe:
    """All of the folder but its encoder. It travels to each replica."""

    tokenizer: str  # as JSON, set to cut a text at the model's length
    prompt: str  # goes before each text
    lower_case: bool
    poolings: tuple[str, ...]
    layers: tuple[Callable[[Array], Array], ...]  # after the pooling
    width: int | None  # to which the vectors are cut at last

    @property
    def is_normalized(self) -> bool:
        return self.layers[-1:] == (normalize,)

    def embed(self, tokens: Array) -> Array:
        """One text's vector, from the encoder's [tokens, width] with no padding."""
        vector = np.concatenate([_POOLINGS[name](tokens.astype(np.float32)) for name in self.poolings])
        for layer in self.layers:
            vector = layer(vector)
        return vector[: self.width].astype(np.float32)


def is_sentence_folder(path: Path) -> bool:
    return (path / "modules.json").is_file()


def _read_json(path: Path, needed: bool = False) -> Any:
    try:
        return json.loads(path.read_bytes()) if needed or path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _switch(config: dict[str, Any], name: str, default: bool = False) -> bool:
    value = config.get(name, default)
    if value not in (None, False, True):
        raise ValueError(f"its {name} is {json.dumps(value)}, and must be true or false")
    return bool(value)


def _count(config: dict[str, Any], name: str) -> int | None:
    value = config.get(name)
    if value is not None and (type(value) not in (int, float) or value % 1 or value < 0):
        raise ValueError(f"its {name} is {json.dumps(value)}, and must be a whole number, not negative")
    return int(value) if value else None


def _read_poolings(config: dict[str, Any]) -> tuple[str, ...]:
    flags = zip(_POOLINGS, _POOLING_FLAGS, strict=True)
    flagged = [name for name, flag in flags if _switch(config, f"pooling_mode_{flag}")]
    names = config.get("pooling_mode") or flagged or "mean"
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in _POOLINGS]:
        raise ValueError(f"its pooling '{unknown[0]}' is not one of {', '.join(_POOLINGS)}")
    return tuple(names)


def _read_dense(folder: Path) -> Dense:
    from safetensors.numpy import load

    config = _read_json(folder / "config.json", needed=True)
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity") or _switch(config, "use_residual"):
        raise ValueError(f"its module {folder.name} is more than a linear layer with Tanh or no activation")
    weights = load((folder / "model.safetensors").read_bytes())
    return Dense(weights["linear.weight"], weights.get("linear.bias", 0.0), activation == "Tanh")


def _read_tokenizer(folder: Path, longest: int | None) -> str:
    from tokenizers import Tokenizer

    text = (folder / "tokenizer.json").read_text("utf-8-sig")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises the bare class
        raise ValueError(f"{folder / 'tokenizer.json'}: {error}") from None
    settings = _read_json(folder / "tokenizer_config.json")
    limits = (settings.get("model_max_length"), _read_json(folder / "config.json").get("max_position_embeddings"))
    longest = longest or min([_NO_LIMIT, *(int(limit) for limit in limits if limit and limit > 0)])
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest, direction=settings.get("truncation_side", "right"))
    return str(tokenizer.to_str())


def _read_recipe(folder: Path) -> Recipe:
    modules = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in _read_json(folder / "modules.json")]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise ValueError(f"its modules are {', '.join(kinds)}, not Transformer and Pooling, then Dense or Normalize")
    encoder = _read_json(modules[0][1] / "sentence_bert_config.json")
    pooling = _read_json(modules[1][1] / "config.json", needed=True)
    whole = _read_json(folder / "config_sentence_transformers.json")
    prompt = whole["prompts"][whole["default_prompt_name"]] if whole.get("default_prompt_name") else ""
    if prompt and not _switch(pooling, "include_prompt", True):
        raise ValueError("it leaves its default prompt out of the pooling, which Precast does not do")
    return Recipe(
        _read_tokenizer(modules[0][1], _count(encoder, "max_seq_length")),
        prompt,
        _switch(encoder, "do_lower_case"),
        _read_poolings(pooling),
        tuple(_read_dense(path) if kind == "Dense" else normalize for kind, path in modules[2:]),
        _count(whole, "truncate_dim"),
    )


def read_recipe(folder: Path) -> Recipe:
    """Raises OSError or ValueError."""
    try:
        return _read_recipe(folder)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder}: its settings are not as sentence-transformers writes them: {error!r}") from None
    except ValueError as error:
        raise ValueError(f"cannot serve {folder}: {error}") from None
