"""The `torch.compile` backend: `torch.compile(model, backend="precast")`. It needs the `onnx` package.

AOTAutograd reduces each graph to functional ATen operators. Those that have a conversion gather into regions,
each region becomes an ONNX model and an engine, and PyTorch runs what lies between them.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext

from ..options import create_options
from .convert import has_conversion
from .partition import split_into_regions
from .program import Program, current_options
from .region import live_sessions
from .reuse import reusing_conversions

__all__ = ["compile_graph", "live_sessions"]

# Holds a setting from one trace of a frame to the next. Dynamo compiles one frame at a time.
_retrace = contextlib.ExitStack()


def _needs_gradients(graph: fx.GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return torch.is_grad_enabled() and any(getattr(result, "requires_grad", False) for result in results)


def _fix_module_floats(graph: fx.GraphModule) -> None:
    """Has Dynamo trace again with constant floats if the only symbolic ones are modules' attributes.

    Under `dynamic=True` each epsilon and dropout rate is otherwise boxed in a tensor on every call, which takes
    longer than a small model does.
    """
    _retrace.close()
    arguments = (node.meta.get("grapharg") for node in graph.graph.find_nodes(op="placeholder"))
    floats = [x.source for x in arguments if x and x.pass_arg_as_tensor and x.fake_tensor.is_floating_point()]
    if floats and all(source.guard_source.is_unspecialized_nn_module() for source in floats):
        _retrace.enter_context(torch._dynamo.config.patch(specialize_float=True))
        InstructionTranslator.current_tx().speculation_log.clear()  # the next trace takes another path
        raise TensorifyScalarRestartAnalysis


def _compile_aten(freezing: bool, aten: fx.GraphModule, _: Sequence[Any]) -> Program:
    metadata = TracingContext.get().fw_metadata
    parameters = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices) if metadata else set()
    program = split_into_regions(aten, parameters, freezing)
    program.link()
    return program


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `backend="precast"` names. `options` are Precast's, and `freezing`, which is as in Inductor.

    A `mode` asks PyTorch's own backend for CUDA graphs or for tuning. Precast does both anyway.
    """
    _fix_module_floats(graph)
    settings = dict(options or {})
    freezing = bool(settings.pop("freezing", torch._inductor.config.freezing))
    checked = create_options(settings, (), None)  # reports a wrong option even for a graph that has no region
    if _needs_gradients(graph):
        message = "Precast does not compute gradients, so PyTorch runs this graph; call the model in torch.no_grad()"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        eager: Callable[..., Any] = graph.forward
        return eager

    decompositions = {op: rule for op, rule in core_aten_decompositions().items() if not has_conversion(op)}
    compiler = SerializableAOTDispatchCompiler(Program, functools.partial(_compile_aten, freezing))
    backend = aot_autograd(
        fw_compiler=compiler, bw_compiler=boxed_nop, decompositions=decompositions, keep_inference_input_mutations=True
    )
    token = current_options.set(settings)
    try:
        with reusing_conversions(graph, checked, freezing):
            compiled: Callable[..., Any] = backend(graph, example_inputs)
    finally:
        current_options.reset(token)
    return compiled
