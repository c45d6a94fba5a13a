"""What a search may spend. It is counted in the target's prices, so the same run always does the same work."""

from __future__ import annotations

import time
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.search.settings import EFFORTS, FIXED_SECONDS, FLOAT_PASSES

# qtool's own work, in seconds: to plan a node; to write it and load it; to load a weight, and to round it.
_PLANNING, _LOADING, _PER_WEIGHT, _ROUNDING = 6e-5, 5e-4, 3e-9, 1.2e-8


@dataclass(frozen=True)
class Deadline:
    """The user's limit on the clock. It is all that can make two runs differ."""

    seconds: float = float("inf")
    start: float = 0.0

    @classmethod
    def after(cls, seconds: float | None) -> Deadline:
        if seconds is not None and not seconds > 0:
            raise InputError("--time-limit", f"is {seconds}", "give a number of seconds above 0")
        return cls() if seconds is None else cls(seconds, time.monotonic())

    def has_passed(self, share: float = 1.0) -> bool:
        return time.monotonic() - self.start > share * self.seconds


class Budget:
    """`float_pass` is what the float model takes for all the calibration data, in seconds."""

    def __init__(self, float_pass: float, effort: str, deadline: Deadline) -> None:
        self.total = min(EFFORTS[effort] * (FIXED_SECONDS + FLOAT_PASSES * float_pass), deadline.seconds / 2)
        self.spent, self._deadline = 0.0, deadline

    @property
    def left(self) -> float:
        return 0.0 if self.is_out_of_time else max(self.total - self.spent, 0.0)

    @property
    def is_out_of_time(self) -> bool:
        return self._deadline.has_passed(0.8)  # checking and saving the result take the rest


def planning_seconds(nodes: int) -> float:
    return _PLANNING * nodes


def loading_seconds(nodes: float, weights: float) -> float:
    return _LOADING * nodes + _PER_WEIGHT * weights


def rounding_seconds(weights: float) -> float:
    return _ROUNDING * weights
