"""What a search may spend. It is counted in the target's prices, so the same run always does the same work."""

from __future__ import annotations

import time
from dataclasses import dataclass

from qtool.errors import InputError

# Calibrating, preparing and checking the result take about as much again as the search, so that a whole run stays
# within 20 seconds plus six runs of the float model over the data.
FIXED_SECONDS, FLOAT_PASSES = 8.0, 2.2
# Each trial of a method rounds all weights again, and on a large model that takes minutes and gains little.
MOST_SECONDS = 150.0
EFFORTS = {"quick": 0.35, "normal": 1.0, "thorough": 4.0}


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

    @property
    def left(self) -> float:
        return self.seconds - (time.monotonic() - self.start)

    def part(self, share: float) -> Deadline:
        """Return a deadline that starts now, and takes this share of the time that is left."""
        return Deadline(max(share * self.left, 0.0), time.monotonic())

    def has_passed(self, share: float = 1.0) -> bool:
        return time.monotonic() - self.start > share * self.seconds


@dataclass(frozen=True)
class Budget:
    seconds: float
    deadline: Deadline = Deadline()

    @classmethod
    def of(cls, float_pass: float, effort: str, deadline: Deadline) -> Budget:
        """`float_pass` is the seconds that the float model takes for the calibration data that counts."""
        usual = min(FIXED_SECONDS + FLOAT_PASSES * float_pass, MOST_SECONDS)
        return cls(min(EFFORTS[effort] * usual, deadline.seconds / 2), deadline)

    @property
    def is_out_of_time(self) -> bool:
        return self.deadline.has_passed(0.8)  # checking and saving the result take the rest
