"""A histogram that needs no range in advance and merges exactly.

A value's bin is the top 16 bits of its float32 form, so every bin is under 1% wide, at any magnitude.
"""

from __future__ import annotations

import numpy as np

_BINS = 1 << 16
_SIGN = 1 << 15
_INFINITE = 0x7F80
_MAX_SAMPLES = 1 << 17
# Prime, so that a sample does not keep meeting the same channels or columns.
_STRIDES = (1, 11, 13, 17, 23, 29, 37, 53, 79, 127, 251, 509, 1021, 4093)


class Histogram:
    """`bins` ascend, and only those with a count are listed."""

    def __init__(self, bins: np.ndarray | None = None, counts: np.ndarray | None = None) -> None:
        self._bins = np.zeros(0, np.uint16) if bins is None else bins
        self._counts = np.zeros(0, np.int64) if counts is None else counts
        # Counting takes a pass over all bins, so values wait until there are enough. By how many each stands for.
        self._waiting: dict[int, list[np.ndarray]] = {}
        self._waiting_size = 0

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
        keys = flat.view("<u2")[1 :: 2 * stride].copy()
        self._waiting.setdefault(stride * weight, []).append(keys)
        self._waiting_size += keys.size
        if self._waiting_size > _MAX_SAMPLES:
            self._count_waiting()

    def merge(self, other: Histogram) -> None:
        self._count_waiting(other)

    def _count_waiting(self, other: Histogram | None = None) -> None:
        if not self._waiting and other is None:
            return
        counts = np.zeros(_BINS, np.int64)
        for weight, keys in self._waiting.items():
            found = np.bincount(np.concatenate(keys))
            counts[: len(found)] += found * weight
        counts[self._bins] += self._counts
        if other is not None:
            counts[other.bins] += other.counts
        bins = np.flatnonzero(counts != 0)
        self._bins, self._counts, self._waiting, self._waiting_size = bins.astype(np.uint16), counts[bins], {}, 0

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin of finite values, ascending, and its count."""
        magnitude = self.bins & (_SIGN - 1)
        finite = magnitude < _INFINITE
        middles = (self.bins[finite].astype(np.uint32) << 16 | _SIGN).view(np.float32).astype(np.float64)
        middles[magnitude[finite] == 0] = 0.0
        order = np.argsort(middles, kind="stable")
        return middles[order], self.counts[finite][order]
