"""Progress of a run: its stages, and the long loops in them. Silent until the command line installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Done = Callable[[], float]  # returns how much of a stage is done, from 0 to 1. Another thread may call it


class Display:
    """The default display, which shows nothing."""

    def track(self, items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
        return items

    def stage(self, description: str, share: float, done: Done | None) -> AbstractContextManager[None]:
        return nullcontext()


_SILENT = Display()
_display: ContextVar[Display] = ContextVar("display", default=_SILENT)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield the items, and show how far along they are. If `description` is the stage's, this is its progress."""
    return _display.get().track(items, description, total)


def stage(description: str, share: float, done: Done | None = None) -> AbstractContextManager[None]:
    """Mark a part of the run that is expected to take `share` of the time of the enclosing stage, or of the run."""
    return _display.get().stage(description, share, done)


@contextmanager
def activity(description: str) -> Iterator[None]:
    """Show one long step, of which nothing tells how far along it is."""
    for _ in track([None], description, 1):
        yield


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
