"""The groups of nodes that change their format together."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qtool.config.schema import Choice
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan


class Rung(NamedTuple):
    """A format for a group, with about what it adds to the time and size, as shares of the float model's."""

    choice: Choice
    time: float = 0.0
    size: float = 0.0


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share an input, a weight or a router, and the int8 nodes that follow them.

    `ladder` starts with the format that they have, and each rung above it has more bits.
    """

    layers: tuple[str, ...]
    nodes: tuple[str, ...]
    ladder: tuple[Rung, ...] = field(default=(Rung(Choice()),), compare=False)


def noisy_groups(info: Mapping[str, NodeInfo], plan: Plan) -> list[LayerGroup]:
    """Return all nodes that round anything, in groups and in the order of the graph."""
    members: dict[str, list[str]] = defaultdict(list)
    group_of: dict[str, str] = {}  # by node, weight, or input of a product
    for name, planned in plan.nodes.items():
        if planned.layer and planned.format.rounds:
            shared = [f"weight {weight.name}" for weight in planned.layer.weights]
            shared += [f"input {planned.layer.input}"] if planned.int8 and planned.layer.channel_axis == -1 else []
            shared += [f"router {planned.layer.router}"] if planned.layer.router else []
            group = next((group_of[key] for key in shared if key in group_of), name)
            group_of |= dict.fromkeys([name, *shared], group)
        elif planned.format.own_kernel:
            sources = [source.name for source in info[name].node.predecessors()]
            group_of[name] = next((group_of[s] for s in sources if s in group_of and plan.nodes[s].int8), name)
        if name in group_of and planned.adds_noise:
            members[group_of[name]].append(name)
    return [LayerGroup(tuple(n for n in nodes if plan.nodes[n].layer), tuple(nodes)) for nodes in members.values()]
