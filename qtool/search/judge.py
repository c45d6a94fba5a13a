"""Comparing a candidate's outputs with those of the user's own model."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from qtool.data.regroup import Regrouper, may_take_batches, shapes_of
from qtool.feeds import Feed, Outputs, Run, Workload
from qtool.metrics.batches import AS_GIVEN, Batches, Sampled
from qtool.metrics.goals import Goal
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.reference import Reference
from qtool.metrics.scorecard import Kept, Scorecard, Tallied, summed, take_clues
from qtool.numerics.fidelity import noise_ratio
from qtool.progress import track

# A goal must hold by half a decibel, since other data and other CPUs differ by about that. The confidence margin
# that few or uneven feeds call for is at most 3 dB.
MARGIN, MAX_MARGIN = 1 / noise_ratio(0.5), 1 / noise_ratio(3)


class Distance(NamedTuple):
    """For each output that steers, its noise in multiples of what its goals allow.

    `excess` must stay within 1, and `upper` adds the confidence margin to it. `goal` is the hardest to meet.
    """

    excess: np.ndarray
    upper: np.ndarray
    goal: Goal | None


class Judge:
    """Runs the reference once on the feeds, and keeps what the metrics need of its outputs."""

    def __init__(
        self,
        reference: Reference,
        feeds: Sequence[Feed],
        labels: Sequence[np.ndarray | None],
        workload: Workload,
        make_scorecard: Callable[[Sequence[Call]], Scorecard],
        reopen: Callable[[], Run],
    ) -> None:
        """`reopen` returns a run of the reference, which is too large to hold on to."""
        self._feeds, self._workload = feeds, workload
        # A call's outputs can depend on the calls before it: through a state, or through the random numbers they drew.
        self._in_order = workload.ordered or reference.is_random
        self.first_calls_stand_alone = not (self._in_order and workload.state)
        episodes = zip(
            workload.episodes(reference.run, track(feeds, "running the float model", len(feeds))), labels, strict=True
        )
        calls = ([Call(feed, outputs, known) for feed, outputs in episode] for episode, known in episodes)
        first = take_clues(calls, lambda episode: episode[0].outputs)
        self.scorecard = make_scorecard([episode[0] for episode in first])
        self.outputs = {name for metric in self.scorecard.metrics for name in metric.outputs}
        self.first_calls: list[Feed] = []  # each feed's, with all its inputs
        self._sampled: list[Sampled] = []
        for feed, episode in zip(feeds, itertools.chain((first.pop(0) for _ in range(len(first))), calls), strict=True):
            self.first_calls.append(episode[0].feed)
            shapes = shapes_of([call.outputs for call in episode], self.outputs)
            self._sampled.append(Sampled(feed, [self.scorecard.keep(call) for call in episode], shapes))
        self.scorecard.fit([kept for one in self._sampled for kept in one.kept])
        self.takes_batches = may_take_batches(reference.inputs, workload)
        regrouper = Regrouper(() if reference.is_random else reference.inputs, workload)
        self._batches, self._groups = Batches(regrouper, self.scorecard, reopen), dict[Hashable, list[list[int]]]()
        self._goals = self.scorecard.goals or self.scorecard.defaults
        # The user's function may look at any output. A goal on a metric without a loss goes with the output's first.
        steering = [metric for metric in self.scorecard.judged if metric.has_loss]
        first_of = {metric.name: metric for metric in reversed(steering)}

        def bears_on(goal: Goal, metric: Metric) -> bool:
            own = goal.metric if goal.metric.has_loss else first_of[goal.metric.name]
            return isinstance(own, OwnMetric) or own.key == metric.key

        steered = {metric.key: [goal for goal in self._goals if bears_on(goal, metric)] for metric in steering}
        self._steered = {key: goals for key, goals in steered.items() if goals or not self._goals}
        self.comparisons = self.compared_values = 0  # for a budget to count

    def tally(self, run: Run, feeds: range, batching: str = AS_GIVEN) -> list[Tallied]:
        """Feeds that cannot be regrouped in this way run as they are given."""
        found: dict[int, Tallied] = {}
        for group in self.groups(feeds, batching):
            episodes = self._batches.run(run, batching, [self._sampled[index] for index in group])
            found |= {index: self._compare_calls(index, calls) for index, calls in zip(group, episodes, strict=True)}
        rest = [index for index in range(0 if self._in_order else feeds.start, feeds.stop) if index not in found]
        for index, episode in zip(rest, self._workload.episodes(run, (self._feeds[i] for i in rest)), strict=True):
            if index in feeds:
                found[index] = self._compare_calls(index, [got for _, got in episode])
        return [found[index] for index in feeds]

    def groups(self, feeds: range, batching: str) -> list[list[int]]:
        if batching != AS_GIVEN and (feeds, batching) not in self._groups:
            self._groups[feeds, batching] = self._batches.groups(batching, {i: self._sampled[i] for i in feeds})
        return self._groups.get((feeds, batching), [])

    def tally_first_call(self, index: int, got: Outputs) -> Tallied:
        return self._compare(self._sampled[index].kept[0], got)

    def loss(self, feeds: Sequence[Tallied]) -> np.ndarray:
        """Return each steering output's smooth loss. Outlier feeds have less say in it, so that it ranks steadily."""
        return np.array([_steady_loss([feed[name] for feed in feeds]) for name in self._steered])

    def distance(self, feeds: Sequence[Tallied], verdict: Sequence[Tallied]) -> Distance:
        """`verdict` has those of the feeds that will give the verdict too, on which the goals must hold as judged."""
        found = {id(goal): self._excess(goal, feeds, verdict) for goal in self._goals}
        worst = [np.max([(0.0, 0.0), *(found[id(goal)] for goal in goals)], axis=0) for goals in self._steered.values()]
        excess, upper = np.reshape(worst, (-1, 2)).T
        hardest = max(self._goals, key=lambda goal: found[id(goal)], default=None)
        return Distance(excess * bool(self.scorecard.goals), upper, hardest)

    def _compare_calls(self, index: int, calls: Sequence[Outputs]) -> Tallied:
        return summed([self._compare(kept, got) for kept, got in zip(self._sampled[index].kept, calls, strict=True)])

    def _compare(self, kept: Kept, got: Outputs) -> Tallied:
        self.comparisons += sum(part is not None for part in kept.values())
        self.compared_values += sum(getattr(got.get(name), "size", 0) for name in self.outputs)
        return self.scorecard.compare(kept, got)

    def _excess(self, goal: Goal, feeds: Sequence[Tallied], verdict: Sequence[Tallied]) -> tuple[float, float]:
        if (smooth := goal.smooth([feed[goal.metric.key] for feed in feeds])) is None:
            return 0.0, 0.0
        expected = goal.excess(smooth.value)
        excess = expected * MARGIN
        if verdict and not goal.is_expected and (judged := goal.judged([feed[goal.metric.key] for feed in verdict])):
            excess = max(excess, goal.excess(judged.value))
        ends = [goal.excess(end) for end in (smooth.low, smooth.high) if end is not None]
        upper = float(np.clip(max(ends, default=math.inf), expected * MARGIN, expected * MAX_MARGIN))
        # The user's metric has no smooth stand-in, so the best of several trials is often just the luckiest.
        return max(excess, upper) if isinstance(goal.metric, OwnMetric) else excess, upper


def _steady_loss(tallies: Sequence[Tally]) -> float:
    loss = float(np.mean([math.sqrt(tally.loss) for tally in tallies])) ** 2
    scale = float(np.mean([tally.loss_scale for tally in tallies]))
    return loss / scale if scale else float(loss > 0)
