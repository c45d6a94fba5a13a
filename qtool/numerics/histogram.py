"""A histogram that needs no range in advance and merges exactly.

A value's bin is the top 16 bits of its float32 form, so every bin is under 1% wide, at any magnitude.
"""

from __future__ import annotations

import numpy as np

_BINS = 1 << 16
_SIGN = 1 << 15
_INFINITE = 0x7F80
_MAX_SAMPLES, _FEW = 1 << 17, 2
# Prime, so that a sample does not keep meeting the same channels or columns.
_STRIDES = (1, 11, 13, 17, 23, 29, 37, 53, 79, 127, 251, 509, 1021, 4093)


class Histogram:
    """Counts of values. `bins` ascend, and only those with a count are listed."""

    def __init__(self, bins: np.ndarray | None = None, counts: np.ndarray | None = None) -> None:
        self._bins = np.zeros(0, np.uint16) if bins is None else bins
        self._counts = np.zeros(0, np.int64) if counts is None else counts
        # Counting takes a pass over all bins, so values wait until there are enough. They all have one weight.
        self._waiting: np.ndarray | None = None
        self._filled = self._weight = 0

    @property
    def bins(self) -> np.ndarray:
        self._count_waiting()
        return self._bins

    @property
    def counts(self) -> np.ndarray:
        self._count_waiting()
        return self._counts

    def add(self, array: np.ndarray, weight: int = 1) -> None:
        """Count the values of a small array, or an even sample of a large one, each `weight` times."""
        flat = np.ascontiguousarray(array, "<f4").reshape(-1)
        stride = next((step for step in _STRIDES if flat.size <= step * _MAX_SAMPLES), _STRIDES[-1])
        keys, weight = flat.view("<u2")[1 :: 2 * stride], stride * weight
        if len(keys) <= _FEW or len(keys) > _MAX_SAMPLES // 2:
            self._count(*_counted(keys, weight))
            return
        if weight != self._weight or self._filled + len(keys) > _MAX_SAMPLES:
            self._count_waiting()
        if self._waiting is None:
            self._waiting = np.empty(_MAX_SAMPLES, np.uint16)
        self._waiting[self._filled : self._filled + len(keys)] = keys
        self._filled, self._weight = self._filled + len(keys), weight

    def merge(self, other: Histogram) -> None:
        self._count(other.bins, other.counts)

    def _count_waiting(self) -> None:
        if self._waiting is not None and self._filled:
            self._count(*_counted(self._waiting[: self._filled], self._weight))
            self._filled = 0

    def _count(self, bins: np.ndarray, counts: np.ndarray) -> None:
        places = self._bins.searchsorted(bins)
        known = self._bins[places.clip(max=len(self._bins) - 1)] == bins if len(self._bins) else places < 0
        self._counts = self._counts.copy()
        self._counts[places[known]] += counts[known]
        if not known.all():
            self._bins = np.insert(self._bins, places[~known], bins[~known])
            self._counts = np.insert(self._counts, places[~known], counts[~known])

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the middles of the bins of finite values, ascending, and their counts."""
        magnitude = self.bins & (_SIGN - 1)
        finite = magnitude < _INFINITE
        middles = (self.bins[finite].astype(np.uint32) << 16 | _SIGN).view(np.float32).astype(np.float64)
        middles[magnitude[finite] == 0] = 0.0
        order = np.argsort(middles, kind="stable")
        return middles[order], self.counts[finite][order]


def _counted(keys: np.ndarray, weight: int) -> tuple[np.ndarray, np.ndarray]:
    if len(keys) < _BINS // 16:
        bins, counts = np.unique(keys, return_counts=True)
    else:
        counts = np.bincount(keys)
        counts = counts[bins := np.flatnonzero(counts != 0)]
    return bins.astype(np.uint16), counts.astype(np.int64) * weight
