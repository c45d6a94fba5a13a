"""A weight tensor as rows: one per output channel, in the order in which the kernel reads it."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """How a weight is read as rows.

    `order` lists the weight's axes: the first `channel_axes` of them number the rows, the others run along a row.
    `paired` says whether the kernel multiplies neighbours in pairs, which can saturate.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    channel_axes: int = 1
    paired: bool = False
    groups: int = 1

    @property
    def axis(self) -> int:
        return self.order[0]

    @property
    def channels(self) -> int:
        return math.prod(self.shape[axis] for axis in self.order[: self.channel_axes])

    @property
    def depth(self) -> int:
        return math.prod(self.shape) // self.channels

    @property
    def has_pairs_across_taps(self) -> bool:
        """Return whether some pair holds weights of two positions of a window."""
        inputs = self.shape[self.order[-1]]
        return self.paired and inputs % 2 == 1 and 1 < inputs < self.depth

    def rows(self, weight: np.ndarray) -> np.ndarray:
        return weight.transpose(self.order).reshape(self.channels, -1)

    def weight(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows.reshape([self.shape[i] for i in self.order]).transpose(np.argsort(self.order)))

    def broadcast(self, per_row: np.ndarray) -> np.ndarray:
        """Reshape one value per row so that it multiplies the weight."""
        kept = self.order[: self.channel_axes]
        return per_row.reshape([size if axis in kept else 1 for axis, size in enumerate(self.shape)])

    def spread(self, per_input: np.ndarray) -> np.ndarray:
        """Repeat one value per input channel along a row, and return [group, depth]."""
        grouped = per_input.reshape(self.groups, -1)
        return np.tile(grouped, self.depth // grouped.shape[1])
