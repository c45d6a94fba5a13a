"""What is kept of a tensor's values. The size does not grow with the feeds, and two of a kind merge."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qtool.calibration.labels import Provenance
from qtool.feeds import Feed, Workload
from qtool.numerics.histogram import Histogram
from qtool.numerics.ranges import MASK_MAGNITUDE, without_masks

# With fewer feeds than this, a comparison mostly shows which feeds they were.
MIN_FEEDS = 4


@dataclass
class ChannelStatistics:
    """Per channel, for a tensor that a layer with weights reads.

    `runner_up` is the largest magnitude if the feed that holds the record is left out.
    """

    low: np.ndarray
    high: np.ndarray
    runner_up: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    count: int

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> ChannelStatistics:
        axis %= array.ndim
        blocks = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
        rows = blocks[:, :, 0].T if blocks.shape[2] == 1 else np.moveaxis(blocks, 1, 0).reshape(blocks.shape[1], -1)
        with np.errstate(all="ignore"):  # mask values overflow, and their tensors stay float
            sums = rows.sum(axis=1).astype(np.float64), np.einsum("ck,ck->c", rows, rows).astype(np.float64)
        return cls(rows.min(axis=1), rows.max(axis=1), np.zeros(len(rows), np.float32), *sums, rows.shape[1])

    def merged(self, other: ChannelStatistics) -> ChannelStatistics:
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        records = np.maximum(self.high, -self.low), np.maximum(other.high, -other.low)
        runner_up = np.maximum(np.minimum(*records), np.maximum(self.runner_up, other.runner_up))
        with np.errstate(all="ignore"):
            sums = self.total + other.total, self.squares + other.squares
        return ChannelStatistics(*extremes, runner_up, *sums, self.count + other.count)

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def power(self) -> np.ndarray:
        return self.squares / self.count


@dataclass
class TensorStatistics:
    """`least` and `greatest` are the finite extremes; `low` and `high` leave mask values out too."""

    count: int = 0
    least: float = math.inf
    greatest: float = -math.inf
    non_finite: bool = False
    histogram: Histogram = field(default_factory=Histogram)
    channels: dict[int, ChannelStatistics] = field(default_factory=dict)

    def add(self, array: np.ndarray, channel_axes: tuple[int, ...] = ()) -> None:
        if not array.size:
            return
        channels = {axis: ChannelStatistics.of(array, axis) for axis in channel_axes if array.ndim}
        known = next(iter(channels.values()), None)
        extremes = np.array([known.low.min(), known.high.max()] if known else [array.min(), array.max()])
        if not np.isfinite(extremes).all():
            self.non_finite, extremes = True, array[np.isfinite(array)]
        if extremes.size:
            least, greatest = float(extremes.min()), float(extremes.max())
            self.least, self.greatest = min(self.least, least), max(self.greatest, greatest)
            if array.size > 1 << 16:  # a sample can miss the extremes, which weigh most in a range
                self.histogram.add(np.array([least, greatest]))
        self.count += array.size
        self.histogram.add(array)
        self._merge_channels(channels)

    def merge(self, other: TensorStatistics) -> None:
        self.count += other.count
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)
        self.non_finite |= other.non_finite
        self.histogram.merge(other.histogram)
        self._merge_channels(other.channels)

    def _merge_channels(self, others: Mapping[int, ChannelStatistics]) -> None:
        for axis, channels in others.items():
            self.channels[axis] = self.channels[axis].merged(channels) if axis in self.channels else channels

    def _data_extremes(self) -> tuple[float, float]:
        if self.least > self.greatest:
            return 0.0, 0.0
        if max(-self.least, self.greatest) < MASK_MAGNITUDE:
            return self.least, self.greatest
        values = self.histogram.points()[0]
        data = without_masks(values)
        if not data.any():
            return 0.0, 0.0
        return self.least if data[0] else float(values[data][0]), self.greatest if data[-1] else float(values[data][-1])

    @property
    def low(self) -> float:
        return self._data_extremes()[0]

    @property
    def high(self) -> float:
        return self._data_extremes()[1]

    @property
    def masked(self) -> bool:
        """Whether the tensor holds infinity, NaN, or a huge value that stands for infinity."""
        return self.non_finite or (self.count > 0 and self._data_extremes() != (self.least, self.greatest))


@dataclass(frozen=True)
class Calibration:
    """Everything that quantizing needs from the data.

    `held_out` feeds have no part in the statistics: some steer the search, and the others give the verdict. `samples`
    are some of the feeds that the statistics come from.
    """

    model_name: str
    fingerprint: str
    feed_count: int
    tensors: dict[str, TensorStatistics]
    held_out: tuple[Feed, ...] = ()
    samples: tuple[Feed, ...] = ()
    workload: Workload = field(default_factory=Workload)
    skipped_rewrites: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def judging_feeds(self) -> tuple[Feed, ...]:
        return self.held_out or self.samples
