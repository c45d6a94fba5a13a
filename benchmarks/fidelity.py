"""Agreement and SQNR, summed feed by feed because a language model's logits are too large to keep."""

from collections.abc import Sequence

import numpy as np

from benchmarks.agreement import TASKS
from benchmarks.case import Feed

# Stands for "identical": float32 resolves no more, and JSON has no infinity.
MAX_SQNR_DB = 150.0


class Fidelity:
    def __init__(self, task: str, outputs: int) -> None:
        self._agree = TASKS[task]
        self._answers: list[float] = []
        self._signal, self._noise = np.zeros(outputs), np.zeros(outputs)

    def add(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], feed: Feed) -> None:
        self._answers.extend(np.ravel(self._agree(expected[0], actual[0], feed)).tolist())
        for index, (reference, result) in enumerate(zip(expected, actual, strict=True)):
            exact = reference.astype(np.float64)
            self._signal[index] += np.sum(exact**2)
            self._noise[index] += np.sum((exact - result) ** 2) if exact.shape == result.shape else np.nan

    @property
    def agreement(self) -> float:
        return round(100 * sum(self._answers) / len(self._answers), 2)

    @property
    def worst_sqnr_db(self) -> float | None:
        noisy = self._noise != 0
        with np.errstate(divide="ignore"):
            worst = np.min(10 * np.log10(self._signal[noisy] / self._noise[noisy]), initial=MAX_SQNR_DB)
        return round(float(worst), 1) if np.isfinite(worst) else None
