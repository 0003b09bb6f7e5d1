"""Runs requests one batch at a time. Nothing waits for a batch to fill: one is whatever arrived during the run
before, so an idle server answers at once and a busy one batches."""

import asyncio
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ..errors import DeviceFault, Error
from ..session import InferenceSession
from .protocol import Tensors


@dataclass
class _Job:
    inputs: Tensors
    outputs: tuple[str, ...]
    rows: int
    group: Hashable | None  # jobs of one group can be joined; None runs alone
    reply: asyncio.Future[Tensors]


class Batcher:
    def __init__(self, session: InferenceSession, max_rows: int) -> None:
        self._session = session
        self._max_rows = max_rows
        self._waiting: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        job = _Job(inputs, outputs, 0, None, asyncio.get_running_loop().create_future())
        shapes = {name: array.shape for name, array in inputs.items()}
        if self._max_rows > 1 and self._session.can_batch(shapes):
            job.rows = next(iter(shapes.values()))[0]
            job.group = (outputs, frozenset((name, shape[1:]) for name, shape in shapes.items()))
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.reply

    def _take_batch(self) -> list[_Job]:
        """The oldest job, and those that fit with it."""
        first = self._waiting.popleft()
        batch, rows, rest = [first], first.rows, deque[_Job]()
        for job in self._waiting:
            if first.group is not None and job.group == first.group and rows + job.rows <= self._max_rows:
                batch.append(job)
                rows += job.rows
            else:
                rest.append(job)
        self._waiting = rest
        return [job for job in batch if not job.reply.cancelled()]

    async def _work(self) -> None:
        while self._waiting:
            batch = self._take_batch()
            results = await asyncio.to_thread(self._run_batch, batch) if batch else []
            for job, result in zip(batch, results, strict=True):
                if job.reply.cancelled():
                    continue
                if isinstance(result, Exception):
                    job.reply.set_exception(result)
                else:
                    job.reply.set_result(result)

    def _run_joined(self, batch: list[_Job]) -> list[Tensors]:
        first = batch[0]
        if len(batch) == 1:
            return [dict(zip(first.outputs, self._session.run(first.outputs, first.inputs), strict=True))]
        joined = {name: np.concatenate([job.inputs[name] for job in batch]) for name in first.inputs}
        cuts = np.cumsum([job.rows for job in batch[:-1]])
        pieces = [np.split(array, cuts) for array in self._session.run(first.outputs, joined)]
        return [dict(zip(first.outputs, own, strict=True)) for own in zip(*pieces, strict=True)]

    def _run_batch(self, batch: list[_Job]) -> list[Tensors | Exception]:
        try:
            return [*self._run_joined(batch)]
        except Exception as error:
            # One request's bad index must not fail the others.
            if len(batch) > 1 and isinstance(error, Error) and not isinstance(error, DeviceFault):
                return [self._run_batch([job])[0] for job in batch]
            return [error] * len(batch)
