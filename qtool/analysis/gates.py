"""Checks a model against the user's limits. A limit that cannot be measured is a usage error, never a pass."""

import math
from collections.abc import Iterator
from pathlib import Path

from qtool.analysis.execution.work import Work
from qtool.analysis.fidelity.comparison import Comparison
from qtool.analysis.report import Gate, grouped
from qtool.analysis.wording import scope_of
from qtool.decisions import Decisions
from qtool.errors import InputError
from qtool.programs.criteria import ProgramResult, Timing
from qtool.rewrite.emulation import is_foreign


def check_limits(min_int8: float | None, min_speedup: float | None) -> None:
    """Check the limits that only `inspect` has. The others are the goals of `quantize`."""
    for flag, limit in (("--min-int8", min_int8), ("--min-speedup", min_speedup)):
        if limit is not None and not math.isfinite(limit):
            raise InputError(flag, f"is {limit}", "give a finite number")
    if min_int8 is not None and not 0 <= min_int8 <= 100:
        raise InputError("--min-int8", f"is {min_int8:g}", "give a percentage from 0 to 100")


def check_can_be_timed(path: Path, decisions: Decisions, min_speedup: float | None) -> None:
    if min_speedup is not None and is_foreign(decisions.codes):
        fact = f"cannot be measured on this CPU: {path} is made for {decisions.target or 'another one'}"
        raise InputError("--min-speedup", fact, "run this gate there, or drop it")


def int8_gate(limit: float, work: Work, int8_percent: float) -> Gate:
    if not work.complete:
        fact = "cannot be measured: the model does not run on made-up input, and some layers' shapes are unknown"
        raise InputError("--min-int8", fact, "add --data")
    if not work.total:
        raise InputError("--min-int8", "cannot be measured: the model does no multiply-adds", "drop this gate")
    return Gate("min-int8", limit, int8_percent, "%", int8_percent >= limit)


def comparison_gates(comparison: Comparison, min_speedup: float | None) -> Iterator[Gate]:
    for name, goals in grouped(comparison.goals, lambda goal: goal.name).items():
        # A limit brings looser ones with it, on rare answers and neighbours. Those show only if they are missed.
        own = max(goal.limit for goal in goals)
        worst = min((goal for goal in goals if goal.limit == own or not goal.passed), key=lambda goal: goal.margin)
        bounds = None if worst.low is None or worst.high is None else (worst.low, worst.high)
        yield Gate(name, worst.limit, worst.value, worst.unit, worst.passed, worst.output, bounds, scope_of(worst))
    if min_speedup is not None:
        bounds = comparison.latency.speedup_bounds
        sure = bounds is not None and bounds[0] >= min_speedup
        yield Gate("min-speedup", min_speedup, comparison.speedup, "x", sure, bounds=bounds)


def program_gates(program: ProgramResult, min_speedup: float | None) -> Iterator[Gate]:
    """A program that failed, or printed no score, has no figure to show. `program.passed` is false then."""
    if program.min_agreement is not None and program.agreement is not None and not program.failure:
        figures = program.min_agreement, program.agreement, "%", program.agrees
        yield Gate("min-agreement", *figures, f"the program's {program.compare}", program.agreement_interval)
    if (score := program.score) and score.max_drop is not None and score.drop is not None:
        yield Gate("max-metric-drop", score.max_drop, score.drop, "", score.holds, "the program's score")
    if min_speedup is not None and (timing := Timing.of(program)):
        passed = timing.speedup >= min_speedup
        yield Gate("min-speedup", min_speedup, timing.speedup, "x", passed, "the program's time in onnxruntime")
