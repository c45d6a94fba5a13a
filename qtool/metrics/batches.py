"""Judging the same samples alone and in batches. A range that is found at run time makes the two differ."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from qtool.data.regroup import Regrouper, Shapes
from qtool.feeds import Feed, Outputs, Run
from qtool.metrics.scorecard import Kept, Scorecard, Tallied, summed
from qtool.runtime.session import RuntimeRefusal

AS_GIVEN, ALONE, IN_BATCHES = BATCHINGS = "", "alone", "in batches"
_FLOAT_ROUNDING = 1e-6  # the noise that another order of adding can make, as a share of the signal


class Sampled(NamedTuple):
    """A feed, with what is kept of the reference's calls on it."""

    feed: Feed
    kept: list[Kept]
    shapes: Shapes


class Batches:
    """Regroups feeds only where the reference gives the same outputs that way. `open_reference` returns its run."""

    def __init__(self, regrouper: Regrouper, scorecard: Scorecard, open_reference: Callable[[], Run]) -> None:
        self._regrouper, self._scorecard, self._open_reference = regrouper, scorecard, open_reference
        self._holds: dict[str, bool] = {}  # by batching, once the reference has tried it
        self._pads = True

    def groups(self, batching: str, feeds: Mapping[int, Sampled]) -> list[list[int]]:
        """Return the groups of feeds that can run in this way. For `ALONE`, each is one feed."""
        if batching == ALONE:
            groups = [[index] for index, one in feeds.items() if self._regrouper.samples(one.feed) > 1]
        else:
            parts = (
                {index: one.feed for index, one in feeds.items()},
                {index: one.shapes for index, one in feeds.items()},
            )
            groups = self._regrouper.groups(*parts, padded=self._pads)
            # Whether padding is harmless can depend on the lengths, so each such batch is tried.
            padded = [group for group in groups if self._regrouper.needs_padding([feeds[i].feed for i in group])]
            if padded and not self._reference_agrees(batching, padded, feeds):
                self._pads = False
                groups = self._regrouper.groups(*parts, padded=False)
            elif padded:
                self._holds[batching] = True
        if groups and batching not in self._holds:
            self._holds[batching] = self._reference_agrees(batching, groups[:1], feeds)
        return groups if self._holds.get(batching) else []

    def run(self, run: Run, batching: str, members: Sequence[Sampled]) -> list[list[Outputs]]:
        """Return the outputs of each member's calls."""
        if batching == ALONE:
            return [self._regrouper.alone(run, members[0].feed, members[0].shapes)]
        return self._regrouper.together(run, [one.feed for one in members], [one.shapes for one in members])

    def tally(self, run: Run, batching: str, members: Sequence[Sampled]) -> list[Tallied]:
        episodes = zip(members, self.run(run, batching, members), strict=True)
        return [summed(list(map(self._scorecard.compare, one.kept, calls))) for one, calls in episodes]

    def _reference_agrees(self, batching: str, groups: Sequence[Sequence[int]], feeds: Mapping[int, Sampled]) -> bool:
        run = self._open_reference()
        try:
            found = (feed for group in groups for feed in self.tally(run, batching, [feeds[i] for i in group]))
            return all(tally.noise <= _FLOAT_ROUNDING * tally.signal for feed in found for tally in feed.values())
        except (RuntimeRefusal, ValueError, IndexError):  # the model, or the shape of an output, has no such batch
            return False


def worse(first: Tallied, second: Tallied) -> Tallied:
    """Return, for each metric, the tally of the worse of two runs of one feed."""
    return {key: max(tally, second[key], key=lambda t: (t.loss, t.changed, -t.after)) for key, tally in first.items()}
