"""The groups of nodes that change their format together."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qtool.config.schema import Choice
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan

# Until it is probed, a rung is taken to leave this share of the noise of one with fewer bits.
RUNG_NOISE = 0.1


class Rung(NamedTuple):
    """A format for a group, with about what it adds to the time and size, as shares of the float model's.

    `noise` is a guess at the share of the lowest rung's noise that it leaves. Only a goal moves a group to a rung that
    is a `last_resort`.
    """

    choice: Choice
    time: float = 0.0
    size: float = 0.0
    noise: float = 1.0
    last_resort: bool = False


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share an input, a weight or a router, and the int8 nodes that follow them.

    `ladder` starts with the format that they have, and each rung above it has more bits.
    """

    layers: tuple[str, ...]
    nodes: tuple[str, ...]
    ladder: tuple[Rung, ...] = field(default=(Rung(Choice()),), compare=False)
    narrow_weights: int = field(default=0, compare=False)  # how many have fewer than 8 bits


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
    return [_group(nodes, plan) for nodes in members.values()]


def _group(nodes: list[str], plan: Plan) -> LayerGroup:
    layers = {name: layer for name in nodes if (layer := plan.nodes[name].layer)}
    narrow = {layer.weights[0].name: layer.size for name, layer in layers.items() if plan.nodes[name].format.bits < 8}
    return LayerGroup(tuple(layers), tuple(nodes), narrow_weights=sum(narrow.values()))
