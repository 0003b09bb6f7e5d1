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
TEMPLATE_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
# In a byte-level vocabulary a visible character of Latin-1 stands for itself, and the other bytes are from U+0100 on.
_UNSEEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTES_BY_LETTER = {chr(0x100 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(0x100)}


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


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Only the form for batches releases the GIL, which other requests need for their tokens."""
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _bytes_of(piece: str) -> bytes:
    """For a token that is no whole character: SentencePiece's <0xC3>, or letters that each stand for a byte."""
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(fallback[1])
    return bytes(map(BYTES_BY_LETTER.__getitem__, piece)) if set(piece) <= BYTES_BY_LETTER.keys() else piece.encode()


class Decoding:
    """One reply's text, as its tokens come. A character that spans tokens comes with its last."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        self._stream = self._stream_after(prompt)

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """Whether a token starts with a space depends on the last whole character before it."""
        ends = (list(tokens[-count:]) for count in range(1, 9))
        before = next((end for end in ends if self._tokenizer.decode(end)[-1:] not in ("", "\ufffd")), [])
        return DecodeStream(before, skip_special_tokens=True)

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str = self._stream.step(self._tokenizer, token) or ""
        except Exception:  # in SentencePiece's byte tokens, one that is no UTF-8 spoils those that have been shown
            text, self._stream = self.finish(), self._stream_after(self._held)
        if text:
            self._held.clear()
        return text

    def finish(self) -> str:
        return str(self._tokenizer.decode(self._held))


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        except Exception as error:
            raise InvalidModel(f"{folder / 'tokenizer.json'} is no tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        self._template_file = file if file.is_file() else None
        self._spellings: dict[int, bytes] = {}
        self._named_tokens = {
            name: token.get("content", "") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }

    def end_tokens(self) -> list[int]:
        token = self._tokenizer.token_to_id(self._named_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str) -> list[int]:
        return _encode(self._tokenizer, _checked(text), add_special_tokens=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def spell(self, token: int) -> bytes:
        """A token's text in UTF-8, as it stands inside a text. It may be part of a character."""
        if token not in self._spellings:
            # A decoder may drop the space that starts a text, so the token's second copy counts.
            text = self.decode([token, token])[len(alone := self.decode([token])) :]
            piece = self._tokenizer.id_to_token(token) or ""
            self._spellings[token] = _bytes_of(piece) if "\ufffd" in alone else text.encode()
        return self._spellings[token]

    def longest_token(self) -> int:
        """No token stands for more characters."""
        return max(map(len, self._tokenizer.get_vocab()))

    def start_decoding(self, prompt: Sequence[int]) -> Decoding:
        return Decoding(self._tokenizer, prompt)

    # Chats.

    @cached_property
    def _template(self) -> Template:
        try:
            file = self._template_file
            source = file.read_text("utf-8-sig") if file else self._config.get("chat_template")
            if isinstance(source, list):
                source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
            if source:
                return _compile(source)
        except (TemplateError, UnicodeError, TypeError, KeyError) as error:
            raise InvalidModel(f"the model's chat template is not valid: {error}") from None
        raise InvalidArgument("the model has no chat template, so its prompts are text and not messages")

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
        template, given = self._template, self._named_tokens | TEMPLATE_DEFAULTS
        try:
            text = _checked(template.render(given | self._marked({**variables, "messages": messages})))
        except Exception as error:  # a template is a program, and may fail on its input in any way
            raise InvalidArgument(f"the chat template refuses the messages: {error}") from None
        if MARK not in text:
            return _encode(self._tokenizer, text)
        tokens: list[int] = []
        for i, part in enumerate(self._control_tokens.split(text)):
            tokenizer = self._tokenizer if i % 2 else self._literal_tokenizer
            tokens += _encode(tokenizer, part.replace(MARK, ""))
        return tokens
