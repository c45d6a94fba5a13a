"""Lists the first answers that changed, each traced back to its sample in the user's data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qtool.analysis.fidelity.comparison import ChangedAnswer
from qtool.feeds import Feeds
from qtool.metrics.ctc import CTC
from qtool.metrics.detections import Detections
from qtool.metrics.metric import Call
from qtool.metrics.scorecard import Scorecard, Tallied

_KEPT = 50


class ChangeLog:
    def __init__(self, scorecard: Scorecard, feeds: Feeds) -> None:
        self._scorecard, self._feeds = scorecard, feeds
        self._changes: list[ChangedAnswer] = []
        self._feed = self._samples = 0

    def add(self, first: Call, tallies: Sequence[Tallied]) -> None:
        """Move the changes from the tallies of one feed's calls into the log."""
        state = self._feeds.workload.state.values()
        leading = (len(array) for name, array in first.feed.items() if name not in state and np.ndim(array))
        batch = next(leading, 1) if first.labels is None else len(first.labels)
        listed: set[str] = set()  # an output's other readings would list the same changes again
        for metric in self._scorecard.metrics:
            own = [tallied[metric.key] for tallied in tallies]
            if metric.name in listed:
                for tally in own:
                    tally.changes.clear()
            listed.add(metric.name)
            by_sample = isinstance(metric, CTC | Detections) or sum(tally.answers for tally in own) == batch
            labels = first.labels if metric is self._scorecard.labelled else None
            earlier = 0
            for tally in own:
                for place, before, after in tally.changes[: max(_KEPT - len(self._changes), 0)]:
                    sample = self._samples + place if by_sample else self._samples if batch == 1 else None
                    label = None if labels is None else int(labels[place])
                    where = self._feed, earlier + place, sample
                    self._changes.append(ChangedAnswer(metric.name, *where, before, after, label))
                earlier += round(tally.answers)
                tally.changes.clear()
        self._feed, self._samples = self._feed + 1, self._samples + batch

    def changes(self) -> tuple[ChangedAnswer, ...]:
        return tuple(map(self._located, self._changes))

    def _located(self, change: ChangedAnswer) -> ChangedAnswer:
        """Add the sample's position and file. The first axis numbers the samples only if the counts add up."""
        order, files = self._feeds.sample_order, self._feeds.sample_files
        if change.sample is None or self._samples != len(order):
            return replace(change, sample=None)
        position = int(order[change.sample])
        return replace(change, sample=position, file=str(files[position]) if files else None)
