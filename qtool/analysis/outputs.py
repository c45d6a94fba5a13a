"""How far each output is from the reference's, summed over a stream of feeds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qtool.analysis.report import Accuracy, OutputError
from qtool.errors import InputError
from qtool.numerics.fidelity import ErrorMeter, as_array

_NO_ANSWER = -1
_SUM_TOLERANCE = 1e-3  # a vector that adds up to 1 is one sample's classes, not a probability for each sample


def top_1(output: Any, reference: Any = None) -> np.ndarray | None:
    """The answers that a user reads from an output, or None if it holds none, as with a regression.

    What kind of output it is, is told from the reference's values if they are given: the model's may be ruined.
    """
    array = _scores(output)
    if array.dtype.kind != "f":
        return array.ravel()
    known = array if reference is None else _scores(reference)
    probabilities = not ((known < 0) | (known > 1)).any()
    axis = 1 if array.ndim > 3 else -1  # images and volumes hold their classes as channels
    one_each = array.ndim == 1 and probabilities and abs(known.sum() - 1) > _SUM_TOLERANCE
    if array.shape[axis] > 1 and not one_each:
        return np.where(np.isnan(array).any(axis), _NO_ANSWER, array.argmax(axis)).ravel()
    return np.where(np.isnan(array), _NO_ANSWER, array > 0.5).ravel() if probabilities else None


def _scores(output: Any) -> np.ndarray:
    if isinstance(output, list) and output and all(isinstance(item, dict) for item in output):
        output = np.stack([as_array(item) for item in output])  # one map of class scores for each sample
    array = np.atleast_1d(as_array(output))
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array


@dataclass
class OutputMeter:
    name: str
    error: ErrorMeter = field(default_factory=ErrorMeter)
    products: np.ndarray = field(default_factory=lambda: np.zeros(3))  # wanted by got, and each by itself
    max_error: float = 0.0
    numeric: bool = False
    answers: int = 0
    agreed: int = 0
    has_answers: bool = True

    def add(self, wanted: Any, got: Any) -> None:
        self.error.add(wanted, got)
        self._add_answers(top_1(wanted), top_1(got, wanted))
        a, b = as_array(wanted), as_array(got)
        if a.dtype.kind != "f":
            return
        self.numeric = True
        if a.shape != b.shape:
            self.max_error = math.inf
            return
        differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
        finite = np.isfinite(a) & np.isfinite(b)
        if (differs & ~finite).any():
            self.max_error = math.inf
        a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
        self.products += (a @ b, a @ a, b @ b)
        self.max_error = max(self.max_error, float(np.abs(a - b).max(initial=0)))

    def _add_answers(self, wanted: np.ndarray | None, got: np.ndarray | None) -> None:
        if wanted is None:
            self.has_answers = False
            return
        got = wanted[:0] if got is None else got
        common = min(wanted.size, got.size)
        self.answers += max(wanted.size, got.size)
        self.agreed += int(np.count_nonzero(wanted[:common] == got[:common]))

    def result(self) -> OutputError:
        both, first, second = map(float, self.products)
        comparable = self.numeric and math.isfinite(self.max_error)
        cosine = min(both / math.sqrt(first) / math.sqrt(second), 1.0) if first and second else float(first == second)
        return OutputError(
            self.name,
            self.error.sqnr_db,
            cosine if comparable and math.isfinite(cosine) else None,
            self.max_error if comparable else None,
            100 * self.agreed / self.answers if self.has_answers and self.answers else None,
        )


@dataclass
class AccuracyMeter:
    output: str
    labels: np.ndarray
    seen: int = 0
    right: list[int] = field(default_factory=lambda: [0, 0])

    def add(self, wanted: Any, got: Any) -> None:
        answers = top_1(wanted)
        if answers is None or answers.dtype.kind not in "iub" or self.seen + answers.size > self.labels.size:
            raise self._mismatch()
        labels = self.labels[self.seen : self.seen + answers.size]
        self.seen += answers.size
        for side, given in enumerate((answers, top_1(got, wanted))):
            if given is not None and given.size == labels.size:
                self.right[side] += int(np.count_nonzero(given == labels))

    def result(self) -> Accuracy:
        if self.seen != self.labels.size or not self.seen:
            raise self._mismatch()
        return Accuracy(self.output, self.seen, 100 * self.right[0] / self.seen, 100 * self.right[1] / self.seen)

    def _mismatch(self) -> InputError:
        fact = f"output '{self.output}' does not give one class number for each of the {self.labels.size} labels"
        return InputError("--labels", fact, "use labels with a classifier only")
