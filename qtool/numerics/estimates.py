"""Figures with their uncertainty: intervals that hold the true value about 95 times in 100."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. `low` and `high` are None where a single feed shows no spread."""

    value: float
    low: float | None = None
    high: float | None = None

    def mapped(self, convert: Callable[[float], float]) -> Estimate:
        """Return the estimate in other units. `convert` must be monotonic."""
        if self.low is None or self.high is None:
            return Estimate(convert(self.value))
        return Estimate(convert(self.value), *sorted((convert(self.low), convert(self.high))))


def ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """Estimate one sum over another. Each feed counts as one draw, since its values are not independent."""
    part, whole = np.asarray(parts, np.float64), np.asarray(wholes, np.float64)
    value = float(part.sum() / whole.sum()) if whole.sum() else float(part.sum() > 0)
    if (count := np.count_nonzero(whole)) < 2:
        return Estimate(value)
    error = math.sqrt(np.square(part - value * whole).sum() * count / (count - 1)) / float(whole.sum())
    half_width = error * (_Z + 2.4 / (count - 1) + 8.3 / (count - 1) ** 3)  # Student's t, to within 3%
    return Estimate(value, value - half_width, value + half_width)


def positive_ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """Estimate as `ratio` does, with the interval on a log scale, for a quantity that cannot be negative."""
    plain = ratio(parts, wholes)
    if plain.high is None or plain.value <= 0:
        return plain
    factor = math.exp(min(plain.high / plain.value - 1, 10))
    return Estimate(plain.value, plain.value / factor, plain.value * factor)


def share(count: float, total: float) -> Estimate:
    """Estimate a proportion with Wilson's interval, which also holds when the count is none or all."""
    value, prior = count / total, _Z**2 / total
    middle = (value + prior / 2) / (1 + prior)
    half_width = _Z * math.sqrt(max(value * (1 - value), 0) / total + prior / total / 4) / (1 + prior)
    return Estimate(value, min(max(middle - half_width, 0.0), value), max(min(middle + half_width, 1.0), value))


def trials_to_show(rate: float) -> int:
    """Return how many trials it takes, if none fails, to show that at most this share does."""
    return math.ceil(_Z**2 * (1 - rate) / rate)
