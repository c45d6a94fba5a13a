"""A few thousand numbers that stand for an array of any size, for telling whether two arrays are nearly equal."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_LENGTH = 2039  # a prime, so that no axis of the array lines up with it
_SAMPLED = 16_000
_HUGE, _LARGEST_EXPONENT = 1e8, 38


@dataclass(frozen=True)
class Sketch:
    """Floats are summed into buckets with random signs, which keeps their SQNR. Other values are sampled."""

    shape: tuple[int, ...]
    values: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Sketch:
        flat = array.ravel()
        if array.dtype.kind != "f":
            places = np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED)).round().astype(int)
            return cls(array.shape, flat[places])
        flat = _without_masks(flat.astype(np.promote_types(flat.dtype, np.float32), copy=False))
        if flat.size <= _LENGTH:
            return cls(array.shape, flat.copy())
        rows, rest = divmod(flat.size, _LENGTH)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], flat.dtype), rows)
        buckets = signs @ flat[: rows * _LENGTH].reshape(rows, _LENGTH)
        buckets[:rest] += flat[rows * _LENGTH :]
        return cls(array.shape, buckets)


def _without_masks(flat: np.ndarray) -> np.ndarray:
    """Replace mask values and NaN with small numbers, so that they count without drowning the others."""
    if not flat.size or (flat.min() > -_HUGE and flat.max() < _HUGE):
        return flat
    huge, flat = ~(np.abs(flat) < _HUGE), flat.copy()
    masks = np.nan_to_num(flat[huge], nan=_HUGE)
    flat[huge] = np.sign(masks) * np.log10(np.abs(masks)) / _LARGEST_EXPONENT
    return flat
