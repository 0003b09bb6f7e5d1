"""Runs a region on PyTorch's tensors and stream, with an engine for each set of weights that it is called with."""

from __future__ import annotations

import collections
import os
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .._convert import HOST, LEGACY_STREAM
from ..session import InferenceSession
from .builder import DTYPES, HALVES
from .export import Exported, inverse

# A weight that has been edited this often becomes an input, so that a counter or a cache does not build for ever.
_MOST_EDITS = 2
_STALE = -1  # in place of a weight's version
_sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()
_regions: weakref.WeakSet[Region] = weakref.WeakSet()


def live_sessions() -> list[InferenceSession]:
    """The engines of compiled models, for their `stats` and `explain`."""
    return list(_sessions)


def _value_of(x: torch.Tensor) -> _native.Value:
    return _native.from_pointer(DTYPES[x.dtype], x.shape, x.data_ptr(), x.get_device() if x.is_cuda else HOST)


def _addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, weights))


def _versions(weights: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [weight._version for weight in weights]
    except RuntimeError:  # tensors made in inference mode count no edits
        return [0 if weight.is_inference() else weight._version for weight in weights]


class _Engine:
    """A session, and a context for each stream, since a context's memory serves one run at a time."""

    def __init__(self, session: InferenceSession, versions: list[int], fed: list[int]) -> None:
        self.session = session
        self.versions = versions
        self.fed = fed  # the positions of the region's inputs that are not built in
        self.lock = threading.Lock()
        self._contexts: dict[int | None, _native.Context] = {}

    def context(self, stream: int | None) -> _native.Context:
        if stream not in self._contexts:
            context = self.session._pool.engine.create_context()
            if stream is not None:
                context.set_stream(stream)
            self._contexts[stream] = context
        return self._contexts[stream]


class Region:
    def __init__(self, exported: Exported, options: Mapping[str, Any]) -> None:
        self._exported = exported
        self._output_shapes = exported.output_shapes.function()
        self._options = {"device": str(exported.device), **self._default_precision(), **options}
        self._weights = exported.weights
        self._edits: collections.Counter[int] = collections.Counter()
        self._engines: dict[tuple[int, ...], _Engine] = {}  # by the addresses of the weights
        self._build_lock = threading.Lock()
        _regions.add(self)

    def mark_edited(self, addresses: set[int]) -> None:
        for key, engine in list(self._engines.items()):
            engine.versions = [_STALE if at in addresses else old for at, old in zip(key, engine.versions, strict=True)]

    def _default_precision(self) -> dict[str, str]:
        """The model's own types, with TF32 products only where PyTorch would allow them."""
        keeps_types = torch.backends.cuda.matmul.fp32_precision == "tf32" or self._exported.dtypes.intersection(HALVES)
        return {} if keeps_types or "PRECAST_PRECISION" in os.environ else {"precision": "fp32"}

    def _engine_for(self, tensors: Sequence[torch.Tensor]) -> _Engine | None:
        weights = [tensors[position] for position in self._weights]
        engine = self._engines.get(_addresses(weights))
        return engine if engine and engine.versions == _versions(weights) else None

    def _note_edits(self, tensors: Sequence[torch.Tensor]) -> None:
        weights = [tensors[position] for position in self._weights]
        stale = self._engines.pop(_addresses(weights), None)
        if not stale:
            return
        changes = zip(self._weights, stale.versions, _versions(weights), strict=True)
        # Training changes a batch norm's statistics too, and PyTorch does not count that.
        self._edits.update({position for position, old, new in changes if old != new}.union(self._exported.statistics))
        steady = [position for position in self._weights if self._edits[position] < _MOST_EDITS]
        if steady != self._weights:
            self._engines.clear()
            self._weights = steady

    def _build(self, tensors: Sequence[torch.Tensor]) -> _Engine:
        self._note_edits(tensors)
        weights = {position: tensors[position] for position in self._weights}
        with tempfile.TemporaryDirectory(prefix="precast-") as folder:
            session = InferenceSession(self._exported.save(Path(folder), weights), **self._options)
        _sessions.add(session)
        fed = [position for position in range(len(tensors)) if position not in weights]
        engine = _Engine(session, _versions(list(weights.values())), fed)
        key = _addresses(list(weights.values()))
        self._engines[key] = engine
        for weight in weights.values():  # other weights may come to lie at the same address
            weakref.finalize(weight.untyped_storage(), _forget, weakref.ref(self), key).atexit = False
        return engine

    def __call__(self, tensors: Sequence[torch.Tensor], symbols: Sequence[int]) -> list[torch.Tensor]:
        engine = self._engine_for(tensors)
        if not engine:
            with self._build_lock:
                engine = self._engine_for(tensors) or self._build(tensors)
        exported, device = self._exported, self._exported.device
        inputs = [exported.inputs[position].in_memory_order(tensors[position]) for position in engine.fed]
        inputs += [torch.tensor([symbols[position]], device="cpu") for position in exported.symbol_inputs]
        shapes = zip(exported.outputs, self._output_shapes(*symbols), strict=True)
        outputs = [torch.empty(shape, dtype=port.dtype, device=device) for port, shape in shapes]
        stream = (torch._C._cuda_getCurrentRawStream(device.index) or LEGACY_STREAM) if device.type == "cuda" else None
        values: list[_native.Value | None] = [_value_of(x) for x in inputs]
        with engine.lock:
            context = engine.context(stream)
            context.borrow_inputs(values)
            for index, output in enumerate(outputs):
                context.set_output(index, _value_of(output))
            if stream is None:
                context.run()
            else:
                context.enqueue()
        ports = zip(exported.outputs, outputs, strict=True)
        return [x if port.order is None else x.permute(inverse(port.order)) for port, x in ports]


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer edits parameters and leaves their versions as they were."""
    fused = [x for group in optimizer.param_groups if _regions and group.get("fused") for x in group["params"]]
    addresses = {x.data_ptr() for x in fused if type(x) in (torch.Tensor, torch.nn.Parameter) and x.grad is not None}
    for region in list(_regions) if addresses else ():
        region.mark_edited(addresses)


register_optimizer_step_post_hook(_after_step)


def _forget(reference: weakref.ref[Region], key: tuple[int, ...]) -> None:
    if region := reference():
        region._engines.pop(key, None)
