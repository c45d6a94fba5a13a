"""Choosing the range of an activation, and the scale and zero point that cover a range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.numerics.histogram import Histogram

CodeType = type[np.uint8] | type[np.int8]

LEVELS = 255
DEFAULT_PERCENTILE = 99.99
# A mask value is at least this large, and this many times as large as the values that it stands among.
MASK_MAGNITUDE, _MASK_GAP = 5e3, 30
ALWAYS_MASK = 1e18
_SMALLEST_SPAN = 1e-20
_CAUTIOUS_WEIGHT = 8  # clipping always errs the same way, so later layers do not average it out as they do rounding


@dataclass(frozen=True)
class QuantParams:
    """How a tensor maps to 8-bit codes of type `dtype`: a value is `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: CodeType = np.uint8

    @classmethod
    def covering(cls, low: float, high: float, dtype: CodeType = np.uint8) -> QuantParams:
        low, high = min(low, 0.0), max(high, 0.0)
        if high - low < _SMALLEST_SPAN:
            # Only zeros were seen, as in an initial state; later states of most cells lie within this.
            low, high = -1.0, 1.0
        exact = (high - low) / LEVELS
        scale = np.float32(exact)
        if float(scale) > exact:  # a range that ends at a Clip's bound must not pass it
            scale = np.nextafter(scale, np.float32(0))
        return cls(float(scale), int(np.clip(round(-low / exact), 0, LEVELS))).as_type(dtype)

    def as_type(self, dtype: CodeType) -> QuantParams:
        """Return parameters for the same real values, with codes of another type."""
        return QuantParams(self.scale, self.zero_point - np.iinfo(self.dtype).min + np.iinfo(dtype).min, dtype)

    def encode(self, values: np.ndarray | float) -> np.ndarray:
        """Return the codes of the values. A value outside the range saturates."""
        codes = np.iinfo(self.dtype)
        steps = np.rint(np.nan_to_num(np.asarray(values, np.float64), posinf=1e200, neginf=-1e200) / self.scale)
        return np.asarray(np.clip(steps + self.zero_point, codes.min, codes.max)).astype(self.dtype)

    def bounds(self) -> tuple[float, float]:
        """Return the values of the lowest and the highest code."""
        codes = np.iinfo(self.dtype)
        return (codes.min - self.zero_point) * self.scale, (codes.max - self.zero_point) * self.scale

    def lies_within(self, low: float, high: float) -> bool:
        least, greatest = self.bounds()
        return low <= least and greatest <= high


def without_masks(values: np.ndarray) -> np.ndarray:
    """Return which of these distinct values are data, and not a stand-in for infinity such as -1e9."""
    keep = np.abs(values) < ALWAYS_MASK
    magnitudes = np.unique(np.abs(values[keep]))
    below = np.concatenate([[0.0], magnitudes[:-1]])
    leaps = np.flatnonzero((magnitudes >= MASK_MAGNITUDE) & (magnitudes > _MASK_GAP * below))
    # Masks come as a few values; many distinct large ones are a feature on another scale.
    leaps = leaps[(len(magnitudes) - leaps <= 8) & (leaps > 0)]
    return keep & (np.abs(values) < magnitudes[leaps[0]]) if len(leaps) else keep


def choose_range(
    histogram: Histogram, low: float, high: float, method: str = "mse", percentile: float = DEFAULT_PERCENTILE
) -> tuple[float, float]:
    """Return a range that includes zero and lies within `low` to `high`, the extremes of the data."""
    values, counts = histogram.points()
    data = without_masks(values)
    low, high = min(low, 0.0), max(high, 0.0)
    if method == "minmax" or high - low < _SMALLEST_SPAN or not data.any():
        return low, high
    values, weights = np.clip(values[data], low, high), counts[data].astype(np.float64)
    if method == "percentile":
        share = np.cumsum(weights) / weights.sum()
        first, last = np.searchsorted(share, [1 - percentile / 100, percentile / 100]).clip(0, len(values) - 1)
        chosen = min(float(values[first]), 0.0), max(float(values[last]), 0.0)
    elif method == "entropy":
        chosen = _least_divergence(values, weights, low, high)
    else:
        chosen = _least_error(values, weights, low, high, _CAUTIOUS_WEIGHT if method == "cautious" else 1)
    return chosen if chosen[1] - chosen[0] >= _SMALLEST_SPAN else (low, high)


def _least_error(
    values: np.ndarray, weights: np.ndarray, low: float, high: float, clipping_weight: float
) -> tuple[float, float]:
    moments = [np.concatenate([[0.0], np.cumsum(weights * values**power)]) for power in range(3)]

    def distance(first: np.ndarray | int, last: np.ndarray | int, point: np.ndarray | float) -> np.ndarray:
        """Return the summed squared distance of a run of values from a point."""
        count, total, squares = (moment[last] - moment[first] for moment in moments)
        return squares - 2 * point * total + point**2 * count

    def error(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        step = (highs - lows) / LEVELS
        edges = lows, np.maximum(-step / 2, lows), np.minimum(step / 2, highs), highs
        start, zero_start, zero_end, end = (np.searchsorted(values, edge) for edge in edges)
        rounded = moments[0][end] - moments[0][start] - (moments[0][zero_end] - moments[0][zero_start])
        clipped = distance(0, start, lows) + distance(end, len(values), highs)
        return clipping_weight * clipped + rounded * step**2 / 12 + distance(zero_start, zero_end, 0.0)

    shrink = np.geomspace(1, 1 / 16, 97)
    lows, highs = np.meshgrid(low * shrink if low else [0.0], high * shrink if high else [0.0])
    best = np.argmin(error(lows.ravel(), highs.ravel()))
    return float(lows.ravel()[best]), float(highs.ravel()[best])


def _least_divergence(values: np.ndarray, weights: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the range whose 256 levels lose the least information, by Kullback-Leibler divergence."""
    fine, nonzero = 2048, values != 0  # zero is always exact
    edges = np.linspace(low, high, fine + 1)
    density = np.diff(np.interp(edges, values[nonzero], np.cumsum(weights[nonzero]), left=0)) if nonzero.any() else None
    if density is None or not density.any():
        return low, high

    def divergence(limit: float) -> float:
        first, last = np.searchsorted(edges, [-limit, limit]).clip(0, fine)
        inside = density[first:last]
        if len(inside) <= LEVELS or not inside.any():
            return np.inf
        wanted = inside.copy()
        wanted[0] += density[:first].sum()
        wanted[-1] += density[last:].sum()
        level = np.arange(len(inside)) * (LEVELS + 1) // len(inside)
        got = (np.bincount(level, inside) / np.maximum(np.bincount(level, inside > 0), 1))[level] * (inside > 0)
        p, q = wanted[wanted > 0] / wanted.sum(), got[wanted > 0] / got.sum()
        return float(np.sum(p * np.log(p / np.maximum(q, 1e-12))))

    limit = float(min(max(-low, high) * np.linspace(1, 1 / 8, 57), key=divergence))
    return max(low, -limit), min(high, limit)
