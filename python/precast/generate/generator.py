"""A language model that serves many requests at once."""

import dataclasses
import os
import queue
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .. import _native
from .._engines import WeightSource
from ..errors import FileError, InvalidArgument
from ..session import InferenceSession, NodeArg
from .dispatch import Dispatcher
from .folder import NEEDS_EXTRA, open_folder
from .request import Listener, Reply, Request, Settings, checked_integer
from .tools import ChatTokens

if TYPE_CHECKING:
    from .text import Vocabulary

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def _as_list(prompts: Any) -> list[Prompt]:
    """A lone prompt counts as a list of one."""
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        return [cast(Prompt, prompts)]
    items = list(prompts)
    return [items] if items and isinstance(items[0], (Mapping, int, np.integer)) else items


class Generator:
    """Generates from an ONNX decoder, for any number of threads at once. All building happens here.

    `model` is a folder with the decoder and its tokenizer, a file in one, or a repository of the Hugging Face Hub.
    `model_file` picks among a folder's models, and may be an engine file. `chat_template` is a Jinja file in place of
    the model's own. Further keywords are Precast's options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        model_file: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        context_length: int | None = None,
        max_sequences: int = 0,
        max_step_tokens: int = 0,
        cache_tokens: int = 0,
        **options: Any,
    ) -> None:
        sizes = {"max_sequences": max_sequences, "max_step_tokens": max_step_tokens, "cache_tokens": cache_tokens}
        sizes = {name: checked_integer(name, size, 0) for name, size in sizes.items()}
        self._folder = folder = open_folder(model, model_file)
        self._has_tokenizer = (folder.path / "tokenizer.json").is_file()
        self._template = Path(chat_template).absolute() if chat_template else None
        if self._template and not os.path.isfile(self._template):
            raise FileError(f"chat_template names a Jinja file, but there is no file {chat_template!s:.200}")
        options = folder.engine_options(options | {"context_length": context_length})
        self._session = InferenceSession(folder.model, **options)
        native = _native.create_generator(self._session._pool.engine, *sizes.values())
        self.context_length: int = native.counters()["context_length"]
        if self.context_length > (folder.rotary_switch or self.context_length):
            raise InvalidArgument(
                f"the engine has a context of {self.context_length}, but the model changes its rotary frequencies past "
                f"{folder.rotary_switch} tokens; build it with that context_length"
            )
        self._open_dispatcher: Dispatcher | None = Dispatcher(native)
        self._finalizer = weakref.finalize(self, self._open_dispatcher.close)

    def close(self) -> None:
        """Cancels the requests that are left, and frees the cache."""
        self._finalizer()
        self._open_dispatcher = None

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _dispatcher(self) -> Dispatcher:
        if not self._open_dispatcher:
            raise InvalidArgument("the generator is closed")
        return self._open_dispatcher

    # Text.

    @property
    def has_tokenizer(self) -> bool:
        return self._has_tokenizer

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        """The tokenizer, with `encode(text)` and `decode(tokens)`."""
        if not self.has_tokenizer:
            raise FileError(f"{self._folder.path} has no tokenizer.json, so the model takes and gives only token ids")
        try:
            from .text import Vocabulary
        except ImportError as error:
            raise ImportError(f"{NEEDS_EXTRA}: {error}") from error
        return Vocabulary(self._folder.path, self._template)

    @property
    def end_tokens(self) -> list[int]:
        """The model's own."""
        return list(self._folder.end_tokens or (self.vocabulary.end_tokens() if self.has_tokenizer else []))

    def _tokens_of(self, prompt: Prompt, settings: Settings) -> Sequence[int]:
        if not isinstance(prompt, (str, list, tuple, np.ndarray)):
            raise InvalidArgument(
                f"a prompt is text, a list of messages or a list of token ids, not a {type(prompt).__name__}"
            )
        items: Any = prompt
        if len(items) > 0 and isinstance(items[0], Mapping):
            toolbox = self.vocabulary.toolbox(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
            return self.vocabulary.encode_chat(items, settings.template_variables, toolbox)
        if settings.tools:
            raise InvalidArgument("tools go through the chat template, so the prompt must be a list of messages")
        if isinstance(prompt, str):
            return self.vocabulary.encode(prompt)
        return prompt if isinstance(prompt, ChatTokens) else list(items)

    def _request(self, prompt: Sequence[int], settings: Settings, listener: Listener | None) -> Request:
        toolbox = prompt.toolbox if isinstance(prompt, ChatTokens) else None
        sought = settings.stop_strings() + ([toolbox.form.sample] if toolbox else [])
        decoding = self.vocabulary.start_decoding(prompt, sought) if self.has_tokenizer or sought else None
        request = Request(prompt, settings, decoding, toolbox, listener)
        request._generator = self
        return request

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        names = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in given if name not in names]:
            raise InvalidArgument(f"there is no setting '{unknown[0]}'; there are {', '.join(names)}")
        chosen = {name: value for name, value in given.items() if value is not None}
        if chosen.get("top_k") or chosen.get("top_p", 1) != 1:  # these ask for draws, from a greedy model too
            chosen.setdefault("temperature", self._folder.sampling["temperature"] or 1.0)
        merged: dict[str, Any] = self._folder.sampling | {"end_tokens": self.end_tokens} | chosen
        return Settings(**merged)

    # Generating.

    def submit(
        self, prompts: Iterable[Prompt] | Prompt, listener: Listener | None = None, **settings: Any
    ) -> list[Request]:
        """Starts a request for each prompt, and returns at once. If one is invalid, none starts."""
        chosen = self._settings(settings)
        tokens = [self._tokens_of(prompt, chosen) for prompt in _as_list(prompts)]
        for_library = [chosen.for_library(prompt) for prompt in tokens]
        requests = [self._request(prompt, chosen, listener) for prompt in tokens]
        self._dispatcher.add(requests, for_library)
        return requests

    def generate(self, prompts: Iterable[Prompt] | Prompt, **settings: Any) -> list[Reply]:
        """A reply for each prompt, which is text, messages or token ids. A lone prompt counts as a list of one."""
        requests = self.submit(prompts, **settings)
        try:
            return [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[str]:
        """The reply's text, piece by piece. Dropping or closing the iterator ends the request."""
        pieces: queue.SimpleQueue[tuple[str, str | None]] = queue.SimpleQueue()
        if settings.get("tools"):
            raise InvalidArgument("a stream has only text; for calls of tools, use submit with a listener")
        self.vocabulary  # noqa: B018 (a missing tokenizer is reported now)
        (request,) = self.submit([prompt], lambda own, text: pieces.put((text, own.reply.finish_reason)), **settings)
        iterator = self._pieces(request, pieces)
        weakref.finalize(iterator, request.cancel)
        return iterator

    def _pieces(self, request: Request, pieces: "queue.SimpleQueue[tuple[str, str | None]]") -> Iterator[str]:
        try:
            reason = None
            while not reason:
                text, reason = pieces.get()
                if text:
                    yield text
            request.result()
        finally:
            request.cancel()

    # The engine.

    def stats(self) -> dict[str, int]:
        """The engine's counters, and the generator's."""
        return self._session.stats() | self._dispatcher.native.counters()

    def explain(self, *arguments: Any, **keywords: Any) -> Any:
        """As `InferenceSession.explain`, for the plan of one step."""
        return self._session.explain(*arguments, **keywords)

    def weights(self) -> list[NodeArg]:
        """As `InferenceSession.weights`."""
        return self._session.weights()

    def update_weights(self, source: WeightSource) -> None:
        """As `InferenceSession.update_weights`, once the requests so far have ended; later ones wait for it. Values
        that need a new build are refused."""
        self._dispatcher.native.update_weights(*self._session._engines.for_library(source))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the engine file, which `model_file` takes."""
        self._session.save(path)
