"""A histogram that needs no range in advance and merges exactly.

A value's bin is the top 16 bits of its float32 form, so every bin is under 1% wide, at any magnitude.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

_BINS = 1 << 16
_SIGN = 1 << 15
_INFINITE = 0x7F80
_MAX_SAMPLES = 1 << 17
# Prime, so that a sample does not keep meeting the same channels or columns.
_STRIDES = (1, 11, 13, 17, 23, 29, 37, 53, 79, 127, 251, 509, 1021, 4093)


@dataclass
class Histogram:
    bins: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint16))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, array: np.ndarray) -> None:
        """Count the values of a small array, or an even sample of a large one."""
        flat = np.ascontiguousarray(array, np.float32).reshape(-1)
        stride = next((step for step in _STRIDES if flat.size <= step * _MAX_SAMPLES), _STRIDES[-1])
        keys = flat.view(np.uint32)[::stride] >> 16
        if keys.size < _BINS // 8:
            bins, counts = np.unique(keys, return_counts=True)
        else:
            counts = np.bincount(keys)
            bins = np.flatnonzero(counts)
            counts = counts[bins]
        self.merge(Histogram(bins.astype(np.uint16), counts * stride))

    def merge(self, other: Histogram) -> None:
        bins = np.sort(np.concatenate([self.bins, other.bins]), kind="stable")
        bins = bins[np.diff(bins.astype(np.int32), prepend=-1) != 0]
        counts = np.zeros(len(bins), np.int64)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        self.bins, self.counts = bins, counts

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin of finite values, ascending, and its count."""
        magnitude = self.bins & (_SIGN - 1)
        finite = magnitude < _INFINITE
        middles = (self.bins[finite].astype(np.uint32) << 16 | _SIGN).view(np.float32).astype(np.float64)
        middles[magnitude[finite] == 0] = 0.0
        order = np.argsort(middles, kind="stable")
        return middles[order], self.counts[finite][order]
