"""Between text and tokens: a model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ..errors import InvalidArgument, InvalidModel
from .folder import TEMPLATE_FILES, read_json
from .template import ChatTemplate, Messages
from .tools import ChatTokens, Toolbox, demanded, schemas_of, with_parsed_arguments

# A noncharacter, which no text should hold. It keeps a message's words apart from the template's control tokens.
MARK = "\U0010ffff"
# In a byte-level vocabulary a visible character of Latin-1 stands for itself, and the other bytes are from U+0100 on.
_UNSEEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTES_BY_LETTER = {chr(0x100 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(0x100)}


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidArgument("the prompt is not valid Unicode") from None
    return text


def _checked_message(message: Any) -> Mapping[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgument("each message must be a mapping with a 'role' and a 'content'")
    # Templates take the presence of 'tool_calls' as a use of it.
    calls, rest = message.get("tool_calls"), {name: value for name, value in message.items() if name != "tool_calls"}
    if calls and not isinstance(calls, (list, tuple)):
        raise InvalidArgument("a message's 'tool_calls' must be a list")
    return rest | {"tool_calls": list(map(with_parsed_arguments, calls))} if calls else rest


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InvalidModel(f"the chat template {file} is not UTF-8: {error}") from None


def _template_sources(folder: Path, given: Path | None, configured: Any) -> dict[str, str]:
    """By name. As in transformers, files take the place of the configuration's."""
    own = {name: folder / file for name, file in TEMPLATE_FILES.items() if (folder / file).is_file()}
    if files := {"default": given} if given else own:
        return {name: _read_template(file) for name, file in files.items()}
    entries = configured if isinstance(configured, list) else [{"name": "default", "template": configured}]
    if not all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in entries):
        raise InvalidModel(f"the 'chat_template' in {folder} is neither a text nor a list of named templates")
    return {name: entry["template"] for entry in entries for name in TEMPLATE_FILES if entry.get("name") == name}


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

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], markers: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self._markers = markers  # the only control tokens that are shown
        self._held: list[int] = []
        self._stream = self._stream_after(prompt)

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """Whether a token starts with a space depends on the last whole character before it."""
        ends = (list(tokens[-count:]) for count in range(1, 9))
        before = next((end for end in ends if self._tokenizer.decode(end)[-1:] not in ("", "\ufffd")), [])
        return DecodeStream(before, skip_special_tokens=True)

    def add(self, token: int) -> str:
        if token in self._markers:
            return self._markers[token]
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
    def __init__(self, folder: Path, template: Path | None = None) -> None:
        try:
            self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        except Exception as error:
            raise InvalidModel(f"{folder / 'tokenizer.json'} is no tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._spellings: dict[int, bytes] = {}
        self._named_tokens = {
            name: token.get("content", "") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }
        self._read_templates = partial(_template_sources, folder, template, config.get("chat_template", []))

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

    def start_decoding(self, prompt: Sequence[int], sought: Sequence[str] = ()) -> Decoding:
        """A control token is shown only if it is part of a text that is `sought` in the reply."""
        words = (word for text in sought for word in self._control_tokens.findall(text))
        return Decoding(self._tokenizer, prompt, {self._control_ids[word]: word for word in words})

    # Chats.

    def _template(self, has_tools: bool) -> ChatTemplate:
        template = self.templates.get("tool_use" if has_tools else "default") or self.templates.get("default")
        if not template:
            raise InvalidArgument("the model has no chat template, so its prompts are text and not messages")
        return template

    @cached_property
    def templates(self) -> dict[str, ChatTemplate]:
        """They are read at the first chat, so that a damaged one leaves the model its plain prompts."""
        sources = self._read_templates()
        return {name: ChatTemplate(source, self._named_tokens) for name, source in sources.items() if source}

    @cached_property
    def _control_ids(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        words = sorted(self._control_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, words)) or '(?!)'})")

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

    def toolbox(self, tools: Any, choice: Any = "auto", is_parallel: bool = True) -> Toolbox | None:
        """None where the model is to hear of no tools."""
        schemas = schemas_of(tools)
        names = demanded(choice, list(schemas))
        if not tools or choice == "none":
            return None
        return Toolbox(self._template(has_tools=True).call_format, tools, schemas, names, is_parallel)

    def render_chat(self, messages: Messages, variables: Mapping[str, Any], toolbox: Toolbox | None = None) -> str:
        """The text for `encode_rendered`."""
        variables = {**variables, "tools": toolbox.tools} if toolbox else variables
        template = self._template(has_tools=bool(variables.get("tools")))
        try:
            text = template.render(self._marked(list(map(_checked_message, messages))), self._marked(variables))
        except RecursionError:
            raise InvalidArgument("the messages or the tools are nested too deeply") from None
        if toolbox and toolbox.start:  # a call cannot stand in the thoughts that some templates open
            text += "\n</think>\n\n" * text.rstrip().endswith("<think>") + toolbox.start
        return _checked(text)

    def encode_rendered(self, text: str, toolbox: Toolbox | None = None) -> ChatTokens:
        """A control token that a message spells out stays text, so no message can end its own turn."""
        tokens = ChatTokens()
        tokens.toolbox = toolbox
        if MARK not in text:
            tokens += _encode(self._tokenizer, text)
            return tokens
        for i, part in enumerate(self._control_tokens.split(text)):
            tokenizer = self._tokenizer if i % 2 else self._literal_tokenizer
            tokens += _encode(tokenizer, part.replace(MARK, ""))
        return tokens

    def encode_chat(
        self, messages: Messages, variables: Mapping[str, Any], toolbox: Toolbox | None = None
    ) -> ChatTokens:
        return self.encode_rendered(self.render_chat(messages, variables, toolbox), toolbox)
