"""Limits that a model must meet. A limit that cannot be measured is a usage error, never a pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qtool.analysis.report import Comparison, Gate
from qtool.analysis.work import Work
from qtool.errors import InputError


@dataclass(frozen=True)
class Limits:
    int8: float | None = None
    sqnr: float | None = None
    speedup: float | None = None
    agreement: float | None = None

    def given(self) -> dict[str, float]:
        return {f"--min-{name}": limit for name, limit in vars(self).items() if limit is not None}

    def check(self, *, has_reference: bool) -> None:
        for flag, limit in self.given().items():
            if not math.isfinite(limit):
                raise InputError(flag, f"is {limit}", "give a finite number")
            if flag in ("--min-int8", "--min-agreement") and not 0 <= limit <= 100:
                raise InputError(flag, f"is {limit:g}", "give a percentage from 0 to 100")
            if flag != "--min-int8" and not has_reference:
                raise InputError(flag, "is measured against the float model", "add --reference FLOAT_MODEL and --data")

    def check_work(self, work: Work) -> None:
        if self.int8 is not None and not work.complete:
            fact = "cannot be measured: the model does not run on made-up input, and some layers' shapes are unknown"
            raise InputError("--min-int8", fact, "add --data")
        if self.int8 is not None and not work.total:
            raise InputError("--min-int8", "cannot be measured: the model does no multiply-adds", "drop this gate")

    def judge(self, int8_percent: float, comparison: Comparison | None) -> Iterator[Gate]:
        if self.int8 is not None:
            yield _gate("min-int8", self.int8, int8_percent, "%")
        if comparison is None:
            return
        if self.sqnr is not None:
            worst = min(comparison.outputs, key=lambda output: output.sqnr_db)
            yield _gate("min-sqnr", self.sqnr, worst.sqnr_db, "dB", worst.name)
        if self.speedup is not None:
            bounds = comparison.latency.speedup_bounds
            sure = bounds is not None and bounds[0] >= self.speedup
            yield Gate("min-speedup", self.speedup, comparison.speedup, "x", sure, bounds=bounds)
        if self.agreement is not None:
            answer = comparison.outputs[0]
            if answer.agreement is None:
                fact = f"cannot be measured: output '{answer.name}' holds no classes or probabilities"
                raise InputError("--min-agreement", fact, "gate this model with --min-sqnr")
            yield _gate("min-agreement", self.agreement, answer.agreement, "%", answer.name)


def _gate(name: str, limit: float, value: float, unit: str, output: str | None = None) -> Gate:
    return Gate(name, limit, value, unit, value >= limit, output)
