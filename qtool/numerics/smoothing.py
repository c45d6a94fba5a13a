"""SmoothQuant: evening out a tensor's channels, at the expense of the weights that read it."""

from dataclasses import dataclass

import numpy as np

from qtool.numerics.ranges import LEVELS
from qtool.numerics.weights import MAX_CODE

STRENGTHS = (0.3, 0.5, 0.65, 0.8, 0.9, 1.0)
_MIN_COUNT = 256  # with fewer values per channel, its extremes say little
_CLIPPING_WEIGHT = 40  # a peak spans several positions, and its loss does not average out as rounding does
_MAX_SPREAD = 64  # no channel counts as this many times below the median, since it may be larger on other data


@dataclass(frozen=True)
class Channels:
    """An activation's extremes and variance per channel, and the magnitudes of the weights on it.

    `weights` is [rows, channels]: for a sample of the readers' rows, the largest weight on each channel.
    `weight_power` is the sum of the squared weights on each channel.
    """

    low: np.ndarray
    high: np.ndarray
    runner_up: np.ndarray  # the largest magnitude outside the feed that holds the maximum
    variance: np.ndarray
    count: int
    weights: np.ndarray
    weight_power: np.ndarray
    rows_each: float  # how many rows and taps one row of `weights` stands for
    signed_weights: np.ndarray | None = None  # fewer rows, as they are

    def gains(self, strength: float, reach: np.ndarray | None = None) -> np.ndarray:
        """Return a gain per channel. Strength 1 gives all the same range; 0.5 moves half the spread to the weights."""
        if not strength:
            return np.ones(len(self.low), np.float32)
        reach = _floored(np.maximum(self.high, -self.low) if reach is None else reach)
        gains = _floored(np.sqrt(self.weight_power)) ** (1 - strength) / reach**strength
        return (gains / np.median(gains)).astype(np.float32)

    def noise(self, strength: float) -> float:
        """Return the expected noise power in the readers' outputs, up to a constant factor."""
        gains = self.gains(strength).astype(np.float64)
        step = (max((self.high * gains).max(), 0) - min((self.low * gains).min(), 0)) / LEVELS
        return self._rounding(gains, step, np.sum(self.variance * gains**2)) + self._clipping(strength)

    def _rounding(self, gains: np.ndarray, step: float, power: float) -> float:
        from_inputs = step**2 * np.sum((self.high > self.low) * self.weight_power / gains**2)
        weight_steps = (self.weights / gains.astype(np.float32)).max(axis=1, initial=0) / np.float64(MAX_CODE)
        return float(from_inputs + self.rows_each * np.sum(weight_steps**2) * power) / 12

    def noise_per_row(self, strength: float, rows: np.ndarray) -> float:
        """Return the noise as `noise` does, for a typical one of these rows if each has a range of its own."""
        gains = self.gains(strength)
        scaled = rows * gains
        step, power = 2 * np.median(np.abs(scaled).max(axis=1)) / LEVELS, np.median(np.square(scaled).sum(axis=1))
        return self._rounding(gains.astype(np.float64), float(step), float(power))

    def _clipping(self, strength: float) -> float:
        """Estimate the clipping noise on new data, as what each channel's maximum would lose had it not been seen."""
        gains = self.gains(strength, self.runner_up).astype(np.float64)
        excess = np.maximum(np.maximum(self.high, -self.low) - (self.runner_up * gains).max() / gains, 0)
        return float(_CLIPPING_WEIGHT * np.sum(excess**2 * self.weight_power) / self.count)

    def best_strength(self) -> tuple[float, float]:
        """Return the strength with the least noise, or 0, and that noise as a share of the unsmoothed noise."""
        plain = self.noise(0.0)
        if self.count < _MIN_COUNT or not self.runner_up.any() or not 0 < plain < np.inf:
            return 0.0, 1.0
        noise, strength = min((self.noise(strength), strength) for strength in STRENGTHS)
        return (strength, noise / plain) if noise < plain else (0.0, 1.0)


def _floored(magnitudes: np.ndarray) -> np.ndarray:
    """Raise very small magnitudes to a floor. A channel that was always zero is taken for a typical one."""
    positive = magnitudes[magnitudes > 0].astype(np.float64)
    typical = np.median(positive) if positive.size else 1.0
    return np.where(magnitudes > 0, np.maximum(magnitudes, typical / _MAX_SPREAD), typical)
