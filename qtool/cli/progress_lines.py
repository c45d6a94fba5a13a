"""Progress for a log: a line when each stage starts, and another now and then while it lasts."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from qtool.progress import Display, Done

T = TypeVar("T")

SILENT_SECONDS = 5.0  # a run that is over by then prints nothing
HEARTBEAT_SECONDS = 20.0
_TICK_SECONDS = 0.5
_LEAST_DONE = 0.09  # less than this says nothing about the rest


class ProgressLines(Display):
    def __init__(self, write: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._write, self._clock = write, clock
        self._began = self._last = clock()
        self._stage = "working", 0.0, 1.0  # its description, and the shares of the run at which it starts and ends
        self._reached = 0.0
        self._done: Done | None = None
        self._staged: float | None = None  # when the first stage began: the imports before it say nothing of the rest
        self._loop = ""
        self._held: list[str] = []
        self._lock = threading.Lock()

    @contextmanager
    def stage(self, description: str, share: float, done: Done | None) -> Iterator[None]:
        outer = _, start, end = self._stage
        outer_done = self._done
        end = min(self._reached + share * (end - start), end)
        with self._lock:
            self._staged = self._clock() if self._staged is None else self._staged
            self._stage, self._done = (description, self._reached, end), done
            self._held.append(self._line())
        self.tick()
        try:
            yield
        finally:
            self._stage, self._reached, self._done = outer, end, outer_done

    def track(self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        (stage, start, end), outer_loop = self._stage, self._loop
        own = description == stage
        try:
            for done, item in enumerate(items):
                count = "" if total == 1 else f"{done + 1}{f' of {total}' if total else ''}"
                self._loop = ", ".join(filter(None, ["" if own else description, count]))
                if own and total:
                    self._reached = max(self._reached, start + (end - start) * min(done / total, 1))
                yield item
        finally:
            self._loop = outer_loop

    def tick(self) -> None:
        """Write the lines that are due."""
        with self._lock:
            now = self._clock()
            if not self._held and now - self._last >= HEARTBEAT_SECONDS:
                self._held.append(self._line())
            if self._held and now - self._began >= SILENT_SECONDS:
                self._write("\n".join(self._held))
                self._held, self._last = [], now

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Call `tick` from another thread, so that lines also come during one long step."""
        stop = threading.Event()

        def run() -> None:
            while not stop.wait(_TICK_SECONDS):
                self.tick()

        thread = threading.Thread(target=run, name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _line(self) -> str:
        elapsed, reached, (_, start, end) = self._clock() - self._began, self._reached, self._stage
        if done := self._done:
            reached = max(reached, start + (end - start) * min(done(), 1))
        line = f"[{int(elapsed) // 60}:{int(elapsed) % 60:02}] {self._stage[0]}"
        line += f" ({self._loop})" if self._loop else ""
        if self._staged is None or reached < _LEAST_DONE:
            return line
        left = (self._clock() - self._staged) * (1 - reached) / reached
        return f"{line}, about {f'{max(left, 1):.0f} s' if left < 100 else f'{left / 60:.0f} min'} left"
