"""Trying choices on the kept feeds, within a budget that depends on the model and never on the clock."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from qtool.config.schema import FLOAT, OBSERVE, Choice, Choices
from qtool.graph.query import initializers
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Plan
from qtool.tune.judge import Judge, Score
from qtool.tune.regions import adds_noise
from qtool.tune.workbench import Workbench

# Nanoseconds of float running time on the reference CPU.
_PER_COMPARISON, _PER_PROBE, _PROBING = 2.5e9, 0.35e9, 36e9
_QUICK_PROBE = 0.5e9
_MAX_PROBES, _MIN_PROBES = 64, 6


@dataclass(frozen=True)
class Unit:
    """Nodes that go to float together: layers that share an input or a weight, and the int8 nodes that follow them."""

    layers: tuple[str, ...]
    nodes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.nodes[0]


def find_units(facts: Mapping[str, Facts], plan: Plan) -> list[Unit]:
    members: dict[str, list[str]] = defaultdict(list)
    unit_of: dict[str, str] = {}  # by node, weight, or input of a product
    for name, step in plan.steps.items():
        if step.layer and step.int8:
            shared = [f"weight {weight.name}" for weight in step.layer.weights]
            shared += [f"input {step.layer.input}"] if step.layer.channel_axis == -1 else []
            unit = next((unit_of[key] for key in shared if key in unit_of), name)
            unit_of |= dict.fromkeys([name, *shared], unit)
        elif step.int8 and step.form != Form.OPERAND:
            sources = (unit_of[source.name] for source in facts[name].node.predecessors() if source.name in unit_of)
            unit_of[name] = next(sources, name)
        if name in unit_of and adds_noise(step):
            members[unit_of[name]].append(name)
    return [Unit(tuple(n for n in nodes if plan.steps[n].layer), tuple(nodes)) for nodes in members.values()]


class Trials:
    def __init__(self, bench: Workbench, judge: Judge, float_time: float) -> None:
        self.bench, self.judge = bench, judge
        self._compared = min(max(math.ceil(_PER_COMPARISON / max(float_time, 1)), 4), judge.aside)
        self._probed = min(max(math.ceil(_PER_PROBE / max(float_time, 1)), 2), judge.aside)
        loading = sum(tensor.nbytes for _, tensor in initializers(bench.model)) + 4e5 * len(bench.facts)
        probe = loading + float_time * self._probed
        self.probes = int(min(max(_PROBING / probe, _MIN_PROBES), _MAX_PROBES))
        self.probes_are_quick = probe < _QUICK_PROBE
        self._scores: dict[object, Score] = {}

    def measure(self, choices: Choices) -> Score:
        """On all the kept feeds."""
        return self._score(choices, len(self.judge.feeds))

    def compare(self, choices: Choices) -> Score:
        """On enough feeds to tell two candidates apart."""
        return self._score(choices, self._compared)

    def probe(self, choices: Choices, nodes: Collection[str]) -> Score:
        """With only these nodes rounding anything, on a few feeds."""
        changes = {}
        for name, step in self.bench.plan(choices).steps.items():
            if name not in nodes and step.form != Form.FLOAT and adds_noise(step):
                changes[name] = Choice(path=FLOAT, store=False)
            elif name in nodes and not step.layer:
                changes[name] = Choice(path=OBSERVE)
        return self._score(choices.with_nodes(changes), self._probed)

    def _score(self, choices: Choices, count: int) -> Score:
        key = choices.common, frozenset(choices.nodes.items()), count
        if key not in self._scores:
            self._scores[key] = self.judge.score(self.bench.build(self.bench.plan(choices)), count)
        return self._scores[key]
