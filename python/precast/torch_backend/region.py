"""Runs a region on PyTorch's tensors and stream. Under freezing it has an engine for each set of weights."""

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

from .._convert import LEGACY_STREAM
from ..session import InferenceSession
from .caller import Caller
from .export import Exported

# A frozen weight that is edited this often becomes an input, so that a counter or a cache does not build for ever.
_MOST_EDITS = 2
_STALE = -1  # in place of a weight's version
_Key = tuple[tuple[int, ...], str]  # the addresses of the weights that are built in, and the option no_tf32
_sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()
_regions: weakref.WeakSet[Region] = weakref.WeakSet()


def live_sessions() -> list[InferenceSession]:
    """The engines of compiled models, for their `stats` and `explain`."""
    return list(_sessions)


def _addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, weights))


def _versions(weights: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [weight._version for weight in weights]
    except RuntimeError:  # tensors made in inference mode count no edits
        return [0 if weight.is_inference() else weight._version for weight in weights]


def _exact_operators(products: frozenset[str]) -> str:
    """Those of a region's float32 operators that PyTorch, as it is set now, would not round to TF32."""
    backends = torch.backends
    settings = ((op, backends.cudnn.conv if op.startswith("Conv") else backends.cuda.matmul) for op in products)
    return ",".join(sorted(op for op, setting in settings if setting.fp32_precision != "tf32"))


class _Engine:
    """A session, and a caller for each stream, since a context's memory serves one run at a time."""

    def __init__(self, session: InferenceSession, versions: list[int], fed: list[int]) -> None:
        self.session = session
        self.versions = versions
        self.fed = fed  # the positions of the region's inputs that are not built in
        self.lock = threading.Lock()
        self.callers: dict[int | None, Caller] = {}


class Region:
    def __init__(self, exported: Exported, options: Mapping[str, Any]) -> None:
        self._exported = exported
        self._output_shapes = exported.output_shapes.function()
        self._options = {"device": str(exported.device), **options}
        precision = options.get("precision") or os.environ.get("PRECAST_PRECISION")
        self._may_fail = exported.may_fail or precision == "fp16"
        follows_pytorch = exported.device.type == "cuda" and not precision and "no_tf32" not in options
        self._products = exported.float32_products if follows_pytorch else frozenset()
        self._weights = exported.weights
        self._edits: collections.Counter[int] = collections.Counter()
        self._engines: dict[_Key, _Engine] = {}
        self._build_lock = threading.Lock()
        _regions.add(self)

    def mark_edited(self, addresses: set[int]) -> None:
        for (own, _), engine in list(self._engines.items()):
            engine.versions = [_STALE if at in addresses else old for at, old in zip(own, engine.versions, strict=True)]

    def _key(self, weights: Sequence[torch.Tensor]) -> _Key:
        return _addresses(weights), _exact_operators(self._products) if self._products else ""

    def _engine_for(self, tensors: Sequence[torch.Tensor]) -> _Engine | None:
        weights = [tensors[position] for position in self._weights]
        engine = self._engines.get(self._key(weights))
        return engine if engine and engine.versions == _versions(weights) else None

    def _note_edits(self, tensors: Sequence[torch.Tensor]) -> None:
        weights = [tensors[position] for position in self._weights]
        stale = self._engines.pop(self._key(weights), None)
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
        key = self._key(list(weights.values()))
        options: dict[str, Any] = self._options | ({"no_tf32": key[1]} if key[1] else {})
        with tempfile.TemporaryDirectory(prefix="precast-") as folder:
            session = InferenceSession(self._exported.save(Path(folder), weights), **options)
        _sessions.add(session)
        fed = [position for position in range(len(tensors)) if position not in weights]
        engine = _Engine(session, _versions(list(weights.values())), fed)
        self._engines[key] = engine
        for weight in weights.values():  # other weights may come to lie at the same address
            weakref.finalize(weight.untyped_storage(), _forget, weakref.ref(self), key).atexit = False
        return engine

    def __call__(
        self, tensors: Sequence[torch.Tensor], symbols: Sequence[int], targets: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor]:
        """`targets` has, for each result, the input of the graph that it overwrites, or None."""
        engine = self._engine_for(tensors)
        if not engine:
            with self._build_lock:
                engine = self._engine_for(tensors) or self._build(tensors)
        exported, device = self._exported, self._exported.device
        results = zip(targets, exported.outputs, self._output_shapes(*symbols), strict=True)
        outputs = [port.empty(shape, device) if target is None else target for target, port, shape in results]
        stream = (torch._C._cuda_getCurrentRawStream(device.index) or LEGACY_STREAM) if device.type == "cuda" else None
        with engine.lock:
            if stream not in engine.callers:
                context = engine.session._pool.engine.create_context()
                engine.callers[stream] = Caller(context, exported, engine.fed, stream, self._may_fail)
        engine.callers[stream](tensors, symbols, outputs)
        return outputs


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer edits parameters and leaves their versions as they were."""
    fused = [x for group in optimizer.param_groups if _regions and group.get("fused") for x in group["params"]]
    addresses = {x.data_ptr() for x in fused if type(x) in (torch.Tensor, torch.nn.Parameter) and x.grad is not None}
    for region in list(_regions) if addresses else ():
        region.mark_edited(addresses)


register_optimizer_step_post_hook(_after_step)


def _forget(reference: weakref.ref[Region], key: _Key) -> None:
    if region := reference():
        region._engines.pop(key, None)
