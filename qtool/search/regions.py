"""Which regions of the graph are faster in int8: what the kernels save, against what their borders cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qtool.formats.format import NodePlan
from qtool.graph.query import is_constant, is_float, name_of
from qtool.numerics.cut import cheapest_side
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.targets.costs import node_costs
from qtool.targets.target import Target

_FORBIDDEN = 1e15
# Every rounding costs some fidelity. Together, the nodes that round must save this share of the time to be worth it.
_WORTH_ROUNDING = 0.02


class Switch(NamedTuple):
    """Whether a node runs in int8; or, with `layout`, whether its data is channels-last, as in int8 convolutions."""

    node: str
    layout: bool = False


_FLOAT = Switch("")  # stands for all that cannot be in int8


class Regions:
    """A node is in int8 or not, and pays for each border with one that differs: a minimum cut settles them all."""

    def __init__(self, info: Mapping[str, NodeInfo], plan: Plan, sizes: Sizes, target: Target) -> None:
        self._info, self._plan, self._sizes, self._target = info, plan, sizes, target
        self.leaders = _leaders(info, plan)
        self._costs: dict[Switch, tuple[float, float]] = {}
        self._borders: dict[tuple[Switch, Switch], float] = defaultdict(float)
        self._fixed = 0.0
        for name, known in info.items():
            self._add_node(name, known)
        self._touching: dict[Switch, list[tuple[Switch, Switch]]] = defaultdict(list)
        for pair in self._borders:
            for switch in pair:
                self._touching[switch].append(pair)
        self.float_time = self.time(())

    def fastest(
        self, floats: Collection[str] = (), pinned: Collection[str] = (), int8_factor: float = 1
    ) -> set[Switch]:
        """The switches to turn on, with `floats` off and `pinned` on. `int8_factor` scales what int8 kernels take."""
        toll = _WORTH_ROUNDING * self.float_time / max(len(self._costs), 1)
        extra = dict.fromkeys(self._touching, 0.0)
        for switch, (in_float, in_int8) in self._costs.items():
            extra[switch] = in_int8 * int8_factor - in_float + toll * self._plan.nodes[switch.node].adds_noise
        extra |= {Switch(self.leaders[name]): -_FORBIDDEN / 1e3 for name in pinned if name in self.leaders}
        extra |= {Switch(name): _FORBIDDEN for name in floats if name in self.leaders}
        return cheapest_side(extra | {_FLOAT: 1e3 * _FORBIDDEN}, self._borders)

    def time(self, on: Collection[Switch]) -> float:
        return self._fixed + self._sum(on, self._costs, self._borders)

    def time_lost(self, on: set[Switch], nodes: Iterable[str]) -> float:
        """What it costs to turn these nodes to float and leave the others."""
        switches = {Switch(name) for name in nodes} & on
        pairs = {pair: None for switch in sorted(switches) for pair in self._touching[switch]}
        around = on.intersection(switch for pair in pairs for switch in pair) | switches
        return self._sum(around - switches, sorted(switches), pairs) - self._sum(around, sorted(switches), pairs)

    def _sum(self, on: Collection[Switch], switches: Iterable[Switch], pairs: Iterable[tuple[Switch, Switch]]) -> float:
        borders = (self._borders[first, second] for first, second in pairs if first in on and second not in on)
        return sum(self._costs[switch][switch in on] for switch in switches) + sum(c for c in borders if c < _FORBIDDEN)

    def _switch(self, node: ir.Node | None) -> Switch:
        return Switch(self.leaders[name_of(node)]) if node is not None and node.name in self.leaders else _FLOAT

    def _layout(self, node: ir.Node | None) -> Switch | None:
        if spec_of(node).layer == CONVOLUTION:
            return self._switch(node)
        return Switch(name_of(node), layout=True) if node is not None and spec_of(node).keeps_layout else None

    def _add_node(self, name: str, info: NodeInfo) -> None:
        node, planned, switch = info.node, self._plan.nodes[name], self._switch(info.node)
        in_float, in_int8 = node_costs(self._target, node, info.layer, self._sizes)
        convolutions = [source for source in node.predecessors() if spec_of(source).layer == CONVOLUTION]
        if spec_of(node).fuses_into_convolution and convolutions:
            self._border(self._switch(convolutions[0]), switch, in_float)
            in_float = 0.0
        if switch == _FLOAT:
            self._fixed += in_float
        elif switch.node == name:
            self._costs[switch] = in_float, in_int8
        for position, value in enumerate(node.inputs):
            if value is not None and is_float(value) and not is_constant(value) and not spec_of(node).reads_shape:
                self._add_edge(value, node, planned, position)
        for value in node.outputs:
            if value.is_graph_output() and value.name in planned.writes:
                self._border(switch, _FLOAT, self._pass(value, self._target.dequantize + self._target.relayout / 3))

    def _add_edge(self, value: ir.Value, reader: ir.Node, planned: NodePlan, position: int) -> None:
        source, share = value.producer(), 1 / len(value.consumers())
        int8_only = source is not None and value.name in self._plan.nodes[name_of(source)].writes
        makes = self._switch(source) if int8_only else _FLOAT
        takes = (
            self._switch(reader)
            if position in planned.reads or (planned.format.quantizes_input and not position)
            else _FLOAT
        )
        self._border(makes, takes, self._pass(value, self._target.dequantize))
        self._border(takes, makes, share * self._pass(value, self._target.quantize))
        # Only a layer asks for quantized inputs; another node needs someone else to have done so.
        if int8_only and not planned.layer and not any(self._info[name_of(node)].layer for node in value.consumers()):
            self._border(takes, makes, _FORBIDDEN)
        before, after = self._layout(source), self._layout(reader)
        if len(self._sizes.shape(value)) == 4 and (before or after):
            relayout = share * self._pass(
                value, self._target.relayout if before and after else self._target.relayout / 3
            )
            self._border(before or _FLOAT, after or _FLOAT, relayout)
            self._border(after or _FLOAT, before or _FLOAT, relayout)

    def _pass(self, value: ir.Value, per_element: float) -> float:
        source = value.producer()
        runs = self._sizes.runs(source) if source else 1.0
        return runs * self._target.node + per_element * self._sizes.elements(value)

    def _border(self, inside: Switch, outside: Switch, cost: float) -> None:
        if inside not in (outside, _FLOAT):
            self._borders[inside, outside] += cost


def _leaders(info: Mapping[str, NodeInfo], plan: Plan) -> dict[str, str]:
    """For each node on an int8 kernel, the node that it goes with: itself, unless it is that node's Relu or bias."""
    leaders = {}
    for name, planned in plan.nodes.items():
        if planned.format.own_kernel:
            source = info[name].node.inputs[0]
            absorbed = info[name].rule.clamps and source is not None and source.name in plan.unclamped
            leaders[name] = name_of(source.producer() or source) if source is not None and absorbed else name
    return leaders
