"""How far a model's outputs are from the float model's."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qtool.numerics.ranges import ALWAYS_MASK, MASK_MAGNITUDE

EXACT_DB = 200.0  # stands for "no error", so that figures stay finite and can be compared


def decibels(noise_ratio: float) -> float:
    """Return the SQNR for a ratio of noise power to signal power."""
    return float(np.clip(-10 * math.log10(noise_ratio), -EXACT_DB, EXACT_DB)) if noise_ratio > 0 else EXACT_DB


def noise_ratio(sqnr_db: float) -> float:
    return 10 ** (-min(max(sqnr_db, -EXACT_DB), EXACT_DB) / 10)


def as_array(output: Any) -> np.ndarray:
    """Return an output as one array. Sequences and maps are laid end to end."""
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list):
        return np.concatenate([as_array(item).ravel() for item in output]) if output else np.zeros(0)
    return np.zeros(0) if output is None else np.asarray(output)


@dataclass
class ErrorMeter:
    """Signal and noise of one output, summed over feeds.

    Integers, booleans and strings are labels, so their noise is the share that differs: 20 dB is 99% equal.
    Where the lengths differ, what one side lacks is all noise. Infinities that both sides have count for nothing.
    """

    signal: float = 0.0
    noise: float = 0.0

    @classmethod
    def of(cls, wanted: Any, got: Any) -> ErrorMeter:
        meter = cls()
        meter.add(wanted, got)
        return meter

    def add(self, wanted: Any, got: Any) -> None:
        wanted, got = as_array(wanted), as_array(got)
        if wanted.ndim != got.ndim:
            wanted, got = wanted.ravel(), got.ravel()
        common = tuple(slice(min(pair)) for pair in zip(wanted.shape, got.shape, strict=True))
        a, b = np.asarray(wanted[common]), np.asarray(got[common])
        if wanted.dtype.kind != "f":
            count = max(wanted.size, got.size)
            self.signal += count
            self.noise += count - int(np.count_nonzero(a == b))
            return
        if wanted.shape == got.shape:  # the usual case, in one pass and without copies in float64
            with np.errstate(all="ignore"):
                difference = np.subtract(wanted, got, dtype=np.promote_types(wanted.dtype, np.float32))
                powers = [
                    float(np.vdot(side, side)) for side in (wanted.astype(difference.dtype, copy=False), difference)
                ]
            if math.isfinite(sum(powers)) and powers[0] > 1e-20:
                self.signal, self.noise = self.signal + powers[0], self.noise + powers[1]
                return
        whole = _power(wanted)
        self.signal += whole
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            finite = np.isfinite(a)
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(b[finite]).all():
                self.noise += whole or 1.0
                return
            a, b = a[finite], b[finite]
        self.noise += _power(np.subtract(a, b, dtype=np.float64))
        if wanted.shape != got.shape:
            self.noise += max(whole - _power(a), 0.0) + max(_power(got) - _power(b), 0.0)

    @property
    def ratio(self) -> float:
        if not self.noise:
            return 0.0
        return self.noise / self.signal if self.signal else 1.0

    @property
    def sqnr_db(self) -> float:
        return decibels(self.ratio)


def _power(array: np.ndarray) -> float:
    flat = np.ravel(array)
    total = float(np.einsum("i,i->", flat, flat, dtype=np.float64))
    return total if math.isfinite(total) else float(np.square(flat[np.isfinite(flat)], dtype=np.float64).sum())


def folded(array: np.ndarray, width: int) -> np.ndarray:
    """Return a count sketch of each row: about `width` sums of its entries, each with a fixed random sign.

    Every entry counts, and the difference of two sketches has about the power of that of their rows.
    """
    length = array.shape[-1]
    return np.add.reduceat(array * _signs(length), np.arange(0, length, max(length // width, 1)), -1)


@functools.lru_cache(4)
def _signs(length: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), length)


def outsized(array: np.ndarray) -> np.ndarray | None:
    """Return where an output holds a few values that dwarf the others, as a mask of -1e4 does, or else None."""
    if array.dtype.kind != "f" or not array.size or max(-array.min(), array.max()) < MASK_MAGNITUDE:
        return None
    sizes = np.abs(array, dtype=np.float64)
    large = sizes >= MASK_MAGNITUDE
    # Masks come as a few values, give or take what they were added to. Many large ones are data on another scale.
    levels = np.unique(np.round(20 * np.log(sizes[large & (sizes < ALWAYS_MASK)])))
    ordinary = np.nanmax(sizes[~large], initial=0)
    masks = large & (sizes > 30 * ordinary) if ordinary and len(levels) <= 8 else sizes >= ALWAYS_MASK
    return masks if masks.any() else None
