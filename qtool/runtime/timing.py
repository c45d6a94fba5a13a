"""Timing sessions against each other, so that a busy machine does not mislead.

The clock is the calling thread's CPU time: that thread works or spins for as long as a run lasts. The sessions take
turns, so that what a neighbour does to the caches slows them all alike.
"""

import platform
import time
from collections.abc import Sequence

import numpy as np

from qtool.feeds import Feed
from qtool.runtime.session import Session

TURN_SECONDS = 0.02  # how long one session runs before the next takes over
# Windows counts a thread's time in ticks of 16 ms.
clock = time.perf_counter if platform.system() == "Windows" else time.thread_time


def alternate(sessions: Sequence[Session], feeds: Sequence[Feed], seconds: float, rounds: int = 9) -> np.ndarray:
    """Return milliseconds per feed as [round, session], for `rounds` rounds, or as few as 3 if `seconds` run out."""
    deadline = time.perf_counter() + seconds
    times: list[list[float]] = []
    while len(times) < rounds and (len(times) < 3 or time.perf_counter() < deadline):
        times.append([_turn(session, feeds) for session in sessions])
    return np.array(times)


def _turn(session: Session, feeds: Sequence[Feed]) -> float:
    session.run(feeds[0])  # brings its weights back into the cache, and outlasts the other's spinning threads
    start, done = clock(), 0
    while not done or clock() - start < TURN_SECONDS:
        for feed in feeds:
            session.run(feed)
        done += len(feeds)
    return 1000 * (clock() - start) / done
