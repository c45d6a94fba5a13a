"""Outputs that hold vectors, which people compare with each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import Call, Tally
from qtool.metrics.padding import real_key
from qtool.metrics.signal import FLOOR_DB, Signal

KEPT_NEIGHBOURS = 95.0  # percent


@dataclass(frozen=True)
class Embedding(Signal):
    """Vectors along the last axis. Their agreement is their mean cosine similarity.

    Where a sample has one vector, it also has neighbours among those of the other samples.
    """

    kind = "embedding"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_neighbours": KEPT_NEIGHBOURS}
    answers_are = "vectors"
    has_neighbours = True

    def compare(self, kept: Any, got: Outputs) -> Tally:
        tally, wanted, found = super().compare(kept, got), kept.values, got[self.name]
        real = slice(None) if kept.counted is None else kept.counted[..., 0]
        finite = np.isfinite(wanted[real]).all(-1) & bool(wanted.size)
        tally.answers = tally.changed = int(finite.sum())
        if found.shape == wanted.shape:
            a, b = (side[real][finite].astype(np.float32) for side in (wanted, found))
            lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
            cosines = np.where(lengths > 0, (a * b).sum(-1) / np.maximum(lengths, 1e-30), (a == b).all(-1))
            tally.changed = float(np.sum(1 - np.nan_to_num(cosines).clip(0, 1), dtype=np.float64))
            tally.vectors = [(a, b)] if wanted.ndim < 3 or wanted.shape[1] == 1 else []
        tally.at_risk = tally.changed
        return tally


@dataclass(frozen=True)
class Pooled(Embedding):
    """The vectors of a sample's tokens as one: their mean, or the first. An error that all tokens share survives it."""

    first: bool = False

    def keep(self, wanted: Call) -> Any:
        values, real = wanted.outputs[self.name], wanted.outputs.get(real_key(self.name))
        weights = np.ones(values.shape[:2], bool) if real is None else real
        if self.first:
            weights = weights & (weights.cumsum(-1) == 1)
        return values.shape, weights, super().keep(Call({}, {self.name: _pool(values, weights)}))

    def compare(self, kept: Any, got: Outputs) -> Tally:
        shape, weights, pooled = kept
        found = got[self.name]
        return super().compare(pooled, {self.name: _pool(found, weights) if found.shape == shape else np.zeros((0, 0))})


@dataclass(frozen=True)
class PooledFrames(Pooled):
    """The same for frames or patches that the model cut its input into.

    Those mostly feed another model, and their means lie so close together that hardly any int8 keeps their order.
    """

    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB}


def _pool(tokens: np.ndarray, counted: np.ndarray) -> np.ndarray:
    sums = tokens.sum(1, np.float32, where=counted[..., None])
    return sums / np.maximum(counted.sum(-1, keepdims=True), 1).astype(np.float32)
