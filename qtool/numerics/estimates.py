"""Figures with their uncertainty: intervals that hold the true value about 95 times in 100."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96


@dataclass(frozen=True)
class Estimate:
    """`low` and `high` are None where a single feed shows no spread."""

    value: float
    low: float | None = None
    high: float | None = None

    def mapped(self, convert: Callable[[float], float]) -> Estimate:
        """In other units, by a function that only rises or only falls."""
        if self.low is None or self.high is None:
            return Estimate(convert(self.value))
        return Estimate(convert(self.value), *sorted((convert(self.low), convert(self.high))))


def ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """One sum over another. Each feed counts as one draw, since what lies within a feed is not independent."""
    part, whole = np.asarray(parts, np.float64), np.asarray(wholes, np.float64)
    value = float(part.sum() / whole.sum()) if whole.sum() else float(part.sum() > 0)
    if (count := np.count_nonzero(whole)) < 2:
        return Estimate(value)
    error = math.sqrt(np.square(part - value * whole).sum() * count / (count - 1)) / float(whole.sum())
    reach = error * (_Z + 2.4 / (count - 1) + 8.3 / (count - 1) ** 3)  # Student's t, to within 3%
    return Estimate(value, value - reach, value + reach)


def positive_ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """As `ratio`, for a power or the like, which is uncertain by a factor."""
    plain = ratio(parts, wholes)
    if plain.high is None or plain.value <= 0:
        return plain
    factor = math.exp(min(plain.high / plain.value - 1, 10))
    return Estimate(plain.value, plain.value / factor, plain.value * factor)


def share(count: float, total: float) -> Estimate:
    """Wilson's interval, which stays honest when the count is none or all."""
    value, pull = count / total, _Z**2 / total
    middle = (value + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt(max(value * (1 - value), 0) / total + pull / total / 4) / (1 + pull)
    return Estimate(value, min(max(middle - reach, 0.0), value), max(min(middle + reach, 1.0), value))


def trials_to_show(rate: float) -> int:
    """How many trials it takes, if none fails, to show that at most this share does."""
    return math.ceil(_Z**2 * (1 - rate) / rate)
