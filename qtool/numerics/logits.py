"""Rows of logits: what a softmax sees of them, how close their calls are, and how far two distributions lie apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_NEGLIGIBLE_NATS = 50.0  # a class this many nats below the best has no chance, and may be masked
# Of a row longer than `_MAX_WHOLE_ROW`, the likeliest classes are kept, and an even sample of the others.
_MAX_WHOLE_ROW, _LIKELIEST, _OTHERS = 2048, 64, 192
_LEAST_PROBABILITY = 1e-30
_STANDARD_ERRORS, _SUMMING_ERROR = 3, 1e-3  # by which the sample may miss the sum of the classes that it stands for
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

    def rest(self, chances: np.ndarray) -> np.ndarray:
        """Return each row's sum over all classes but the likeliest, whether sampled or not. It overwrites `chances`."""
        assert self.ids is not None
        np.put_along_axis(chances, self.ids[:, :_LIKELIEST], 0, -1)
        return chances.sum(-1)

    def divergence(self, wanted: np.ndarray, got: np.ndarray, rest: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's KL divergence, and the probability that has moved to classes which the sample lacks.

        `got` has logits less their row's maximum, and `rest` is that of their exponentials if rows are sampled.
        """
        with np.errstate(all="ignore"):
            wanted, got = wanted.astype(np.float64), got.astype(np.float64)
            weights = self.weights / self.weights.sum(-1, np.float64, keepdims=True)
            top = wanted.max(-1, keepdims=True)
            log_probabilities = wanted - top + np.log(np.take_along_axis(weights, wanted.argmax(-1)[:, None], -1))
            counted = (weights > _LEAST_PROBABILITY) & (wanted > top - 1e3)
            shifts = np.where(counted, np.maximum(got, -1e3) - log_probabilities, 0)
            terms = np.where(counted, weights * np.exp(shifts), np.exp(got))
            unseen = np.zeros(len(terms))
            if rest is not None:
                # The sample's own error cancels in the two sums below, so only what it cannot explain is added.
                others = (terms * counted)[:, _LIKELIEST:]
                error = _STANDARD_ERRORS * others.std(-1) * np.sqrt(_OTHERS) + _SUMMING_ERROR * rest
                terms[:, _LIKELIEST:], unseen = others, np.maximum(rest - others.sum(-1) - error, 0)
            total = terms.sum(-1) + unseen
            return np.maximum(np.log(total) - (weights * shifts).sum(-1), 0), unseen / total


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
        other = np.where(counted & (count > 1), first + np.clip(_finite(got) - _finite(wanted), -1e4, 1e4), 0)
    return first, other


def _finite(logits: np.ndarray) -> np.ndarray:
    return np.maximum(logits, np.float32(-1e30))


def without(logits: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.where(np.arange(logits.shape[-1]) == places[:, None], -np.inf, logits)


def margins(logits: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return by how much the class at each row's place leads all others."""
    with np.errstate(all="ignore"):
        return logits[np.arange(len(places)), places] - without(logits, places).max(-1, initial=-np.inf)


def close_call_band(leads: np.ndarray, answers: np.ndarray) -> float:
    """Return a width within which margins are about evenly spread. Noise d then flips d / 2 / width of those."""
    # Where one answer dominates, its margins crowd far from zero, and only as many count as go with the rare answers.
    rare = len(answers) - np.bincount(answers).max(initial=0)
    leads = np.sort(leads[np.isfinite(leads) & (leads > 0)])
    if not leads.size:
        return 1.0
    middle = len(leads) // 2
    widest = max(_CONFIDENT_MARGIN, leads[middle] / 4, leads[min(_FEWEST_CLOSE, middle)])
    return float(min(leads[min(max(int(_CLOSE_SHARE * min(len(leads), 4 * rare)), _MIN_CLOSE), middle)], widest))


def span_scores(starts: np.ndarray, ends: np.ndarray, longest: int) -> np.ndarray:
    """Return, for each row, the score of every span of up to `longest` tokens, by start and then by length."""
    padded = np.pad(ends, ((0, 0), (0, longest)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, longest, -1)[:, :-1]
    with np.errstate(over="ignore"):
        return (starts[..., None] + windows).reshape(len(starts), starts.shape[1] * longest)
