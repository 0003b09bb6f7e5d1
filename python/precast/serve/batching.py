"""Runs requests one batch at a time. Nothing waits for a batch to fill: one is whatever arrived during the run
before, so an idle server answers at once and a busy one batches."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from .._convert import to_python
from ..errors import DeviceFault, Error
from ..session import InferenceSession
from .protocol import Tensors

Result = TypeVar("Result")
# Hears of each run: its rows, its seconds, and how long each of its jobs had waited.
Observer = Callable[[int, float, list[float]], None]


@dataclass
class Job(Generic[Result]):
    rows: int
    arrived: float = field(init=False, default_factory=time.perf_counter)
    reply: asyncio.Future[Result] = field(init=False, default_factory=asyncio.Future)


SomeJob = TypeVar("SomeJob", bound=Job[Any])


class Queue(ABC, Generic[SomeJob, Result]):
    def __init__(self, observe: Observer | None) -> None:
        self._observe = observe
        self._waiting: list[SomeJob] = []
        self._worker: asyncio.Task[None] | None = None

    @abstractmethod
    def choose(self, waiting: list[SomeJob]) -> list[SomeJob]:
        """The next batch. It has the first job, which is the oldest."""

    @abstractmethod
    def run_joined(self, batch: list[SomeJob]) -> list[Result]:
        """One run, on a thread of its own."""

    async def submit(self, jobs: Sequence[SomeJob]) -> list[Result]:
        """If one job fails, or the caller is cancelled, those that still wait are dropped."""
        self._waiting += jobs
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return [await job.reply for job in jobs]
        finally:
            for job in jobs:
                job.reply.cancel()

    async def _work(self) -> None:
        while waiting := [job for job in self._waiting if not job.reply.done()]:
            batch, start = self.choose(waiting), time.perf_counter()
            taken = set(map(id, batch))
            self._waiting = [job for job in waiting if id(job) not in taken]
            results = await asyncio.to_thread(self._run_batch, batch)
            if self._observe and (
                ran := [job for job, result in zip(batch, results, strict=True) if not isinstance(result, Exception)]
            ):
                self._observe(
                    sum(job.rows for job in ran), time.perf_counter() - start, [start - job.arrived for job in ran]
                )
            for job, result in zip(batch, results, strict=True):
                if job.reply.done():
                    continue
                if isinstance(result, Exception):
                    job.reply.set_exception(result)
                else:
                    job.reply.set_result(result)

    def _run_batch(self, batch: list[SomeJob]) -> list[Result | Exception]:
        try:
            return [*self.run_joined(batch)]
        except Exception as error:
            # One request's bad index must not fail the others.
            if len(batch) > 1 and isinstance(error, Error) and not isinstance(error, DeviceFault):
                return [self._run_batch([job])[0] for job in batch]
            return [error] * len(batch)


@dataclass
class _Request(Job[Tensors]):
    inputs: Tensors
    outputs: tuple[str, ...]
    group: Hashable | None = None  # requests of one group can be joined; None runs alone


class Batcher(Queue[_Request, Tensors]):
    """Joins requests of tensors along axis 0, where the build has proved that this is safe."""

    def __init__(self, session: InferenceSession, max_rows: int, observe: Observer | None = None) -> None:
        super().__init__(observe)
        self._session = session
        self._max_rows = max_rows

    async def run(self, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        job = _Request(1, inputs, outputs)
        shapes = {name: array.shape for name, array in inputs.items()}
        if self._max_rows > 1 and self._session.can_batch(shapes):
            job.rows = next(iter(shapes.values()))[0]
            job.group = (outputs, frozenset((name, shape[1:]) for name, shape in shapes.items()))
        return (await self.submit([job]))[0]

    def choose(self, waiting: list[_Request]) -> list[_Request]:
        first = waiting[0]
        batch, rows = [first], first.rows
        for job in waiting[1:] if first.group is not None else ():
            if job.group == first.group and rows + job.rows <= self._max_rows:
                batch.append(job)
                rows += job.rows
        return batch

    def _run(self, outputs: tuple[str, ...], inputs: Tensors) -> list[Any]:
        """Maps stay the matrix of their values, since the protocol has only tensors."""
        return [to_python(value) for value in self._session._run(outputs, inputs, None, to_host=True)]

    def run_joined(self, batch: list[_Request]) -> list[Tensors]:
        first = batch[0]
        if len(batch) == 1:
            return [dict(zip(first.outputs, self._run(first.outputs, first.inputs), strict=True))]
        joined = {name: np.concatenate([job.inputs[name] for job in batch]) for name in first.inputs}
        cuts = np.cumsum([job.rows for job in batch[:-1]])
        pieces = [np.split(array, cuts) for array in self._run(first.outputs, joined)]
        return [dict(zip(first.outputs, own, strict=True)) for own in zip(*pieces, strict=True)]
