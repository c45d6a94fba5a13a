"""Which feeds to keep: fair shares for each branch, then for each size in it, each spread evenly over the run.

A feed that loses its place never wins it back as more arrive. So each process can drop feeds on its own, and the
choice among what all of them kept is the choice among all feeds.
"""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Callable, Collection, Hashable, Iterable, NamedTuple

# An input of one number may steer an If. With more values than this it is a counter or a token, and no switch.
MAX_SWITCH_VALUES = 8
VARIES = "varies"
_MIN_FEEDS = 8  # the limit on bytes leaves this many
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class SampleLimits(NamedTuple):
    feeds: int
    size: int | None = None


DEFAULT_LIMITS = SampleLimits(feeds=64, size=512_000_000)


class Traits(NamedTuple):
    """What tells kinds of step apart. `layout` and `scalars` make the branch, and `sizes` the kind within it."""

    layout: str
    scalars: dict[str, str]
    sizes: str

    def branch(self, varying: Collection[str]) -> Hashable:
        return self.layout, tuple(pair for pair in sorted(self.scalars.items()) if pair[0] not in varying)


class Candidate(NamedTuple):
    """A feed without its arrays. Within a kind, the lowest ranks are kept."""

    name: str
    traits: Traits
    rank: float
    size: int
    checksums: dict[str, int]  # by input
    digest: int
    time: int


def digest_of(checksums: dict[str, int]) -> int:
    return zlib.crc32(ascii(checksums).encode())


def rank_of(position: int, seed: int) -> float:
    """Return a rank from 0 to 1, such that the positions with the lowest ranks are evenly spread.

    The ranks are multiples of the golden ratio. Unlike every n-th position, they do not fall in step with a loop in the
    program.
    """
    return (seed / 2**32 + position * _GOLDEN_RATIO) % 1


def varying_scalars(candidates: Iterable[Candidate]) -> set[str]:
    pairs = {pair for candidate in candidates for pair in candidate.traits.scalars.items()}
    counts = Counter(name for name, _ in pairs)
    return {name for name, value in pairs if value == VARIES or counts[name] > MAX_SWITCH_VALUES}


def choose(candidates: Iterable[Candidate], limits: SampleLimits, varying: Collection[str]) -> list[Candidate]:
    by_rank = sorted(candidates, key=lambda candidate: (candidate.rank, candidate.digest, candidate.time))
    distinct = {candidate.digest: candidate for candidate in reversed(by_rank)}
    ordered = [candidate for candidate in by_rank if distinct[candidate.digest] is candidate]
    ordered = _round_robin(ordered, lambda traits: (traits.branch(varying), traits.sizes))
    chosen = _round_robin(ordered, lambda traits: traits.branch(varying))[: limits.feeds]
    size = sum(candidate.size for candidate in chosen)
    while limits.size is not None and size > limits.size and len(chosen) > _MIN_FEEDS:
        size -= chosen.pop().size
    return chosen


def _round_robin(candidates: list[Candidate], group_of: Callable[[Traits], Hashable]) -> list[Candidate]:
    """Return the first candidate of every group, then the second of every group, and so on."""
    taken: Counter[Hashable] = Counter()
    turns = {}
    for candidate in candidates:
        group = group_of(candidate.traits)
        taken[group] += 1
        turns[candidate.name] = taken[group]
    return sorted(candidates, key=lambda candidate: (turns[candidate.name], candidate.rank, candidate.digest))
