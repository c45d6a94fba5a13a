"""Timing sessions against each other. They take turns, so that what a neighbour does to the caches slows all alike."""

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from qtool.feeds import Feed


class Timed(Protocol):
    def milliseconds(self, feeds: Sequence[Feed]) -> float: ...


def alternate(sessions: Sequence[Timed], feeds: Sequence[Feed], seconds: float, rounds: int = 9) -> np.ndarray:
    """Return milliseconds per feed as [round, session], for `rounds` rounds, or as few as 3 if `seconds` run out."""
    deadline = time.perf_counter() + seconds
    times: list[list[float]] = []
    while len(times) < rounds and (len(times) < 3 or time.perf_counter() < deadline):
        times.append([session.milliseconds(feeds) for session in sessions])
    return np.array(times)
