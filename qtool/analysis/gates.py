"""Checks a model against the user's limits. A limit that cannot be measured is a usage error, never a pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qtool.analysis.execution.work import Work
from qtool.analysis.fidelity.comparison import Comparison
from qtool.analysis.report import Gate
from qtool.errors import InputError
from qtool.metrics.goals import GoalResult


@dataclass(frozen=True)
class Limits:
    """The gates that only `inspect` has. The others are the goals of `quantize`."""

    int8: float | None = None
    speedup: float | None = None

    def check(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not math.isfinite(limit):
                raise InputError(f"--min-{name}", f"is {limit}", "give a finite number")
        if self.int8 is not None and not 0 <= self.int8 <= 100:
            raise InputError("--min-int8", f"is {self.int8:g}", "give a percentage from 0 to 100")

    def check_work(self, work: Work) -> None:
        if self.int8 is not None and not work.complete:
            fact = "cannot be measured: the model does not run on made-up input, and some layers' shapes are unknown"
            raise InputError("--min-int8", fact, "add --data")
        if self.int8 is not None and not work.total:
            raise InputError("--min-int8", "cannot be measured: the model does no multiply-adds", "drop this gate")

    def judge(self, int8_percent: float, comparison: Comparison | None) -> Iterator[Gate]:
        if self.int8 is not None:
            yield Gate("min-int8", self.int8, int8_percent, "%", int8_percent >= self.int8)
        if comparison is None:
            return
        for name in dict.fromkeys(goal.name for goal in comparison.goals):
            worst = min((goal for goal in comparison.goals if goal.name == name), key=_margin)
            bounds = None if worst.low is None or worst.high is None else (worst.low, worst.high)
            yield Gate(name, worst.limit, worst.value, worst.unit, worst.passed, worst.output, bounds)
        if self.speedup is not None:
            bounds = comparison.latency.speedup_bounds
            sure = bounds is not None and bounds[0] >= self.speedup
            yield Gate("min-speedup", self.speedup, comparison.speedup, "x", sure, bounds=bounds)


def _margin(goal: GoalResult) -> tuple[bool, float]:
    return goal.passed, goal.value if goal.name.startswith("min") else -goal.value
