"""Coping with closed streams, with encodings that lack a character, and with signals."""

import errno
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.files import cause_of

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RETRY_SECONDS = 0.05


def reader_has_left(error: OSError) -> bool:
    """Return whether the error is that of a closed pipe, which Windows reports as an invalid argument."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


class _ClosablePipe(io.FileIO):
    """A standard stream that drops its output once the pipe is closed, so that `| head` changes no exit code."""

    failed = False

    def write(self, content: Any) -> int:
        try:
            return len(content) if self.failed else super().write(content)
        except OSError as error:
            self.failed = True
            if reader_has_left(error) or self.fileno() != 1:
                return len(content)
            fact = f"cannot be written ({cause_of(error)})"
            raise InputError("standard output", fact, "free some space or send it elsewhere") from error


def guard_streams() -> None:
    """Make stdout and stderr survive a closed pipe or a poor encoding, unless a host program has replaced them."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115 (it stays open)
        elif stream is getattr(sys, f"__{name}__"):
            stream.reconfigure(errors="backslashreplace")
            if not stream.isatty():
                writer = io.BufferedWriter(_ClosablePipe(stream.fileno(), "w", closefd=False))
                setattr(sys, name, io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True))


class Stopped(KeyboardInterrupt):
    """A signal asked qtool to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise `Stopped` on SIGINT, SIGTERM or SIGHUP, so that scratch files are removed on the way out."""
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        raise Stopped(number)

    def retry(unraisable: Any) -> None:
        """Send the signal again if `Stopped` was raised inside a finalizer, where Python drops exceptions."""
        if isinstance(unraisable.exc_value, Stopped):
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [received[0]]).start()
        else:
            hook(unraisable)

    handled = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    previous = {number: signal.signal(number, stop) for number in handled}
    hook, sys.unraisablehook = sys.unraisablehook, retry
    try:
        yield
    except Exception:
        if received:  # an extension module that is being imported turns it into an ImportError
            raise Stopped(received[0]) from None
        raise
    finally:
        sys.unraisablehook = hook
        for number, handler in previous.items():
            signal.signal(number, handler)
