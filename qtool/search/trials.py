"""Trying choices on the kept feeds, within a budget that depends on the model and never on the clock."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from qtool.config.schema import FLOAT, OBSERVE, Choice, Choices
from qtool.graph.query import initializers
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.search.candidates import Candidates
from qtool.search.evaluator import Evaluation, Evaluator

# Nanoseconds of float running time on the reference CPU.
_PER_COMPARISON, _PER_PROBE, _PROBING = 2.5e9, 0.35e9, 36e9
_QUICK_PROBE = 0.5e9
_MAX_PROBES, _MIN_PROBES = 64, 6


@dataclass(frozen=True)
class LayerGroup:
    """Nodes that go to float together: layers that share an input or a weight, and the int8 nodes that follow them."""

    layers: tuple[str, ...]
    nodes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.nodes[0]


def find_units(info: Mapping[str, NodeInfo], plan: Plan) -> list[LayerGroup]:
    members: dict[str, list[str]] = defaultdict(list)
    unit_of: dict[str, str] = {}  # by node, weight, or input of a product
    for name, planned in plan.nodes.items():
        if planned.layer and planned.int8:
            shared = [f"weight {weight.name}" for weight in planned.layer.weights]
            shared += [f"input {planned.layer.input}"] if planned.layer.channel_axis == -1 else []
            unit = next((unit_of[key] for key in shared if key in unit_of), name)
            unit_of |= dict.fromkeys([name, *shared], unit)
        elif planned.format.own_kernel:
            sources = (unit_of[source.name] for source in info[name].node.predecessors() if source.name in unit_of)
            unit_of[name] = next(sources, name)
        if name in unit_of and planned.adds_noise:
            members[unit_of[name]].append(name)
    return [LayerGroup(tuple(n for n in nodes if plan.nodes[n].layer), tuple(nodes)) for nodes in members.values()]


class Trials:
    def __init__(self, candidates: Candidates, evaluator: Evaluator, float_time: float) -> None:
        self.candidates, self.evaluator = candidates, evaluator
        self._compared = min(max(math.ceil(_PER_COMPARISON / max(float_time, 1)), 4), evaluator.aside)
        self._probed = min(max(math.ceil(_PER_PROBE / max(float_time, 1)), 2), evaluator.aside)
        loading = sum(tensor.nbytes for _, tensor in initializers(candidates.model)) + 4e5 * len(candidates.info)
        probe = loading + float_time * self._probed
        self.probes = int(min(max(_PROBING / probe, _MIN_PROBES), _MAX_PROBES))
        self.probes_are_quick = probe < _QUICK_PROBE
        self._scores: dict[object, Evaluation] = {}

    def measure(self, choices: Choices) -> Evaluation:
        """On all the kept feeds."""
        return self._score(choices, len(self.evaluator.feeds))

    def compare(self, choices: Choices) -> Evaluation:
        """On enough feeds to tell two candidates apart."""
        return self._score(choices, self._compared)

    def probe(self, choices: Choices, nodes: Collection[str]) -> Evaluation:
        """With only these nodes rounding anything, on a few feeds."""
        changes = {}
        for name, planned in self.candidates.plan(choices).nodes.items():
            if name not in nodes and planned.adds_noise:
                changes[name] = Choice(path=FLOAT, store=False)
            elif name in nodes and not planned.layer:
                changes[name] = Choice(path=OBSERVE)
        return self._score(choices.with_nodes(changes), self._probed)

    def _score(self, choices: Choices, count: int) -> Evaluation:
        key = choices.common, frozenset(choices.nodes.items()), count
        if key not in self._scores:
            self._scores[key] = self.evaluator.score(self.candidates.build(self.candidates.plan(choices)), count)
        return self._scores[key]
