"""Figures with their uncertainty: intervals that hold the true value about 95 times in 100."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96
# A few feeds with clipped outliers hold much of a model's noise, and a sample that lacks them looks both better and
# steadier than it is. On quantized models, the upper end holds when it stands twice as far off as Student's t puts it.
HEAVY_TAIL = 2.0
_MAX_LOG_ERROR = 1.5  # the jackknife knows no bound where one feed holds the whole sum
_MAX_REPEATED, _MAX_NEEDED = 20_000, 100_000  # draws


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. `low` and `high` are None where the feeds give none: see `ratio`."""

    value: float
    low: float | None = None
    high: float | None = None

    def mapped(self, convert: Callable[[float], float]) -> Estimate:
        """Return the estimate in other units. `convert` must be monotonic."""
        if self.low is None or self.high is None:
            return Estimate(convert(self.value))
        return Estimate(convert(self.value), *sorted((convert(self.low), convert(self.high))))

    def widened(self, other: Estimate) -> Estimate:
        """Return this value, with an interval that spans the other's too."""
        ends = [end for end in (self.low, self.high, other.low, other.high) if end is not None]
        return Estimate(self.value, min(ends), max(ends)) if ends else self


def ratio(parts: Sequence[float], wholes: Sequence[float], step: float = 0.0) -> Estimate:
    """Estimate one sum over another. Each feed counts as one draw, since its values are not independent.

    A single feed gives no interval. Where all feeds agree, `step` is how far a feed of another sort might differ.
    """
    part, whole, value = _draws(parts, wholes)
    if (count := int(np.count_nonzero(whole))) < 2:
        return Estimate(value)
    residuals = (part - value * whole) / whole.sum() * count
    if (largest := float(np.abs(residuals).max())) <= 1e-6 * abs(value):  # nothing but rounding
        return _with_unseen(Estimate(value), step, count)
    # As in Wilson's interval, the variance grows towards the side to which the draws are skewed.
    squares, cubes = (float(np.sum((residuals / largest) ** power)) for power in (2, 3))
    shift = largest * cubes / squares * _Z**2 / (2 * (count + _Z**2))
    half_width = math.hypot(shift, _student(count) * largest * math.sqrt(squares / count / (count - 1)))
    return _with_unseen(Estimate(value, value + shift - half_width, value + shift + half_width), largest, count)


def positive_ratio(parts: Sequence[float], wholes: Sequence[float], tail: float = HEAVY_TAIL) -> Estimate:
    """Estimate as `ratio` does a quantity that cannot be negative, by the jackknife on a log scale.

    The upper end stands `tail` times as far off as the lower. Zero has no interval, since nothing gives it a scale.
    """
    part, whole, value = _draws(parts, wholes)
    if (count := int(np.count_nonzero(whole))) < 2 or not 0 < value < math.inf:
        return Estimate(value)
    rest_of_part, rest_of_whole = (np.maximum(1 - side / side.sum(), 1e-9) for side in (part, whole))
    error = float(np.log(rest_of_part / rest_of_whole).std()) * math.sqrt(len(part) - 1)
    reach = _student(count) * min(error, _MAX_LOG_ERROR)
    # However alike the feeds are, the next one could hold twice as much.
    above = max(tail * reach, math.log1p(1 / count))
    return Estimate(value, value / math.exp(min(reach, 10)), value * math.exp(min(above, 10)))


def clustered_share(counts: Sequence[float], totals: Sequence[float]) -> Estimate:
    """Estimate a proportion of trials that come in feeds, within which they may fail together.

    This is `share`, on as many independent trials as would vary as much as the feeds do.
    """
    count, total, value = _draws(counts, totals)
    trials, value = float(total.sum()), min(value, 1.0)
    if (feeds := int(np.count_nonzero(total))) > 1 and 0 < value < 1:
        variance = np.square(count - value * total).sum() * feeds / (feeds - 1) * (_student(feeds) / _Z) ** 2
        # What the feeds vary beyond chance comes from their noise, and has its tail.
        design_effect = 1 + HEAVY_TAIL * max(variance / (trials * value * (1 - value)) - 1, 0)
        trials /= float(min(design_effect, np.square(total).sum() / trials))  # at worst, a feed is one trial
    # Wilson's lower end is too high for a few failures, unless half of one is taken off.
    return Estimate(value, share(max(value * trials - 0.5, 0), trials).low, share(value * trials, trials).high)


def share(count: float, total: float) -> Estimate:
    """Estimate a proportion with Wilson's interval, which also holds when the count is none or all."""
    value, prior = count / total, _Z**2 / total
    middle = (value + prior / 2) / (1 + prior)
    half_width = _Z * math.sqrt(max(value * (1 - value), 0) / total + prior / total / 4) / (1 + prior)
    return Estimate(value, min(max(middle - half_width, 0.0), value), max(min(middle + half_width, 1.0), value))


def trials_to_show(rate: float) -> int:
    """Return how many trials it takes, if none fails, to show that at most this share does."""
    return math.ceil(_Z**2 * (1 - rate) / rate)


def draws_to_settle(limit: float, count: int, repeated: Callable[[int], Estimate | None]) -> float:
    """Return about how many draws like the `count` at hand would narrow an interval until it leaves out the limit.

    `repeated` gives the estimate from so many copies of them. A figure on the limit could take any amount.
    """

    def excess_reach(times: int) -> float:
        found = repeated(times)
        if found is None or found.low is None or found.high is None:
            return 1.0
        reach = found.high - found.value if found.value < limit else found.value - found.low
        return max(reach / abs(found.value - limit), 1e-9) if found.value != limit else math.inf

    most = max(100 * count, _MAX_NEEDED)
    if (before := excess_reach(1)) == math.inf:
        return most
    times = 2
    while (after := excess_reach(times)) > 1 and count * times < _MAX_REPEATED:
        before, times = after, 2 * times
    # An interval narrows with a power of the draws: their root, or their number where none has failed.
    power = max(math.log2(before / after), 0.5)
    return min(count * times * min(after, most) ** (1 / power), most)


def _draws(parts: Sequence[float], wholes: Sequence[float]) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the parts and wholes of the feeds that have either, and the ratio of their sums."""
    part, whole = np.asarray(parts, np.float64), np.asarray(wholes, np.float64)
    value = float(part.sum() / whole.sum()) if whole.sum() else float(part.sum() > 0)
    drawn = (part != 0) | (whole != 0)
    return part[drawn], whole[drawn], value


def _student(count: int) -> float:
    """Return the 97.5% quantile of Student's t for the mean of so many draws, to within 3%."""
    return _Z + 2.4 / (count - 1) + 8.3 / (count - 1) ** 3


def _with_unseen(estimate: Estimate, step: float, count: int) -> Estimate:
    """Widen an interval for feeds that differ by `step`, and are as common as they can be without having been drawn."""
    reach = step * _Z**2 / (count + _Z**2)
    return (
        estimate.widened(Estimate(estimate.value, estimate.value - reach, estimate.value + reach)) if step else estimate
    )
