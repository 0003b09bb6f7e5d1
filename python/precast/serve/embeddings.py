"""`/v1/embeddings`. Each text is a job of its own, so texts share a run whatever their lengths and their requests."""

import asyncio
import base64
import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._convert import numpy_dtype
from ..session import InferenceSession
from . import openai
from .batching import Job, Observer, Queue
from .openai import BadField
from .sentence_folder import Array, Recipe, normalize

MOST_TEXTS = 2048  # of a request, as at OpenAI
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_OUTPUTS = ("last_hidden_state", "token_embeddings")
_FREE_PADDING = 256  # so many tokens take about as long as one more run would
_SHORT_TEXT = 2000  # characters, which are tokenized sooner than a thread is woken


def check_ports(inputs: Iterable[str], outputs: Sequence[str]) -> str:
    """Gives the output that holds each token's vector. Raises ValueError for a model that is no text encoder."""
    names = list(inputs)
    if not set(_INPUTS[:2]) <= set(names) <= set(_INPUTS):
        raise ValueError(f"an encoder takes {', '.join(_INPUTS[:2])} and perhaps {', '.join(_INPUTS[2:])}, not {names}")
    for name in _OUTPUTS:
        if name in outputs:
            return name
    raise ValueError(f"an encoder gives {' or '.join(_OUTPUTS)}, not {list(outputs)}")


@dataclass
class _Text(Job[Array]):
    ids: list[int]
    type_ids: list[int]
    group: Hashable  # texts of one group may share a run


class Embedder(Queue[_Text, Array]):
    def __init__(
        self, session: InferenceSession, recipe: Recipe, max_rows: int, observe: Observer | None = None
    ) -> None:
        from tokenizers import Tokenizer

        super().__init__(observe)
        self._session, self._recipe, self._max_rows = session, recipe, max_rows
        self._tokenizer = Tokenizer.from_str(recipe.tokenizer)
        self._types = {port.name: numpy_dtype(port.dtype) for port in session._pool.inputs}
        self._output = check_ports(self._types, list(session._pool.output_index))
        self._joins_requests = session.can_batch(dict.fromkeys(self._types, (1, 1)))

    def _tokenize(self, texts: list[str]) -> list[Any]:
        texts = [self._recipe.prompt + text for text in texts]
        return list(
            self._tokenizer.encode_batch([text.lower() for text in texts] if self._recipe.lower_case else texts)
        )

    async def embed(self, texts: list[str]) -> tuple[Array, int]:
        """A vector for each text, and the count of their tokens."""
        is_short = sum(map(len, texts)) <= _SHORT_TEXT
        encoded = self._tokenize(texts) if is_short else await asyncio.to_thread(self._tokenize, texts)
        if not all(map(len, encoded)):
            raise BadField("input", "a text has no tokens")
        # Where rows may affect each other, as through a shared quantisation scale, strangers' texts stay apart.
        group = None if self._joins_requests else object()
        jobs = [_Text(1, each.ids, each.type_ids, group) for each in encoded]
        return np.stack(await self.submit(jobs)), sum(map(len, encoded))

    def choose(self, waiting: list[_Text]) -> list[_Text]:
        """The oldest text and those nearest in length, while the padding stays under a quarter of the run."""
        first = waiting[0]
        batch, longest, tokens = [first], len(first.ids), len(first.ids)
        peers = (text for text in waiting[1:] if text.group is first.group)
        for text in sorted(peers, key=lambda text: abs(len(text.ids) - len(first.ids))):
            if len(batch) == self._max_rows:
                break
            room = (len(batch) + 1) * max(longest, len(text.ids))
            if room - tokens - len(text.ids) <= max(room // 4, _FREE_PADDING):
                batch.append(text)
                longest, tokens = max(longest, len(text.ids)), tokens + len(text.ids)
        return batch

    def run_joined(self, batch: list[_Text]) -> list[Array]:
        """The mask hides the padding, which follows each text, so its id does not matter."""
        lengths = np.array([len(text.ids) for text in batch])
        positions = np.broadcast_to(np.arange(lengths.max()), (len(batch), lengths.max()))
        mask = positions < lengths[:, None]
        ids, type_ids = np.zeros((2, *mask.shape), np.int64)
        ids[mask], type_ids[mask] = (
            np.concatenate(rows) for rows in zip(*((t.ids, t.type_ids) for t in batch), strict=True)
        )
        arrays = dict(zip(_INPUTS, (ids, mask, type_ids, positions), strict=True))
        (states,) = self._session.run([self._output], {name: arrays[name].astype(t) for name, t in self._types.items()})
        return [self._recipe.embed(row[:length]) for row, length in zip(states, lengths, strict=True)]

    async def answer(self, body: bytes, model: str) -> bytes:
        """The reply to a request of OpenAI's protocol."""
        request = openai.read_request(body, model)
        form, size = request.get("encoding_format") or "float", request.get("dimensions")
        if form not in ("float", "base64"):
            raise BadField("encoding_format", "'encoding_format' must be float or base64")
        if size is not None and (type(size) is not int or size < 1):
            raise BadField("dimensions", "'dimensions' must be a whole number, 1 or more")
        vectors, tokens = await self.embed(_read_texts(request.get("input")))
        if size and size > vectors.shape[1]:
            raise BadField("dimensions", f"'dimensions' is {size}, but the model gives {vectors.shape[1]}")
        if size:
            vectors = normalize(vectors[:, :size]) if self._recipe.is_normalized else vectors[:, :size]
        rows = vectors.tolist() if form == "float" else [base64.b64encode(row.tobytes()).decode() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json.dumps({"object": "list", "data": data, "model": model, "usage": usage}).encode()


def _read_texts(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 1 <= len(texts) <= MOST_TEXTS:
        raise BadField("input", f"'input' must be a text, or a list of 1 to {MOST_TEXTS} texts")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            # Clients that send token ids have made them with OpenAI's tokenizer.
            raise BadField(
                "input", f"input {index} is not text; token ids are not taken, since they would be another model's"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadField("input", f"input {index} is not Unicode: it has half of a surrogate pair") from None
    return texts
