"""Scoring candidates against the outputs of the user's own model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qtool.feeds import Feed, Outputs, Run, Workload
from qtool.metrics.assessment import Assessment, assess
from qtool.metrics.goals import Goal
from qtool.metrics.metric import Call, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.reference import Reference
from qtool.metrics.scorecard import Kept, Scorecard, Tallied, summed, take_clues
from qtool.numerics.estimates import positive_ratio
from qtool.numerics.fidelity import decibels
from qtool.progress import track
from qtool.search.settings import MARGIN, MOST_DOUBT, NOISE_DB


@dataclass(frozen=True)
class Evaluation:
    """For each judged output, its noise in multiples of what its goals allow.

    `least` is what must stay within 1. A few feeds can make most of the noise: `upper` adds the uncertainty that
    this brings. `loss` is the metric's own, with such feeds given less say, and serves to compare two candidates.
    """

    feeds: Sequence[Tallied]
    least: dict[str, float]
    upper: dict[str, float]
    loss: dict[str, float]

    @property
    def excess(self) -> float:
        return max(self.least.values(), default=0.0)

    @property
    def likely_excess(self) -> float:
        """On other data like this."""
        return max(self.upper.values(), default=0.0)

    @property
    def priority(self) -> dict[str, float]:
        return self.upper if any(self.upper.values()) else dict.fromkeys(self.loss, 1.0)

    def doubt_beside(self, other: Evaluation) -> float:
        """How many dB of the gain over a candidate on the same feeds may be chance: about one standard error."""
        output = max(self.priority, key=self.priority.__getitem__)
        sizes = ([math.sqrt(feed[output].loss) for feed in side.feeds] for side in (self, other))
        times = positive_ratio(*sizes)
        spread = times.high / times.value if times.high and times.value else math.sqrt(MOST_DOUBT)
        return max(NOISE_DB, -decibels(spread))

    def gain_over(self, other: Evaluation) -> float:
        """In dB, with the outputs that are closest to their goals counting most."""
        gains = {name: decibels(self.loss[name]) - decibels(other.loss[name]) for name in self.loss}
        weights = {name: self.upper[name] + other.upper[name] + 1e-20 for name in self.loss}
        return sum(gains[name] * weight for name, weight in weights.items()) / sum(weights.values())


class Evaluator:
    """The first `aside` feeds had no part in the ranges. The others can only count against a candidate."""

    def __init__(
        self,
        reference: Reference,
        feeds: Sequence[Feed],
        labels: Sequence[np.ndarray | None],
        aside: int,
        workload: Workload,
        make_scorecard: Callable[[Sequence[Call]], Scorecard],
    ) -> None:
        self.feeds, self.aside, self.workload = feeds, aside, workload
        self.in_order = workload.ordered or reference.is_random  # a call's outputs depend on the calls before it
        episodes = zip(
            workload.episodes(reference.run, track(feeds, "running the float model", len(feeds))), labels, strict=True
        )
        calls = ([Call(feed, outputs, known) for feed, outputs in episode] for episode, known in episodes)
        first = take_clues(calls, lambda episode: episode[0].outputs)
        self.scorecard = make_scorecard([episode[0] for episode in first])
        self.first_calls: list[Feed] = []  # each feed's, with all its inputs
        self._kept: list[list[Kept]] = []
        for episode in itertools.chain((first.pop(0) for _ in range(len(first))), calls):
            self.first_calls.append(episode[0].feed)
            self._kept.append([self.scorecard.keep(call) for call in episode])
        self.scorecard.fit([kept for episode in self._kept for kept in episode])
        self._goals = self.scorecard.goals or self.scorecard.defaults
        own = any(isinstance(goal.metric, OwnMetric) for goal in self._goals)
        # The user's function may look at any output.
        self._steered = {
            metric.name: [
                goal for goal in self._goals if goal.metric.name == metric.name or isinstance(goal.metric, OwnMetric)
            ]
            for metric in self.scorecard.judged
            if own or not self._goals or any(goal.metric.name == metric.name for goal in self._goals)
        }
        self.names = list(self._steered)

    def tally(self, run: Run, count: int, start: int = 0) -> Iterator[Tallied]:
        """Of each feed from `start` up to `count`."""
        first = 0 if self.in_order else start
        episodes = zip(self.workload.episodes(run, self.feeds[first:count]), self._kept[first:], strict=False)
        for episode, kept in itertools.islice(episodes, start - first, None):
            yield summed([self.scorecard.compare(wanted, got) for wanted, (_, got) in zip(kept, episode, strict=True)])

    def tally_first_call(self, index: int, got: Outputs) -> Tallied:
        return self.scorecard.compare(self._kept[index][0], got)

    def evaluate(self, feeds: Sequence[Tallied]) -> Evaluation:
        least, upper = {}, {}
        for name, goals in self._steered.items():
            found = [self._excess(goal, [feed[goal.metric.name] for feed in feeds]) for goal in goals]
            least[name], upper[name] = (max(side) for side in zip((0.0, 0.0), *found, strict=True))
        return Evaluation(feeds, least, upper, {name: _steady([feed[name] for feed in feeds]) for name in self.names})

    def assess(self, evaluation: Evaluation) -> Assessment:
        return assess(self.scorecard, evaluation.feeds[: self.aside], evaluation.feeds[self.aside :])

    def worst_goal(self, evaluation: Evaluation) -> Goal | None:
        def excess(goal: Goal) -> float:
            return self._excess(goal, [feed[goal.metric.name] for feed in evaluation.feeds])[0]

        return max(self._goals, key=excess, default=None)

    def _excess(self, goal: Goal, tallies: Sequence[Tally]) -> tuple[float, float]:
        """A goal is steered by its smooth figure, and must hold as it is judged on the feeds kept aside too."""
        overall, aside = goal.smooth(tallies), goal.judged(tallies if goal.is_expected else tallies[: self.aside])
        if overall is None:
            return 0.0, 0.0
        expected, confirmed = goal.excess(overall.value), goal.excess(aside.value) if aside else 0.0
        counted = goal.type.expect is not None and not goal.default
        least = max(expected * MARGIN, confirmed) if counted else max(expected, confirmed * MARGIN)
        ends = [goal.excess(end) for end in (overall.low, overall.high) if end is not None]
        return least, max(least, float(np.clip(max(ends, default=math.inf), expected * MARGIN, expected * MOST_DOUBT)))


def _steady(tallies: Sequence[Tally]) -> float:
    loss = float(np.mean([math.sqrt(tally.loss) for tally in tallies])) ** 2
    scale = float(np.mean([tally.loss_scale for tally in tallies]))
    return loss / scale if scale else float(loss > 0)
