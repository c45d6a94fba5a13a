"""Which of the data's samples each kept feed holds, so that labels can follow the feeds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qtool.calibration.reservoir import content_rank
from qtool.feeds import Feed, Feeds, Workload


@dataclass(frozen=True)
class Provenance:
    """By each kept feed's key: the positions of its samples among the data's `samples`, and their labels if known."""

    samples: int = 0
    positions: Mapping[str, Sequence[int]] = field(default_factory=dict)
    labels: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def order(self) -> list[int]:
        return [position for own in self.positions.values() for position in own]

    def labelled(self, by_position: Mapping[int, int]) -> Provenance:
        return replace(self, labels={key: [by_position[p] for p in own] for key, own in self.positions.items()})

    def labels_of(self, feed: Feed, workload: Workload) -> np.ndarray | None:
        found = self.labels.get(key_of(feed, workload)) if self.labels else None
        return None if found is None else np.array(found, np.int64)


def key_of(feed: Feed, workload: Workload) -> str:
    """Without the state, which a feed gains on its way through a stream."""
    return f"{content_rank({name: array for name, array in feed.items() if name not in workload.state.values()}):x}"


def trace_provenance(read: Sequence[tuple[str, int]], kept: Iterable[Feed], feeds: Feeds) -> Provenance:
    """`read` has each feed's key and the length of its first axis, which is its number of samples unless that is 1."""
    counts = [count for _, count in read]
    samples, whole = len(feeds.sample_order), feeds.count in (None, len(read))
    if whole and sum(counts) != samples:
        counts = [samples // len(read)] * len(read)
    if sum(counts) > samples or (whole and sum(counts) != samples):
        return Provenance()
    wanted, ends = {key_of(feed, feeds.workload) for feed in kept}, np.cumsum(counts)
    spans = ((key, end - count, end) for (key, _), count, end in zip(read, counts, ends, strict=True) if key in wanted)
    return Provenance(feeds.sample_count, {key: list(map(int, feeds.sample_order[a:b])) for key, a, b in spans})
