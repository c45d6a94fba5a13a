"""Each kind of weight tensor as rows: one per output channel, in the order in which the kernel reads it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """`order` lists the weight's axes: the first `channel_axes` of them number the rows, the others run along a row.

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

    def rows(self, weight: np.ndarray) -> np.ndarray:
        return weight.transpose(self.order).reshape(self.channels, -1)

    def weight(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows.reshape([self.shape[i] for i in self.order]).transpose(np.argsort(self.order)))

    def broadcast(self, per_row: np.ndarray) -> np.ndarray:
        """One value per row, shaped to multiply the weight."""
        kept = self.order[: self.channel_axes]
        return per_row.reshape([size if axis in kept else 1 for axis, size in enumerate(self.shape)])

    def spread(self, per_input: np.ndarray) -> np.ndarray:
        """One value per input channel, as [group, K]."""
        grouped = per_input.reshape(self.groups, -1)
        return np.tile(grouped, self.depth // grouped.shape[1])


def layout_for(kind: str, shape: tuple[int, ...], *, transposed: bool = False, groups: int = 1) -> Layout | None:
    """The layout of a weight of this kind, or None if the shape does not fit the kind."""
    rank, spatial = len(shape), tuple(range(2, len(shape)))
    if not all(shape):
        return None
    if kind == "conv" and rank > 2:
        depthwise = shape[1] == 1 and shape[0] == groups
        return Layout(shape, (0, *spatial, 1), paired=not depthwise, groups=groups)
    if kind == "transposed-conv" and rank > 2:
        return Layout(shape, (1, 0, *spatial) if groups == 1 else (0, 1, *spatial))
    if kind == "matrix" and rank == 2:
        return Layout(shape, (0, 1) if transposed else (1, 0), paired=True)
    if kind == "recurrent" and rank == 3:
        return Layout(shape, (0, 1, 2), channel_axes=2, paired=True)
    return Layout(shape, (0, 1)) if kind == "table" and rank == 2 else None
