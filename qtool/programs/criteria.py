"""What the user asks of a program's output, and how one run fares by it. Field names of the results are JSON keys."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qtool.config.schema import LINES, Config
from qtool.errors import InputError
from qtool.files import refusing
from qtool.programs.agreement import ChangedLine, Difference, by_lines, by_words
from qtool.programs.text import as_shown
from qtool.programs.varying import Expected

_ROUNDING = 1e-9
_CHANGED_SHARE_OF_LINE = 0.3  # of its words, once a text has taken another turn
_LEAST_DROP = 1e-3  # of a score, which stands for a limit of nothing at all
_UNKNOWN_STEP = 0.3


class Shortfall(NamedTuple):
    """The `loss` of a run, what one changed answer adds to it, and the `most` that it can be. A limit allows 1."""

    loss: float
    step: float
    most: float = math.inf


_FAILED = Shortfall(4.0, 1.0)  # well beyond the limit, by no known amount


@dataclass(frozen=True)
class Criteria:
    """With a command, `min_agreement` is about the program's output, and so is `max_metric_drop` beside `score`."""

    compare: str
    tolerance: float | None
    min_agreement: float | None
    score: re.Pattern[str] | None
    max_score_drop: float | None

    @classmethod
    def of(cls, config: Config) -> Criteria:
        if config.score is not None and config.metric is not None:
            raise InputError("--score and --metric", "both were given", "give one of them")
        example = "give one that captures the number, such as 'accuracy: ([0-9.]+)'"
        with refusing(f"--score '{config.score}'", "is not a regular expression", example, (re.error, OverflowError)):
            score = None if config.score is None else re.compile(config.score, re.MULTILINE)
        drop = config.max_metric_drop if score else None
        return cls(config.compare or LINES, config.tolerance, config.min_agreement, score, drop)

    @property
    def judges(self) -> bool:
        """Whether there is a limit. Without one, the program is only a source of feeds."""
        return self.min_agreement is not None or self.max_score_drop is not None

    def for_models(self, config: Config) -> Config:
        """Return the config with the goals that are left for each model's own outputs."""
        return replace(
            config,
            min_agreement=None,
            max_metric_drop=None if self.score else config.max_metric_drop,
            default_goals=config.default_goals and not self.judges,
        )

    def difference(self, expected: Sequence[Expected], lines: Sequence[str]) -> Difference:
        return (by_lines if self.compare == LINES else by_words)(expected, lines, self.tolerance)

    def score_in(self, printed: str) -> float | None:
        """Return the last number that the pattern captures, or that it matches if it has no group."""
        matches = list(self.score.finditer(as_shown(printed))) if self.score else []
        for text in (text for match in reversed(matches) for text in reversed(match.groups() or [match[0]]) if text):
            try:
                return number if math.isfinite(number := float(text.strip().rstrip("%."))) else None
            except ValueError:
                continue
        return None

    def shortfall(self, result: ProgramResult, lines: int) -> Shortfall:
        """Return how far a run was from the nearest limit. `lines` is the number in the reference."""
        found = []
        if self.min_agreement is not None and result.agreement is not None:
            step = 100 * max(1 / result.count, _CHANGED_SHARE_OF_LINE / lines)
            allowed = max(100 - self.min_agreement, step / 2)
            found.append(Shortfall((100 - result.agreement) / allowed, step / allowed, 100 / allowed))
        if self.max_score_drop is not None and (score := result.score) and score.drop is not None:
            allowed = max(self.max_score_drop, _LEAST_DROP * abs(score.reference), _ROUNDING)
            found.append(Shortfall(max(score.drop, 0) / allowed, _UNKNOWN_STEP))
        worst = max(found, default=_FAILED)
        return _FAILED if result.failure or (not result.passed and worst.loss <= 1) else worst


def refuse_without_command(config: Config) -> None:
    for key in ("compare", "tolerance", "score"):
        if getattr(config, key) is not None:
            raise InputError(f"--{key}", "is about what a program prints", "add the program: `-- python app.py`")


@dataclass(frozen=True)
class Score:
    """What the program printed on the float models and on the others. `model` is None if it printed no score."""

    reference: float
    model: float | None
    drop: float | None
    max_drop: float | None

    @property
    def holds(self) -> bool:
        return self.max_drop is None or (self.drop is not None and self.drop <= self.max_drop + _ROUNDING)


@dataclass(frozen=True)
class Asked:
    """One run on candidates. `time` and `size` are their estimated shares of the float models'."""

    time: float
    size: float
    agreement: float | None
    score: float | None
    passed: bool
    failure: str


@dataclass(frozen=True)
class ProgramResult:
    """`agreement` is the percent of `count` lines or words that are unchanged. The seconds are inside onnxruntime."""

    command: tuple[str, ...]
    compare: str
    tolerance: float | None
    count: int
    agreement: float | None
    agreement_interval: tuple[float, float] | None
    min_agreement: float | None
    score: Score | None
    passed: bool
    failure: str
    reference_seconds: float
    seconds: float | None
    changed_lines: int
    changes: tuple[ChangedLine, ...]
    varying_lines: int
    varying: tuple[str, ...]
    runs: int = 0
    asked: tuple[Asked, ...] = ()

    @property
    def judges(self) -> bool:
        return self.min_agreement is not None or bool(self.score and self.score.max_drop is not None)

    @property
    def agrees(self) -> bool:
        return self.min_agreement is None or self.agreement is None or self.agreement >= self.min_agreement - _ROUNDING


@dataclass(frozen=True)
class Timing:
    """The program's seconds inside onnxruntime, on the float models and on the others."""

    reference_seconds: float
    seconds: float

    @classmethod
    def of(cls, program: ProgramResult | None) -> Timing | None:
        return cls(program.reference_seconds, program.seconds) if program and program.seconds else None

    @property
    def speedup(self) -> float:
        return self.reference_seconds / self.seconds
