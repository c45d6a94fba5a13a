"""Telling logits from measurements by their values alone."""

import math

import numpy as np

_MIN_CLASSES = 8  # fewer values have no shape to speak of
_MIN_CLASSES_ABOVE_ZERO = 32  # a few values far above zero are readings, such as pressures
_HIGHEST_MASK = -50.0
_LARGE_OFFSET = 10  # an offset, in standard deviations
_CURVE_CORRELATION = 0.8  # neighbours that are this much alike are a curve, such as a spectrum or a forecast


def look_like_logits(rows: np.ndarray) -> bool:
    """Return whether rows show what measurements rarely do: masks, a large offset, or one entry that stands out."""
    rows = rows[np.isfinite(rows.max(-1, initial=-np.inf))].astype(np.float64)
    if not len(rows) or _are_masked(rows):
        return bool(len(rows))
    if rows.shape[-1] < _MIN_CLASSES:
        return False
    mean, spread = rows.mean(-1, keepdims=True), np.maximum(rows.std(-1, keepdims=True), 1e-30)
    scores = (rows - mean) / spread
    winner_varies = len(set(rows.argmax(-1))) >= min(len(rows), 2)
    if not winner_varies or np.mean(scores[:, 1:] * scores[:, :-1]) > _CURVE_CORRELATION:
        return False
    offset, top, bottom = np.median(mean / spread), np.median(scores.max(-1)), np.median(-scores.min(-1))
    stands_out = top > 1.25 * max(math.sqrt(2 * math.log(rows.shape[-1])), bottom)
    return bool(
        stands_out or offset < -_LARGE_OFFSET or (offset > _LARGE_OFFSET and rows.shape[-1] >= _MIN_CLASSES_ABOVE_ZERO)
    )


def _are_masked(rows: np.ndarray) -> bool:
    """Return whether some entries lie far below the others, at a number that a programmer would pick."""
    ordered = np.sort(rows, axis=None)
    if ordered[0] < -1e8 or len(ordered) < 3:
        return bool(ordered[0] < -1e8 < ordered[-1])
    split = int(np.diff(ordered).argmax()) + 1
    lower, upper = ordered[:split], ordered[split:]
    reach = 6 * upper.std()
    if not reach or lower[-1] > _HIGHEST_MASK or upper[0] - lower[-1] < reach / 2:
        return False
    if len(lower) > 1 and lower[0] == lower[-1]:
        return True
    added = upper.mean() - lower.mean()
    error = 4 * upper.std() * math.sqrt(1 / min(len(lower), rows.shape[-1] / 4) + 1 / len(upper))
    return bool(added > 0 and abs(added - 10 ** round(math.log10(added))) < error and lower.std() < reach / 2)
