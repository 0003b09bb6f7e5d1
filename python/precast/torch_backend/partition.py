"""Gathers the nodes of an ATen graph that have conversions into as few regions as their dependencies allow.

Views, and whatever follows from sizes and built-in weights alone, belong to no region. Each region that needs one takes
a copy, and PyTorch keeps its own if it needs it too. So weights are folded where they are used, and an output that is a
view of an input still is one.

The graph ends with a `copy_` into each input that it changes. That goes where a region can write the input.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from .builder import DTYPES, Builder, NotConvertible, Operand, expression
from .convert import convert, has_conversion
from .export import export, is_size, memory_order, size_formula
from .program import Program

_MAX_RANK = 11
_WRITE_BACK = torch.ops.aten.copy_.default


class _Partition:
    def __init__(self, module: fx.GraphModule, parameter_positions: set[int], freezing: bool) -> None:
        self.module = module
        self.order = {node: position for position, node in enumerate(module.graph.nodes)}
        inputs = module.graph.find_nodes(op="placeholder")
        self.symbols = {expression(node.meta["val"]): node for node in inputs if is_size(node)}
        self.write_backs = module.graph.find_nodes(op="call_function", target=_WRITE_BACK)
        self.parameters = {inputs[i] for i in parameter_positions}
        frozen = self.parameters - {node.args[0] for node in self.write_backs} if freezing else set()
        self.weights = frozen | set(module.graph.find_nodes(op="get_attr"))
        tensors = [x for node in self.order for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        self.device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        self.shared: set[fx.Node] = set()
        self.stages: dict[fx.Node, int] = {}  # odd ones are regions, and even ones PyTorch's
        self._assign_stages()
        last = max(self.stages.values())
        self.stages |= dict.fromkeys(self.write_backs, last + last % 2)  # after all that reads the old values
        self.targets: dict[fx.Node, fx.Node] = {}  # by a region's result: the input that it is written into
        for node in self.write_backs:
            if self._can_write_directly(node):
                self.targets[node.args[1]] = node.args[0]

    def fits(self, value: Any) -> bool:
        if not isinstance(value, (torch.Tensor, torch.SymInt)) or not set(free_symbols(value)) <= self.symbols.keys():
            return False
        if isinstance(value, torch.SymInt):
            return True
        is_here = value.device == self.device or (value.is_cpu and value.ndim == 0)
        is_plain = value.layout == torch.strided and not value.is_neg()
        return is_here and is_plain and value.dtype in DTYPES and value.ndim <= _MAX_RANK

    def _is_convertible(self, node: fx.Node) -> bool:
        if not has_conversion(node.target) or not all(self.fits(x.meta.get("val")) for x in node.all_input_nodes):
            return False

        def stand_in(source: fx.Node) -> Any:
            value = source.meta["val"]
            return value if is_size(source) else Operand("x", value.dtype, tuple(value.shape))

        try:
            names = convert(Builder(), node, stand_in)
        except NotConvertible:
            return False
        results = [node]
        if not isinstance(node.meta["val"], torch.Tensor):
            results = list(node.users)
            if not all(user.target is operator.getitem and user.args[1] in range(len(names)) for user in results):
                return False
        values = [result.meta.get("val") for result in results]
        # A region's results are dense. Views are never its results, and a copy only feeds a scatter.
        any_strides = _is_view(node) or node.target is torch.ops.aten.copy.default
        return all(self.fits(x) and x.device == self.device and (any_strides or memory_order(x)[1]) for x in values)

    def _assign_stages(self) -> None:
        constant, last_effect = set(self.weights), 0
        for node in self.order:
            sources = [x for x in node.all_input_nodes if not is_size(x) or not self.fits(x.meta["val"])]
            stage = max((self.stages[x] for x in sources), default=0)
            if node.target is operator.getitem:
                is_shared = sources[0] in self.shared
            elif self._is_convertible(node):
                is_shared = _is_view(node) or constant.issuperset(sources)
                stage += not is_shared and stage % 2 == 0
            else:
                is_shared = False
                stage += stage % 2
                if node.op == "call_function" and node.is_impure():
                    stage = last_effect = max(stage, last_effect)
            self.stages[node] = stage
            if is_shared:
                self.shared.add(node)
                if constant.issuperset(sources):
                    constant.add(node)

    def _can_write_directly(self, write_back: fx.Node) -> bool:
        target, result = write_back.args[:2]
        stage, old, new = self.stages[result], target.meta["val"], result.meta["val"]
        if stage % 2 == 0 or result in self.shared or result in self.targets or target.op != "placeholder":
            return False
        layouts = [(x.dtype, x.device, [*map(expression, x.shape)], memory_order(x)) for x in (old, new)]
        return (
            layouts[0] == layouts[1]
            and memory_order(old)[1]
            and self.fits(old)
            and all(self.stages[x] <= stage for x in _readers(target) if x is not write_back and x.op != "output")
            and all(x.op != "output" for x in _readers(result))  # the caller would hold the input under another name
        )

    def regions(self) -> dict[int, list[fx.Node]]:
        """Each region's nodes in order, with its copies of shared ones."""
        regions: dict[int, set[fx.Node]] = {}
        for node, stage in self.stages.items():
            pending = [node] if stage % 2 and node not in self.shared else []
            while pending:
                member = pending.pop()
                regions.setdefault(stage, set()).add(member)
                pending += [x for x in member.all_input_nodes if x in self.shared and x not in regions[stage]]
        return {stage: sorted(members, key=self.order.__getitem__) for stage, members in sorted(regions.items())}


def _is_view(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and (target.is_view or target.name() == "aten::_unsafe_view")


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Of its memory, so through views too."""
    for user in node.users:
        yield user
        if _is_view(user) or user.target is operator.getitem:
            yield from _readers(user)


def _needed_outside(partition: _Partition, regions: Mapping[int, list[fx.Node]]) -> set[fx.Node]:
    """The nodes that PyTorch's graph has to hold: those that it runs, and those that pass from or to a region."""
    needed = {x for members in regions.values() for x in _inputs_of(members)}
    for node in reversed(partition.order):
        is_own = partition.stages[node] % 2 == 0 and node not in partition.shared
        if is_own and not is_size(node):
            needed.add(node)
        if node in needed and (is_own or node in partition.shared) and not _follows_from_symbols(partition, node):
            needed.update(node.all_input_nodes)
    return needed


def _follows_from_symbols(partition: _Partition, node: fx.Node) -> bool:
    return is_size(node) and partition.fits(node.meta["val"])


def _inputs_of(members: list[fx.Node]) -> list[fx.Node]:
    inside = set(members)
    sources = (x for node in members for x in node.all_input_nodes if x not in inside and not is_size(x))
    return list(dict.fromkeys(sources))


def split_into_regions(module: fx.GraphModule, parameter_positions: set[int], freezing: bool) -> Program:
    """Exports each region, and gives the graph that calls them."""
    module.graph.eliminate_dead_code()
    partition = _Partition(module, parameter_positions, freezing)
    regions = partition.regions()
    needed = _needed_outside(partition, regions)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    constants = module.graph.find_nodes(op="get_attr")
    attributes = {node.target: operator.attrgetter(node.target)(module) for node in constants}

    def call(function: Any, *arguments: Any) -> fx.Node:
        name = f"precast_{len(graph.nodes)}"
        attributes[name] = function
        return graph.call_method("__call__", (graph.get_attr(name), *arguments))

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies and _follows_from_symbols(partition, node) and node.op != "placeholder":
            copies[node] = call(size_formula(node.meta["val"], list(partition.symbols)), *symbols())
        elif node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    def symbols() -> list[fx.Node]:
        return [copy_of(node) for node in partition.symbols.values()]

    def call_region(members: list[fx.Node]) -> None:
        sources = _inputs_of(members)
        results = [node for node in members if node in needed and node not in partition.shared]
        weights = partition.parameters, partition.weights
        exported = export(members, sources, results, *weights, list(partition.symbols), partition.device)
        targets = [copy_of(partition.targets[x]) if x in partition.targets else None for x in results]
        values = call(exported, [copy_of(x) for x in sources], symbols(), targets)
        for position, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (values, position))

    output = module.graph.output_node()
    for node in module.graph.find_nodes(op="placeholder"):
        copy_of(node)
    for node in sorted(partition.order, key=partition.stages.__getitem__):
        stage = partition.stages[node]
        if stage in regions:
            call_region(regions.pop(stage))
        elif node.target is _WRITE_BACK and partition.targets.get(node.args[1]) is node.args[0]:
            copies[node] = copy_of(node.args[0])
        elif stage % 2 == 0 and node in needed and node is not output:
            copy_of(node)
    graph.node_copy(output, copy_of)
    return Program(graph, attributes)
