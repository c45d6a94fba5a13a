"""Judging the same samples alone and in batches. A range that is found at run time makes the two differ."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from qtool.data.regroup import Regrouper, Shapes, sized_by_values
from qtool.feeds import Feed, Outputs, Run
from qtool.metrics.metric import Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.scorecard import Kept, Scorecard, Tallied, summed
from qtool.runtime.session import RuntimeRefusal

AS_GIVEN, ALONE, IN_BATCHES = BATCHINGS = "", "alone", "in batches"
_FLOAT_ROUNDING = 1e-6  # the noise that another order of adding can make, as a share of the signal
_BEYOND_CHANCE = 1 << 23


@dataclass(frozen=True)
class Sampled:
    """A feed, with what is kept of the reference's calls on it.

    `as_fed` has, by batching, the outputs that cannot be compared in that way.
    """

    feed: Feed
    kept: list[Kept]
    shapes: Shapes
    as_fed: dict[str, set[str]] = field(default_factory=dict)


class Batches:
    """Regroups an output only where the reference gives the same that way. `open_reference` returns its run."""

    def __init__(self, regrouper: Regrouper, scorecard: Scorecard, open_reference: Callable[[], Run]) -> None:
        self._regrouper, self._scorecard, self._open_reference = regrouper, scorecard, open_reference
        self._outputs = {name for metric in scorecard.judged for name in metric.outputs}
        self._holds: dict[str, bool] = {}  # by batching, once the reference has tried it
        self._agreed: dict[str, float] = defaultdict(float)  # by batching, the values that it has repeated so far
        self._pads = True

    def groups(self, batching: str, feeds: Mapping[int, Sampled]) -> list[list[int]]:
        """Return the groups of feeds that can run in this way. For `ALONE`, each is one feed."""
        if not self._holds.get(batching, True):
            return []
        inputs, shapes = {i: one.feed for i, one in feeds.items()}, {i: one.shapes for i, one in feeds.items()}
        # Nothing says which sample a row belongs to once another model finds one more or less.
        uncut, reference = sized_by_values(inputs, shapes), functools.cache(self._open_reference)

        @functools.cache
        def differing(*group: int) -> set[str]:
            return self._differing(reference(), batching, [feeds[index] for index in group])

        if batching == ALONE:
            groups = [[index] for index, feed in inputs.items() if self._regrouper.samples(feed) > 1]
        else:
            groups = self._regrouper.groups(inputs, shapes, padded=self._pads)
            padded = (group for group in groups if self._regrouper.needs_padding([inputs[i] for i in group]))
            if any(differing(*group) - uncut for group in padded):
                self._pads = False
                groups = self._regrouper.groups(inputs, shapes, padded=False)
        # A group can agree by chance: it may be silent, or hold no object. Millions of values do not.
        usable = []
        for group in groups:
            as_fed = uncut | (set() if self._agreed[batching] > _BEYOND_CHANCE else differing(*group))
            self._agreed[batching] += -math.inf if as_fed else self._fewest_values([shapes[i] for i in group])
            if not self._holds.setdefault(batching, not as_fed >= self._outputs):
                break
            if not as_fed >= self._outputs:
                usable.append(group)
                for index in group:
                    feeds[index].as_fed.setdefault(batching, set()).update(as_fed)
        return usable

    def run(self, run: Run, batching: str, members: Sequence[Sampled]) -> list[list[Outputs]]:
        """Return the outputs of each member's calls."""
        found = self._regrouped(run, batching, members)
        for one, calls in zip(members, found, strict=True):
            if names := one.as_fed.get(batching):
                for outputs, given in zip(calls, self._regrouper.as_fed(run, one.feed), strict=True):
                    outputs.update({name: given[name] for name in names})
        return found

    def tally(self, run: Run, batching: str, members: Sequence[Sampled]) -> list[Tallied]:
        episodes = zip(members, self.run(run, batching, members), strict=True)
        return [summed(list(map(self._scorecard.compare, one.kept, calls))) for one, calls in episodes]

    def _fewest_values(self, members: Sequence[Shapes]) -> int:
        """Return how many values the smallest of the judged outputs has in all these feeds."""
        calls = [call for shapes in members for call in shapes]
        return min((sum(math.prod(call.get(name, (0,))) for call in calls) for name in self._outputs), default=0)

    def _regrouped(self, run: Run, batching: str, members: Sequence[Sampled]) -> list[list[Outputs]]:
        if batching == ALONE:
            return [self._regrouper.alone(run, members[0].feed, members[0].shapes)]
        return self._regrouper.together(run, [one.feed for one in members], [one.shapes for one in members])

    def _differing(self, reference: Run, batching: str, members: Sequence[Sampled]) -> set[str]:
        """Return the outputs that the reference does not repeat in this way."""
        # The user's function must not see outputs that were cut wrongly.
        metrics, names = [m for m in self._scorecard.metrics if not isinstance(m, OwnMetric)], set[str]()
        try:
            for one, calls in zip(members, self._regrouped(reference, batching, members), strict=True):
                for metric in metrics:
                    tallies = (metric.compare(kept[metric.key], got) for kept, got in zip(one.kept, calls, strict=True))
                    total = sum(tallies, Tally())
                    names.update(metric.outputs if total.noise > _FLOAT_ROUNDING * total.signal else ())
        except (RuntimeRefusal, ValueError, IndexError):  # the model, or the shape of an output, has no such batch
            return self._outputs
        return names


def worse(first: Tallied, second: Tallied) -> Tallied:
    """Return, for each metric, the tally of the worse of two runs of one feed."""
    return {key: max(tally, second[key], key=lambda t: (t.loss, t.changed, -t.after)) for key, tally in first.items()}
