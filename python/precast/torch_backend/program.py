"""A graph after its conversion, in a form that the cache can keep. It holds no weights and no options."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor.output_code import OutputCode

from .export import Exported, SizeFormula
from .region import Region

# The options of the compile in progress. PyTorch passes nothing of ours to a program that it takes from its cache.
current_options: ContextVar[Mapping[str, Any]] = ContextVar("current_options")


@dataclass(frozen=True)
class _NodeName:
    name: str


@dataclass(frozen=True)
class _OperatorName:
    """The path under `torch.ops`, since an operator cannot be pickled."""

    path: str


def _flatten(graph: fx.Graph) -> list[tuple[Any, ...]]:
    rows = []
    for node in graph.nodes:
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        arguments = fx.map_arg((node.args, node.kwargs), lambda source: _NodeName(source.name))
        rows.append((node.name, node.op, _OperatorName(str(node.target)) if is_operator else node.target, arguments))
    return rows


def _unflatten(rows: list[tuple[Any, ...]]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, arguments in rows:
        function = operator.attrgetter(target.path)(torch.ops) if isinstance(target, _OperatorName) else target
        args, kwargs = fx.node.map_aggregate(arguments, lambda x: nodes[x.name] if isinstance(x, _NodeName) else x)
        nodes[name] = graph.create_node(op, function, args, kwargs, name)
    return graph


class Program(OutputCode):  # type: ignore[misc]
    """What PyTorch still runs, as a graph whose attributes are exported regions, formulas for sizes, and constants."""

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any]) -> None:
        self._graph = graph
        self._attributes = attributes
        self._forward: Callable[..., Any]

    def link(self) -> None:
        """Makes it callable, under the current options."""

        def linked(attribute: Any) -> Any:
            if isinstance(attribute, Exported):
                return Region(attribute, current_options.get())
            return attribute.function() if isinstance(attribute, SizeFormula) else attribute

        self._forward = fx.GraphModule({name: linked(x) for name, x in self._attributes.items()}, self._graph).forward
        self._boxed_call = True  # on the instance, since AOTAutograd's wrappers copy only its `__dict__`

    def __call__(self, arguments: list[Any]) -> Any:
        return self._forward(*arguments)

    def __getstate__(self) -> tuple[Any, ...]:
        return _flatten(self._graph), self._attributes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        rows, self._attributes = state
        self._graph = _unflatten(rows)

    def prepare_for_serialization(self) -> None:
        """PyTorch calls this before it stores a program. `__getstate__` already leaves out all that was linked."""

    def post_compile(self, *_: Any) -> None:
        """PyTorch calls this on a program from its cache."""
        self.link()
