"""Keeping a bounded, even sample of a stream of feeds, whatever its length and order."""

import bisect
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qtool.feeds import Feed

_ALWAYS_KEPT = 2


class Capacity(NamedTuple):
    feeds: int
    bytes: int


USUAL = Capacity(64, 24 << 20)
FOR_STREAMS = Capacity(512, 24 << 20)  # a recurrent model's feeds are small, and its drift needs a long run to show
FOR_STEPS = Capacity(64, 320 << 20)  # a recorded step holds a whole cache, and gives one token
FOR_COUNTING = Capacity(2048, 512 << 20)  # it takes hundreds of answers to show a percent


def content_rank(feed: Feed) -> int:
    """A number that depends on the feed alone, and is as good as random."""
    digest = hashlib.sha256()
    for name in sorted(feed):
        array = feed[name]
        digest.update(np.ascontiguousarray(array.astype(str) if array.dtype == object else array).tobytes())
    return int.from_bytes(digest.digest()[:8])


class Reservoir:
    """Holds the feeds of lowest rank, within a count and a size."""

    def __init__(self, capacity: Capacity = USUAL) -> None:
        self._capacity = capacity
        self._ranked: list[tuple[int, Feed]] = []
        self._bytes = 0

    def offer(self, feed: Feed, rank: int) -> list[Feed]:
        """Returns the feeds that no longer fit."""
        # A copy, since a generator may fill the same buffer again.
        copy = {name: np.array(array, order="C") for name, array in feed.items()}
        bisect.insort(self._ranked, (rank, copy), key=lambda entry: entry[0])
        self._bytes += _size(copy)
        released = self.release_above(self._capacity.feeds)
        while self._bytes > self._capacity.bytes and len(self._ranked) > _ALWAYS_KEPT:
            released += self.release_above(len(self._ranked) - 1)
        return released

    def release_above(self, count: int) -> list[Feed]:
        """Let go of all but `count` feeds, highest rank first."""
        released = [feed for _, feed in reversed(self._ranked[count:])]
        del self._ranked[count:]
        self._bytes -= sum(map(_size, released))
        return released

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return tuple(feed for _, feed in self._ranked)


def sample_of(feeds: Iterable[Feed], capacity: Capacity = USUAL) -> tuple[Feed, ...]:
    reservoir = Reservoir(capacity)
    for feed in feeds:
        reservoir.offer(feed, content_rank(feed))
    return reservoir.feeds


def _size(feed: Feed) -> int:
    return sum(array.nbytes for array in feed.values())
