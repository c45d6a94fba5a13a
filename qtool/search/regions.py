"""Which regions of the graph are faster in int8: what the kernels save, against what their borders cost."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qtool.formats.format import NodePlan
from qtool.graph.query import is_constant, is_float, name_of, operand
from qtool.numerics.cut import cheapest_side
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.sizes import Sizes
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.targets.costs import layer_shape, node_costs, time_saved_by_storing
from qtool.targets.kernels import is_blocked
from qtool.targets.target import INT8_PRICES, Target

_FORBIDDEN = 1e15
# Every rounding costs some fidelity. Together, the nodes that round must save this share of the time to be worth it.
_WORTH_ROUNDING = 0.02
# Prices are off by about this much, and a border also spoils things that have no price. Float gets the benefit.
_KERNEL_DOUBT, _BORDER_DOUBT = 1.05, 1.2
_UNALIGNED_REORDERS = 3  # a border keeps the float side from being padded to whole blocks, and so from staying in them
_REMEMBERED = 32


class Switch(NamedTuple):
    """Whether a node runs in int8; or, with `layout`, whether its data is channels-last, as in int8 convolutions."""

    node: str
    layout: bool = False


_FLOAT = Switch("")  # stands for all that cannot be in int8


class Regions:
    """A node is in int8 or not, and pays for each border with one that differs: a minimum cut settles them all."""

    def __init__(
        self, info: Mapping[str, NodeInfo], plan: Plan, sizes: Sizes, target: Target, dearer: Mapping[str, float]
    ) -> None:
        """`dearer` has how many times their price some nodes take in int8."""
        self._dearer = dearer
        self._info, self._plan, self._sizes, self._target = info, plan, sizes, target
        self.leaders = _leaders(info, plan)
        self._costs: dict[Switch, tuple[float, float]] = {}
        self._borders: dict[tuple[Switch, Switch], float] = defaultdict(float)
        self._reorders: dict[Switch, float] = defaultdict(float)  # paid while a switch is off
        self._blocked: set[ir.Node | None] = set()  # the nodes whose float kernels keep channels in blocks
        self._hosts: dict[ir.Node, ir.Node] = {}
        self._readers: dict[ir.Value, tuple[float, bool]] = {}  # the share of each, and whether one is a layer
        self._fixed = 0.0
        # What float layers gain from stored weights.
        self.storing = {
            name: time_saved_by_storing(target, known.node, known.layer, sizes) for name, known in info.items()
        }
        for name, known in info.items():
            self._add_node(name, known)
        self._touching: dict[Switch, list[tuple[Switch, Switch]]] = defaultdict(list)
        for pair in self._borders:
            for switch in pair:
                self._touching[switch].append(pair)
        self._fixed += self._reorders.pop(_FLOAT, 0.0)
        self.float_time = self.time(())
        self._solved: dict[tuple[frozenset[str], frozenset[str], float], set[Switch]] = {}

    def fastest(
        self, floats: Collection[str] = (), pinned: Collection[str] = (), int8_factor: float = 1
    ) -> set[Switch]:
        """The switches to turn on, with `floats` off and `pinned` on. `int8_factor` scales what int8 kernels take."""
        key = frozenset(floats), frozenset(pinned), int8_factor
        if key not in self._solved:
            if len(self._solved) >= _REMEMBERED:
                del self._solved[next(iter(self._solved))]
            self._solved[key] = self._solve(floats, pinned, int8_factor)
        return set(self._solved[key])

    def _solve(self, floats: Collection[str], pinned: Collection[str], int8_factor: float) -> set[Switch]:
        toll = _WORTH_ROUNDING * self.float_time / max(len(self._costs), 1)
        extra = dict.fromkeys(self._touching, 0.0)
        for switch, (in_float, in_int8) in self._costs.items():
            extra[switch] = (
                in_int8 * int8_factor * _KERNEL_DOUBT - in_float + toll * self._plan.nodes[switch.node].adds_noise
            )
            extra[switch] += max(self.storing[switch.node], 0.0)
        for switch, cost in self._reorders.items():
            extra[switch] = extra.get(switch, 0.0) - cost
        extra |= {Switch(self.leaders[name]): -_FORBIDDEN / 1e3 for name in pinned if name in self.leaders}
        extra |= {Switch(name): _FORBIDDEN for name in floats if name in self.leaders}
        borders = {pair: cost * _BORDER_DOUBT for pair, cost in self._borders.items()}
        return cheapest_side(extra | {_FLOAT: 1e3 * _FORBIDDEN}, borders)

    def time(self, on: Collection[Switch]) -> float:
        return self._fixed + self._sum(on, self._costs | self._reorders, self._borders)

    def time_lost(self, on: set[Switch], nodes: Iterable[str]) -> float:
        """What it costs to turn these nodes to float and leave the others."""
        switches = {Switch(name) for name in nodes} & on
        pairs = {pair: None for switch in sorted(switches) for pair in self._touching[switch]}
        around = on.intersection(switch for pair in pairs for switch in pair) | switches
        return self._sum(around - switches, sorted(switches), pairs) - self._sum(around, sorted(switches), pairs)

    def _sum(self, on: Collection[Switch], switches: Iterable[Switch], pairs: Iterable[tuple[Switch, Switch]]) -> float:
        borders = (self._borders[first, second] for first, second in pairs if first in on and second not in on)
        return sum(self._own(switch, switch in on) for switch in switches) + sum(c for c in borders if c < _FORBIDDEN)

    def _own(self, switch: Switch, is_on: bool) -> float:
        in_float, in_int8 = self._costs.get(switch, (0.0, 0.0))
        return in_int8 if is_on else in_float + self._reorders.get(switch, 0.0)

    def _switch(self, node: ir.Node | None) -> Switch:
        return Switch(self.leaders[name_of(node)]) if node is not None and node.name in self.leaders else _FLOAT

    def _layout(self, node: ir.Node | None) -> Switch | None:
        if spec_of(node).layer == CONVOLUTION:
            return self._switch(node)
        return Switch(name_of(node), layout=True) if node is not None and spec_of(node).keeps_layout else None

    def _add_node(self, name: str, info: NodeInfo) -> None:
        node, planned, switch = info.node, self._plan.nodes[name], self._switch(info.node)
        format_name = planned.weight_format.name if planned.weight_format else INT8_PRICES
        in_float, in_int8 = node_costs(self._target, node, info.layer, self._sizes, format_name)
        if self._is_blocked(info):
            self._blocked.add(node)
        if (host := self._host(node)) is not None:
            self._hosts[node] = host
            self._border(self._switch(host), switch, in_float)
            in_float = 0.0
        if switch == _FLOAT:
            self._fixed += in_float
        elif switch.node == name:
            self._costs[switch] = in_float, in_int8 * self._dearer.get(name, 1.0)
        for position, value in enumerate(node.inputs):
            if value is not None and is_float(value) and not is_constant(value) and not spec_of(node).reads_shape:
                self._add_edge(value, node, planned, position)
        for value in node.outputs:
            if value.is_graph_output() and value.name in planned.writes:
                self._border(switch, _FLOAT, self._pass(value, self._target.passes.dequantize))

    def _host(self, node: ir.Node) -> ir.Node | None:
        """The convolution that takes this node in while both are float. A clamp can follow what it has taken in."""
        spec, sources = spec_of(node), node.predecessors()
        if any(spec_of(source).is_ramp and operand(source, 0) in node.inputs for source in sources):
            # A blocked convolution takes in a whole hard-swish, and its gate's price stands for that pass.
            return next((source for source in sources if spec_of(source).layer and source in self._blocked), None)
        hosts = [source for source in sources if spec_of(source).layer == CONVOLUTION]
        hosts += [self._hosts[source] for source in sources if spec.clamps and source in self._hosts]
        # With a second reader, as in SiLU, the convolution must write its output as it is.
        hosts = [host for host in hosts if len(host.successors()) == 1]
        return hosts[0] if hosts and spec.fuses_into_convolution else None

    def _is_blocked(self, info: NodeInfo) -> bool:
        node, spec, block = info.node, spec_of(info.node), self._target.channel_block
        if spec.layer:
            shape = layer_shape(node, info.layer, self._sizes)
            # Between float convolutions, channels that fit no block are padded until they do.
            padded = shape and shape.groups == 1 and operand(node, 0).producer() in self._blocked
            return shape is not None and is_blocked(shape._replace(inputs=block) if padded else shape, block)
        maps = [value for value in node.inputs if value and not is_constant(value) and self._is_map(value)]
        joins_blocks = spec.movement == Movement.JOINS and not any(self._sizes.shape(v)[1] % block for v in maps)
        is_even = spec.channel_wise and len({self._sizes.shape(value) for value in maps}) == 1  # unlike an SE gate
        return (is_even or joins_blocks) and bool(maps) and all(v.producer() in self._blocked for v in maps)

    def _is_map(self, value: ir.Value) -> bool:
        return len(self._sizes.shape(value)) == 4

    def _add_edge(self, value: ir.Value, reader: ir.Node, planned: NodePlan, position: int) -> None:
        if value not in self._readers:
            readers = [self._info[name_of(node)] for node in value.consumers()]
            self._readers[value] = 1 / len(readers), any(known.layer for known in readers)
        source, (share, feeds_layer) = value.producer(), self._readers[value]
        int8_only = source is not None and value.name in self._plan.nodes[name_of(source)].writes
        makes = self._switch(source) if int8_only else _FLOAT
        # A format that finds its input's range at run time reads floats, and has that pass in its own price.
        takes = self._switch(reader) if position in planned.reads else _FLOAT
        self._border(makes, takes, self._pass(value, self._target.passes.dequantize))
        self._border(takes, makes, share * self._pass(value, self._target.passes.quantize))
        # Only a layer asks for quantized inputs; another node needs someone else to have done so.
        if int8_only and not planned.layer and not feeds_layer:
            self._border(takes, makes, _FORBIDDEN)
        if self._is_map(value):
            self._add_layout_change(value, reader, share)

    def _add_layout_change(self, value: ir.Value, reader: ir.Node, share: float) -> None:
        """Int8 convolutions have their channels last, and most float ones in blocks. Plain order lies between."""
        source, passes = value.producer(), self._target.passes
        before, after = self._layout(source) or _FLOAT, self._layout(reader) or _FLOAT
        change, reorder = (share * self._pass(value, price) for price in (passes.transpose, passes.reorder))
        if source in self._blocked and reader in self._blocked:
            change += reorder * (_UNALIGNED_REORDERS if self._sizes.shape(value)[1] % self._target.channel_block else 1)
        elif source in self._blocked or reader in self._blocked:
            self._reorders[before if source in self._blocked else after] += reorder
        self._border(before, after, change)
        self._border(after, before, change)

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
