"""Measures an output's cosine similarity with the reference's, and its largest absolute error."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qtool.numerics.fidelity import as_array, outsized


@dataclass
class Distance:
    """Running sums. Both figures are None if shapes differ, if only one side is finite, or if there are no numbers."""

    _products: np.ndarray = field(default_factory=lambda: np.zeros(3))  # wanted by got, and each by itself
    _largest: float = -math.inf

    def add(self, wanted: Any, got: Any, real: np.ndarray | None) -> None:
        """`real` is false at the entries that are padding."""
        a, b = as_array(wanted), as_array(got)
        if a.dtype.kind != "f":
            return
        if real is not None and a.shape == b.shape:
            a, b = a[real], b[real]
        finite = np.isfinite(a)
        if a.shape != b.shape or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            self._largest = math.inf
            return
        # A large value that is unchanged, such as a mask, would only hide the others.
        counted = finite if (large := outsized(a)) is None else finite & ~(large & (a == b))
        a, b = a[counted].astype(np.float64), b[counted].astype(np.float64)
        if not np.isfinite(b).all():
            self._largest = math.inf
        elif a.size:
            self._products += (a @ b, a @ a, b @ b)
            self._largest = max(self._largest, float(np.abs(a - b).max()))

    @property
    def largest(self) -> float | None:
        return self._largest if math.isfinite(self._largest) else None

    @property
    def cosine(self) -> float | None:
        both, first, second = map(float, self._products)
        cosine = min(both / math.sqrt(first) / math.sqrt(second), 1.0) if first and second else float(first == second)
        return cosine if self.largest is not None and math.isfinite(cosine) else None
