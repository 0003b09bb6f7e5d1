"""Between text and tokens: a model's tokenizer and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ..errors import InvalidArgument, InvalidModel
from .folder import read_json

# A noncharacter, which no text should hold. It keeps a message's words apart from the template's control tokens.
MARK = "\U0010ffff"


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _compile(source: str) -> Template:
    """With what templates on the Hub expect. Their `generation` blocks only mark text for training."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument("the prompt is not valid Unicode") from None
    return text


class Decoding:
    """One reply's text, as its tokens come. A character that spans tokens comes with its last."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        # Whether the first token starts with a space depends on what is before it.
        before = list(prompt[-4:])
        self._stream = DecodeStream([] if "\ufffd" in tokenizer.decode(before) else before, skip_special_tokens=True)
        self._tokenizer = tokenizer
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text: str = self._stream.step(self._tokenizer, token) or ""
        if text:
            self._held.clear()
        return text

    def finish(self) -> str:
        return str(self._tokenizer.decode(self._held))


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:
            raise InvalidModel(f"{folder / 'tokenizer.json'} is no tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }

    def end_tokens(self) -> list[int]:
        token = self._tokenizer.token_to_id(self._named_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(_checked(text)).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def start_decoding(self, prompt: Sequence[int]) -> Decoding:
        return Decoding(self._tokenizer, prompt)

    # Chats.

    @cached_property
    def _template(self) -> Template:
        file = self._folder / "chat_template.jinja"
        source = file.read_text("utf-8-sig") if file.is_file() else self._config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise InvalidArgument("the model has no chat template, so its prompts are text and not messages")
        return _compile(source)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        words = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        return re.compile(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_tokens.sub(lambda found: found[0][0] + MARK + found[0][1:], value.replace(MARK, ""))
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, (list, tuple)) else value

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """A control token that a message spells out stays text, so no message can end its own turn."""
        if not all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in messages):
            raise InvalidArgument("each message must be a mapping with a 'role' and a 'content'")
        given = self._named_tokens | {"add_generation_prompt": True} | self._marked({**variables, "messages": messages})
        try:
            text = _checked(self._template.render(given))
        except (TemplateError, TypeError) as error:
            raise InvalidArgument(f"the chat template refuses the messages: {error}") from None
        if MARK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        tokens: list[int] = []
        for i, part in enumerate(self._control_tokens.split(text)):
            tokenizer = self._tokenizer if i % 2 else self._literal_tokenizer
            tokens += tokenizer.encode(part.replace(MARK, ""), add_special_tokens=False).ids
        return tokens
