"""Timing models against each other on a machine whose speed drifts."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
from onnxruntime import InferenceSession

from benchmarks.case import Feed

ROUNDS = 9
TURN_SECONDS = 0.1


def time_in_turns(sessions: Mapping[str, InferenceSession], feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
    """Seconds per feed in each round. A slow spell hits all models of a round, and so cancels in their ratio."""
    rounds = [{name: _turn(session, feeds) for name, session in sessions.items()} for _ in range(ROUNDS)]
    return {name: np.array([turns[name] for turns in rounds]) for name in sessions}


def _turn(session: InferenceSession, feeds: Sequence[Feed]) -> float:
    session.run(None, feeds[0])  # the previous model has evicted this one from the caches
    began, passes, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < TURN_SECONDS:
        for feed in feeds:
            session.run(None, feed)
        passes, elapsed = passes + 1, time.perf_counter() - began
    return elapsed / (passes * len(feeds))
