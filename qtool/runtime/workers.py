"""Spreading numpy's work over the threads that a run may use."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

T = TypeVar("T")

_MOST_WORKERS = 8  # each holds a few copies of a weight, and more would only wait for Python's lock


def for_each(work: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """Do the work for each item, in any order. `threads` of 0 means one for each core."""
    threads = threads or os.cpu_count() or 1
    pool = ThreadPoolExecutor(workers := min(threads, _MOST_WORKERS))
    with threadpool_limits(threads // workers):
        try:
            list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)  # an interrupt waits only for the items in hand
