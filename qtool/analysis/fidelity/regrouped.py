"""Compares the same samples alone and in batches, a window of the data at a time."""

import math
from dataclasses import replace

from qtool.analysis.execution.inspected import InspectedModel, running_on
from qtool.data.regroup import Regrouper
from qtool.feeds import Feeds
from qtool.graph.query import input_specs, is_constant, producer
from qtool.metrics.assessment import Assessment, assess, with_batches
from qtool.metrics.batches import ALONE, IN_BATCHES, Batches, Sampled
from qtool.metrics.reference import Reference
from qtool.metrics.scorecard import Scorecard, Tallied

_WINDOW_SAMPLES, _WINDOW_VALUES = 256, 1 << 24
# Another order of adding floats changes the noise by less than this share of it, or of the signal.
_SAME_NOISE, _NO_NOISE = 0.01, 1e-9


class Regrouped:
    """A model that finds no range at run time, and whose first window shows no effect, is not run again after that."""

    def __init__(self, inspected: InspectedModel, reference: Reference, scorecard: Scorecard, feeds: Feeds) -> None:
        self._regrouper = Regrouper(
            () if reference.is_random else reference.inputs, feeds.workload, input_specs(inspected.model)
        )
        self._batches = Batches(self._regrouper, scorecard, lambda: reference.run)
        self._inspected, self._scorecard, self._feeds = inspected, scorecard, feeds
        self._may_depend, self._depends, self._is_settled = _finds_ranges(inspected), False, False
        self._window: dict[int, Sampled] = {}
        self._samples = self._values = 0
        self._given: list[Tallied] = []
        self._found: dict[str, dict[int, Tallied]] = {ALONE: {}, IN_BATCHES: {}}

    def add(self, sampled: Sampled, tallied: Tallied) -> None:
        if self._is_settled:
            return
        self._window[len(self._given)] = sampled
        self._given.append(tallied)
        self._values += sum(array.size for array in sampled.feed.values())
        self._values += sum(math.prod(shape) for call in sampled.shapes for shape in call.values())
        self._samples += self._regrouper.samples(sampled.feed) or 1
        if len(self._window) > 1 and (self._samples >= _WINDOW_SAMPLES or self._values >= _WINDOW_VALUES):
            self._run_window()

    def added_to(self, given: Assessment) -> Assessment:
        self._run_window()
        if not self._depends:
            return given
        regrouped = {
            batching: assess(self._scorecard, [found.get(index, own) for index, own in enumerate(self._given)])
            for batching, found in self._found.items()
            if found
        }
        return replace(with_batches(given, regrouped), batch_dependent=True)

    def _run_window(self) -> None:
        for batching, found in self._found.items():
            for group in self._batches.groups(batching, self._window):
                with running_on(self._inspected.path, self._feeds):
                    tallies = self._batches.tally(
                        self._inspected.session.run, batching, [self._window[i] for i in group]
                    )
                found |= zip(group, tallies, strict=True)
                self._depends |= any(map(_differ, tallies, (self._given[index] for index in group)))
        self._window, self._samples, self._values = {}, 0, 0
        self._is_settled = not (self._depends or self._may_depend)


def _differ(first: Tallied, second: Tallied) -> bool:
    pairs = ((tally, second[key]) for key, tally in first.items())
    return any(abs(a.noise - b.noise) > _SAME_NOISE * max(a.noise, b.noise) + _NO_NOISE * a.signal for a, b in pairs)


def _finds_ranges(inspected: InspectedModel) -> bool:
    nodes = list(inspected.model.graph.all_nodes())
    scales = (node.inputs[1] for node in nodes if node.op_type == "QuantizeLinear")
    computed = any(scale and not is_constant(scale) and not producer(scale, "Constant") for scale in scales)
    return computed or any(node.op_type.startswith("DynamicQuantize") for node in nodes)
