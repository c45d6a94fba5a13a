"""Rows of logits: what a softmax sees of them, how close their calls are, and how far two distributions lie apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_NEGLIGIBLE_NATS = 50.0  # a class this many nats below the best has no chance, and may be masked
# Of a row longer than `_MAX_WHOLE_ROW`, the likeliest classes are kept, and an even sample of the others.
_MAX_WHOLE_ROW, _LIKELIEST, _OTHERS = 2048, 64, 192
_LEAST_PROBABILITY = 1e-30
# The density of close calls is read off this share of the answers, and off this many at least.
_CLOSE_SHARE, _MIN_CLOSE = 0.05, 20
# A confident model has far more margins above this many nats than near zero. Then fewer close calls must do.
_CONFIDENT_MARGIN, _FEWEST_CLOSE = 4.0, 3


class Sample(NamedTuple):
    """The classes that stand for each row's distribution, and the probability that each stands for."""

    ids: np.ndarray | None  # None for all
    weights: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray) -> Sample:
        probabilities = softmax(logits)
        if logits.shape[-1] <= _MAX_WHOLE_ROW:
            return cls(None, probabilities)
        likeliest = np.argpartition(probabilities, -_LIKELIEST)[:, -_LIKELIEST:]
        weights = np.take_along_axis(probabilities, likeliest, -1)
        # A floor, so that no class is drawn twice over where the rest is masked.
        np.fmax(probabilities, _LEAST_PROBABILITY, out=probabilities)
        np.put_along_axis(probabilities, likeliest, 0, -1)
        running = np.cumsum(probabilities, -1, out=probabilities)
        marks = ((np.arange(_OTHERS) + 0.5) / _OTHERS).astype(np.float32)
        others = np.array([row.searchsorted(marks * row[-1]) for row in running], int).reshape(-1, _OTHERS)
        rest = np.repeat(running[:, -1:] / _OTHERS, _OTHERS, axis=1)
        rest[rest < 2 * _LEAST_PROBABILITY * logits.shape[-1]] = 0
        return cls(np.hstack([likeliest, others]).astype(np.int32), np.hstack([weights, rest]))

    def take(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.ids is None else np.take_along_axis(rows, self.ids, -1)

    def classes(self, places: np.ndarray) -> np.ndarray:
        return places if self.ids is None else self.ids[np.arange(len(places)), places]

    def divergence(self, wanted: np.ndarray, got: np.ndarray, best: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        """Return each row's KL divergence. `best` and `peaks` are the argmax and the maximum of the whole of `got`."""
        with np.errstate(all="ignore"):
            wanted, got = wanted.astype(np.float64), got - peaks[:, None].astype(np.float64)
            weights = self.weights / self.weights.sum(-1, np.float64, keepdims=True)
            top = wanted.max(-1, keepdims=True)
            log_probabilities = wanted - top + np.log(np.take_along_axis(weights, wanted.argmax(-1)[:, None], -1))
            counted = (weights > _LEAST_PROBABILITY) & (wanted > top - 1e3)
            shifts = np.where(counted, np.maximum(got, -1e3) - log_probabilities, 0)
            total = (counted * weights * np.exp(shifts)).sum(-1)
            # A class that had no chance, or that the sample lacks, may have one now.
            total += (np.exp(got) * ~counted).sum(-1) if self.ids is None else (self.ids != best[:, None]).all(-1)
            return np.maximum(np.log(total) - (weights * shifts).sum(-1), 0)


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        probabilities = logits - logits.max(-1, keepdims=True, initial=-np.inf)
        np.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(-1, keepdims=True)
    return probabilities


def centred(wanted: np.ndarray, got: np.ndarray, *, with_shift: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays without what a softmax ignores: each row's offset, and classes far below the best in both.

    `with_shift`, the offset is still no signal, but a change of it is noise.
    """
    with np.errstate(all="ignore"):
        sides = [np.maximum(side - side.max(-1, keepdims=True), -1e4) for side in (wanted, got)]
    # The two best always count, however wide the logits are spread.
    second = np.where(sides[0] < 0, sides[0], -np.inf).max(-1, keepdims=True)
    reach = np.minimum(-_NEGLIGIBLE_NATS, np.where(second > -1e3, second, 0))
    counted = (sides[0] >= reach) | (sides[1] >= -_NEGLIGIBLE_NATS / 2)
    count = counted.sum(-1, keepdims=True)
    first, other = (counted * (side - (side * counted).sum(-1, keepdims=True) / count) for side in sides)
    if with_shift:
        other = np.where(counted, first + np.clip(_finite(got) - _finite(wanted), -1e4, 1e4), 0)
    return first, other


def _finite(logits: np.ndarray) -> np.ndarray:
    return np.maximum(logits, np.float32(-1e30))


def without(logits: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.where(np.arange(logits.shape[-1]) == places[:, None], -np.inf, logits)


def margins(logits: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return by how much the class at each row's place leads all others."""
    with np.errstate(all="ignore"):
        return logits[np.arange(len(places)), places] - without(logits, places).max(-1, initial=-np.inf)


def close_call_band(leads: np.ndarray) -> float:
    """Return a width within which margins are about evenly spread. Noise d then flips d / 2 / width of those."""
    leads = np.sort(leads[np.isfinite(leads) & (leads > 0)])
    if not leads.size:
        return 1.0
    middle = len(leads) // 2
    widest = max(_CONFIDENT_MARGIN, leads[middle] / 4, leads[min(_FEWEST_CLOSE, middle)])
    return float(min(leads[min(max(int(_CLOSE_SHARE * len(leads)), _MIN_CLOSE), middle)], widest))
