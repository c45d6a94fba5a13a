"""Trying choices on the kept feeds, and charging the budget for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping

from qtool.config.schema import FLOAT, OBSERVE, Choice, Choices
from qtool.metrics.scorecard import Tallied
from qtool.ops.sizes import Sizes
from qtool.plan.node_info import weight_count
from qtool.plan.types import Plan
from qtool.rewrite.model import rewrite
from qtool.runtime.session import Session
from qtool.search.budget import Budget, loading_seconds, planning_seconds, rounding_seconds
from qtool.search.candidates import Candidates
from qtool.search.evaluator import Evaluation, Evaluator
from qtool.search.segments import Segments
from qtool.search.settings import COMPARISON_SHARE, MAX_PROBES, MIN_FEEDS, PROBING_SHARE

Verdict = Callable[[Evaluation], bool]
_IN_FLOAT, _OBSERVED = Choice(path=FLOAT, store=False), Choice(path=OBSERVE)


class Trials:
    """`seconds` has what each node takes for a feed in float, and `quantized_share` is what is left of that in int8."""

    def __init__(
        self,
        candidates: Candidates,
        evaluator: Evaluator,
        budget: Budget,
        sizes: Sizes,
        seconds: Mapping[str, float],
        quantized_share: float,
        threads: int,
    ) -> None:
        self.candidates, self.evaluator, self.budget = candidates, evaluator, budget
        self.sizes, self._seconds, self._threads = sizes, seconds, threads
        self._nodes = len(candidates.info)
        self._weights = weight_count(candidates.info)
        self._float_feed = max(sum(seconds.values()), 1e-9)
        self._feed = self._float_feed * quantized_share
        self._loading = planning_seconds(self._nodes) + loading_seconds(self._nodes, self._weights)
        affordable = int(COMPARISON_SHARE * budget.total / self._feed)
        self._compared = min(max(affordable, MIN_FEEDS), evaluator.aside)
        affordable = int(PROBING_SHARE * budget.total / MAX_PROBES * 2 / self._float_feed)
        self._probed = min(max(affordable, 1), evaluator.aside)
        self._tallies: dict[Hashable, list[Tallied]] = {}
        self._probes: dict[Hashable, Evaluation] = {}
        self._rounded = 0

    @property
    def comparison_seconds(self) -> float:
        """With the weights rounded anew."""
        return self._loading + rounding_seconds(self._weights) + self._compared * self._feed

    @property
    def measuring_seconds(self) -> float:
        return self._loading + len(self.evaluator.feeds) * self._feed

    def probes_within(self, seconds: float) -> int:
        typical = planning_seconds(self._nodes) + self._loading / 6 + 0.6 * self._probed * self._float_feed
        if not self._segments.is_cut:
            typical = self._loading + self._probed * self._float_feed
        return min(int(seconds / typical), MAX_PROBES)

    def measure(self, choices: Choices) -> Evaluation:
        """On all the kept feeds."""
        return self._evaluate(choices, len(self.evaluator.feeds))

    def compare(self, choices: Choices, hopeless: Verdict | None = None) -> Evaluation:
        """On enough feeds to tell two candidates apart, or on fewer once it is clear that this one is `hopeless`."""
        return self._evaluate(choices, self._compared, hopeless)

    def as_probed(self, choices: Choices) -> Evaluation:
        """The whole model, on the feeds that probes use."""
        return self.evaluator.evaluate(self._evaluate(choices, max(self._probed, self._compared)).feeds[: self._probed])

    def probe(self, choices: Choices, nodes: Collection[str]) -> Evaluation:
        """With only these nodes rounding anything, on a few feeds."""
        changes = {}
        for name, planned in self.candidates.plan(choices).nodes.items():
            if name not in nodes and planned.adds_noise:
                changes[name] = _IN_FLOAT
            elif name in nodes and not planned.layer:
                changes[name] = _OBSERVED
        plan = self.candidates.plan(choices.with_nodes(changes))
        if (key := plan.key()) not in self._probes:
            self._probes[key] = self.evaluator.evaluate(self._run_probe(plan))
        return self._probes[key]

    def end_probing(self) -> None:
        """Let go of the segments, which hold the float model's weights."""
        self._segments.close()

    @functools.cached_property
    def _segments(self) -> Segments:
        wanted = {name for metric in self.evaluator.scorecard.metrics for name in metric.outputs}
        feeds = () if self.evaluator.in_order else self.evaluator.first_calls[: self._probed]
        return Segments(self.candidates.model, wanted, feeds, self.sizes, self._seconds, self._threads)

    def _run_probe(self, plan: Plan) -> list[Tallied]:
        if self.evaluator.in_order:
            self._charge(self._loading + self._probed * self._float_feed)
            return list(self.evaluator.tally(Session(self.candidates.build(plan), self._threads).run, self._probed))
        parameters, segments = self.candidates.solver.resolve(plan), self._segments
        rounding = (name for name, planned in plan.nodes.items() if planned.format.rounds)
        biases = (layer.bias[0] for layer in plan.layers().values() if layer.bias)
        span = segments.span([*rounding, *biases, *parameters.rescaled])
        loading = segments.share_of_nodes(span) * self._loading
        self._charge(planning_seconds(self._nodes) + loading + self._probed * segments.seconds_from(span))
        results = segments.run(span, lambda piece: rewrite(piece, plan, parameters))
        return [self.evaluator.tally_first_call(index, outputs) for index, outputs in enumerate(results)]

    def _evaluate(self, choices: Choices, count: int, hopeless: Verdict | None = None) -> Evaluation:
        plan = self.candidates.plan(choices)
        tallies = self._tallies.setdefault(plan.key(), [])
        if len(tallies) < count:
            known, session = len(tallies), Session(self.candidates.build(plan), self._threads)
            for tally in self.evaluator.tally(session.run, count, start=known):
                tallies.append(tally)
                doubled = len(tallies) >= MIN_FEEDS and len(tallies).bit_count() == 1
                if hopeless and doubled and hopeless(self.evaluator.evaluate(tallies)):
                    break
            self._charge(self._loading + (len(tallies) - known) * self._feed)
        return self.evaluator.evaluate(tallies[:count])

    def _charge(self, seconds: float) -> None:
        rounded, self._rounded = self.candidates.solver.rounded - self._rounded, self.candidates.solver.rounded
        self.budget.spent += seconds + rounding_seconds(rounded)
