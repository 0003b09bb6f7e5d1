"""Calls an engine on PyTorch's tensors, where they lie, with as little work on the host as a call allows."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

from .. import _native, errors
from .._convert import HOST
from .builder import DTYPES
from .export import Exported, Port

_address_of = torch.Tensor.data_ptr


class _IndexOutOfRange(errors.OutOfRange, IndexError):
    """Eager PyTorch raises an IndexError from some operators, and a RuntimeError from others."""


def _as_in_eager(error: errors.OutOfRange, on_gpu: bool) -> errors.OutOfRange:
    text = f"{error}; a GPU reports this as late as the next call" if on_gpu else str(error)
    if "divided by 0" in text:
        return errors.OutOfRange(f"ZeroDivisionError: {text}")
    return _IndexOutOfRange(f"index out of range in self: {text}")


def _value_of(x: torch.Tensor, port: Port) -> _native.Value:
    shape = x.shape if port.order is None else [x.shape[axis] for axis in port.order]
    return _native.from_pointer(DTYPES[x.dtype], shape, x.data_ptr(), x.get_device() if x.is_cuda else HOST)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.unchecked: weakref.WeakSet[Caller] = weakref.WeakSet()  # their last call may yet report an error


_thread = _ThreadState()


class Caller:
    """A context on one stream. A model has hundreds of weights, so they are bound again only when one has moved."""

    def __init__(
        self, context: _native.Context, exported: Exported, fed: Sequence[int], stream: int | None, may_fail: bool
    ) -> None:
        self._context, self._exported, self._on_gpu = context, exported, stream is not None
        self._lock = threading.Lock()  # a context serves one run at a time
        if stream is not None:
            context.set_stream(stream)
        # An input of the engine, its position among the region's, and its port.
        inputs = [(index, position, exported.inputs[position]) for index, position in enumerate(fed)]
        self._steady = [each for each in inputs if each[2].steady]
        self._moving = [each for each in inputs if not each[2].steady]
        self._steady_positions = [position for _, position, _ in self._steady]
        self._addresses: list[int] | None = None  # of the steady inputs, as they are bound
        self._first_symbol = len(fed)
        # The ends of the last call and of the one before, if a call can fail on the GPU.
        self._ends = [torch.cuda.Event(), torch.cuda.Event()] if may_fail and self._on_gpu else None

    def _bind_inputs(self, tensors: Sequence[torch.Tensor], symbols: Sequence[int]) -> list[torch.Tensor]:
        """Gives the tensors that have to last until the run is in the stream."""
        bind, held = self._context.set_input, []
        addresses = list(map(_address_of, map(tensors.__getitem__, self._steady_positions)))
        if addresses != self._addresses:
            self._addresses = None
            for index, position, port in self._steady:
                bind(index, _value_of(tensors[position], port))
            self._addresses = addresses
        for index, position, port in self._moving:
            held.append(port.made_dense(tensors[position]))
            bind(index, _value_of(held[-1], port))
        for index, position in enumerate(self._exported.symbol_inputs, self._first_symbol):
            held.append(torch.tensor([symbols[position]], device="cpu"))
            bind(index, _value_of(held[-1], Port(torch.int64, None)))
        return held

    def _enqueue_checked(self, ends: list[torch.cuda.Event]) -> None:
        """Waits for the call before only once this one is in the stream, so that the GPU never idles for it."""
        self._context.poll()
        self._context.enqueue()
        ends.reverse()
        ends[0].record(torch.cuda.current_stream(self._exported.device))
        _thread.unchecked.add(self)
        ends[1].synchronize()
        self._context.poll()

    def _check_if_ended(self) -> None:
        """For other callers: after a guard has failed, Dynamo may never call this graph again."""
        with self._lock:
            if self._ends and self._ends[0].query():
                _thread.unchecked.discard(self)
                self._context.poll()

    def __call__(self, tensors: Sequence[torch.Tensor], symbols: Sequence[int], outputs: list[torch.Tensor]) -> None:
        try:
            others = [caller for caller in _thread.unchecked if caller is not self] if self._on_gpu else []
            for caller in others if others and not torch.cuda.is_current_stream_capturing() else ():
                caller._check_if_ended()
            with self._lock:
                self._run(tensors, symbols, outputs)
        except errors.OutOfRange as error:
            raise _as_in_eager(error, self._on_gpu) from None

    def _run(self, tensors: Sequence[torch.Tensor], symbols: Sequence[int], outputs: list[torch.Tensor]) -> None:
        held = self._bind_inputs(tensors, symbols)
        for index, (output, port) in enumerate(zip(outputs, self._exported.outputs, strict=True)):
            self._context.set_output(index, _value_of(output, port))
        if not self._on_gpu:
            self._context.run()
        elif self._ends and not torch.cuda.is_current_stream_capturing():
            self._enqueue_checked(self._ends)
        else:
            self._context.enqueue()
        del held
