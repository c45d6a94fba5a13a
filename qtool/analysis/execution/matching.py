"""Pairs the nodes of onnxruntime's optimized graph with the nodes of the model that they came from.

The optimizer keeps no record of this. It leaves clues, tried here from the surest to the weakest: a node's name,
the name of its output, the name of its weight, and its place after nodes that are already paired.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx_ir as ir

from qtool.graph.query import attribute, behind, input_at, is_constant, name_of
from qtool.ops.kernels import DEQUANTIZE, QUANTIZE, is_layer, kernel_spec
from qtool.ops.table import spec_of

_DECORATION = re.compile(  # what the optimizer adds to a name
    r"^(?:fused |(?:_inlfunc_|_if_(?:then|else)_branch_)+)|(?:_token_\d+|/duplicated|/\w+Fusion/?|(?:_bn)?_nchwc)+$"
)
_BRANCHES = ("then_branch", "else_branch")
_INLINED = re.compile(r"(?:_if_(then_branch|else_branch)_)+")
_REACH = 48  # nodes searched around a clue; the bound keeps the whole pairing linear


def pair_graphs(
    graph: ir.Graph, optimized: onnx.GraphProto
) -> Iterator[tuple[list[ir.Node], onnx.GraphProto, list[ir.Node | None]]]:
    """Yield a graph's nodes, its optimized form, and each optimized node's origin; then those of its subgraphs."""
    holders = [node for node in optimized.node if any(found.HasField("g") for found in node.attribute)]
    kept = {_undecorated(name) for node in holders for name in (node.name, *node.output)} - {""}
    names = (name for node in optimized.node for name in (node.name, *node.output))
    inlined = {(found[1], _undecorated(name)) for name in names if (found := _INLINED.match(name))}
    nodes = list(_with_inlined_branches(graph, kept, inlined))
    origins = _Matcher(nodes, list(optimized.node)).solve()
    yield nodes, optimized, origins
    for kernel, origin in zip(optimized.node, origins, strict=True):
        for found in kernel.attribute:
            if origin is not None and found.HasField("g") and (body := attribute(origin, found.name)) is not None:
                yield from pair_graphs(body, found.g)


def _undecorated(name: str) -> str:
    return _DECORATION.sub("", name)


def _with_inlined_branches(graph: ir.Graph, kept: set[str], inlined: set[tuple[str, str]]) -> Iterator[ir.Node]:
    """Yield the graph's nodes, with those of each branch that the runtime inlined for a constant condition."""

    def traces(branch: str, body: ir.Graph) -> int:
        return sum((branch, name) in inlined for node in body for name in (node.op_type, *map(name_of, node.outputs)))

    for node in graph:
        branches = {found.name: found.as_graph() for found in node.attributes.values() if found.name in _BRANCHES}
        if branches and kept.isdisjoint([_undecorated(name_of(node)), *map(_undecorated, map(name_of, node.outputs))]):
            taken = max(branches, key=lambda branch: traces(branch, branches[branch]))
            yield from _with_inlined_branches(branches[taken], kept, inlined)
        yield node


class _Matcher:
    def __init__(self, nodes: list[ir.Node], kernels: list[onnx.NodeProto]) -> None:
        self._kernels = kernels
        self._free = set(nodes)
        self._named = {name_of(node): node for node in nodes if node.name}
        self._values = {name_of(v): v for node in nodes for v in (*node.inputs, *node.outputs) if v and v.name}
        self._surviving = {name for kernel in kernels for name in kernel.output}
        self._weighted: dict[str, deque[ir.Node]] = {}
        for node in nodes:
            weight = behind(input_at(node, spec_of(node).weight), DEQUANTIZE, QUANTIZE)
            if is_layer(node.op_type) and weight is not None and is_constant(weight):
                self._weighted.setdefault(name_of(weight), deque()).append(node)
        self._places: dict[str, ir.Value | None] = {}

    def solve(self) -> list[ir.Node | None]:
        origins: list[ir.Node | None] = [None] * len(self._kernels)
        for clue in (self._by_name, self._by_decorated_name, self._by_output, self._by_weight):
            for index, kernel in enumerate(self._kernels):
                if origins[index] is None:
                    origins[index] = self._take(kernel, clue(kernel))
        for index, kernel in enumerate(self._kernels):
            if origins[index] is None:
                origins[index] = self._take(kernel, self._by_place(kernel))
            self._note_place(kernel, origins[index])
        return origins

    def _take(self, kernel: onnx.NodeProto, candidates: Iterable[ir.Node | None]) -> ir.Node | None:
        for node in candidates:
            if node is not None and node in self._free and _could_become(node, kernel):
                self._free.remove(node)
                return node
        return None

    def _value(self, name: str) -> ir.Value | None:
        return self._values.get(name) or self._values.get(_undecorated(name))

    def _by_name(self, kernel: onnx.NodeProto) -> list[ir.Node | None]:
        return [self._named.get(kernel.name)]

    def _by_decorated_name(self, kernel: onnx.NodeProto) -> list[ir.Node | None]:
        return [] if kernel.name.endswith("_nchwc") else [self._named.get(_undecorated(kernel.name))]

    def _by_output(self, kernel: onnx.NodeProto) -> Iterator[ir.Node]:
        # A blocked-layout kernel is named after the tensor that it replaces.
        names = [kernel.name] if kernel.name.endswith("_nchwc") else kernel.output
        last = next((value.producer() for name in names if (value := self._value(name))), None)

        def earlier(node: ir.Node) -> list[ir.Node | None]:
            return [value.producer() for value in node.inputs if value and value.name not in self._surviving]

        return self._search([last], earlier)

    def _by_weight(self, kernel: onnx.NodeProto) -> Iterator[ir.Node]:
        for name in kernel.input if is_layer(kernel.op_type) else ():
            users = self._weighted.get(name) or self._weighted.get(_undecorated(name))
            while users and users[0] not in self._free:
                users.popleft()
            if users and len(users) == 1:  # a shared weight does not tell its users apart
                yield users[0]

    def _by_place(self, kernel: onnx.NodeProto) -> list[ir.Node]:
        starts = [value for value in map(self._place, kernel.input) if value and not is_constant(value)]
        reached = [list(self._search(_readers([value]), lambda node: _readers(node.outputs))) for value in starts]
        everywhere = set.intersection(*map(set, reached)) if reached else set()
        # The runtime adds Transposes of its own, which must not claim one of the model's further on.
        order = next((list(found.ints) for found in kernel.attribute if found.name == "perm"), [])
        alike = (node for nodes in reached for node in nodes if list(attribute(node, "perm", order)) == order)
        return sorted(alike, key=lambda node: node not in everywhere)

    def _place(self, name: str) -> ir.Value | None:
        return self._values.get(name) or self._places.get(name) or self._value(name)

    def _note_place(self, kernel: onnx.NodeProto, origin: ir.Node | None) -> None:
        for index, name in enumerate(kernel.output):
            if origin is not None and index < len(origin.outputs):
                self._places[name] = origin.outputs[index]
            elif kernel.input:
                self._places[name] = self._value(name) or self._place(kernel.input[0])

    def _search(
        self, starts: Iterable[ir.Node | None], neighbours: Callable[[ir.Node], Iterable[ir.Node | None]]
    ) -> Iterator[ir.Node]:
        """Yield nodes that may be unpaired, nearest first. Stop at a layer, or at a paired node that is no Q or DQ."""
        queue, seen = deque(starts), set[ir.Node]()
        while queue and len(seen) < _REACH:
            node = queue.popleft()
            if node is not None and node not in seen and (node in self._free or spec_of(node).converts):
                seen.add(node)
                yield node
                if not is_layer(node.op_type):
                    queue.extend(neighbours(node))


def _could_become(node: ir.Node, kernel: onnx.NodeProto) -> bool:
    spec = kernel_spec(kernel.op_type)
    return kernel_spec(node.op_type).computes == spec.computes or node.op_type in spec.fused_from


def _readers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values for node in value.consumers()]
