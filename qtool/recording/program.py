"""Running the user's program as if qtool were not there: with its streams, its signals and its exit code."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qtool.recording.command import start_hooked

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_POLL_SECONDS, _WITNESS_SECONDS, _TIDY_SECONDS = 0.05, 0.2, 2.0
# Says that it is ready, then echoes the number of each signal that it gets, until its input is closed.
_WITNESS = """
import os, signal, sys
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in sys.argv[1:]:
    signal.signal(int(number), lambda *_: None)
os.write(1, b"\\0")
os.read(0, 1)
"""


class SignalRelay:
    """Passes on the signals that were sent to qtool alone.

    Ctrl-C goes to the whole process group, and to pass that on would interrupt the program's own clean-up. A handler
    cannot tell whom a signal was sent to, so an idle process in the group, the witness, reports those that it gets.
    """

    def __init__(self, witness: int | None, ignored: Sequence[int]) -> None:
        self._witness, self.ignored = witness, ignored
        self._witnessed: list[int] = []
        self.received: deque[int] = deque()

    def ignore_again(self) -> None:
        """Let the program inherit the signals that were ignored when qtool started, as under nohup."""
        for number in self.ignored:
            signal.signal(number, signal.SIG_IGN)

    def pass_on(self, program: subprocess.Popen[bytes]) -> None:
        while self.received:
            number = self.received.popleft()
            with suppress(ProcessLookupError):
                if not self._reached(program, number):
                    program.send_signal(number)

    def _reached(self, program: subprocess.Popen[bytes], number: int) -> bool:
        if self._witness is None:
            return True  # Windows has only Ctrl-C, which reaches every process of the console
        if number not in self._witnessed and select.select([self._witness], [], [], _WITNESS_SECONDS)[0]:
            self._witnessed += os.read(self._witness, 256)
        if number not in self._witnessed:
            return False
        if number not in self.received:  # signals that come close together can merge
            self._witnessed = [other for other in self._witnessed if other != number]
        return os.getpgid(program.pid) == os.getpgrp()


@contextmanager
def relayed_signals() -> Iterator[SignalRelay]:
    """Collect signals for the program while the context lasts, so that they do not stop qtool."""
    numbers = [getattr(signal, name) for name in _RELAYED if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) is not None]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    # These are passed on too: a program may set a handler for a signal that it inherited as ignored.
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    with ExitStack() as stack:
        witness = stack.enter_context(_witness(numbers)) if numbers and os.name == "posix" else None
        relay = SignalRelay(witness, ignored)
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda got, _: relay.received.append(got)))
        yield relay


@contextmanager
def _witness(numbers: Sequence[int]) -> Iterator[int]:
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(number)) for number in numbers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as witness:
        assert witness.stdout
        os.read(witness.stdout.fileno(), 1)
        try:
            yield witness.stdout.fileno()
        finally:
            witness.kill()  # a fork of a host program may hold its input open


def run_program(command: Sequence[str], staging: Path, relay: SignalRelay, tidy: Callable[[], None]) -> int:
    """Return the program's exit code, or minus the signal that ended it. Call `tidy` now and then while it runs."""
    if stopped_by := [number for number in list(relay.received) if number not in relay.ignored]:
        return -stopped_by[0]
    before_start = relay.ignore_again if relay.ignored and os.name == "posix" else None
    with start_hooked(command, staging, close_fds=False, preexec_fn=before_start) as program:
        due = time.monotonic() + _TIDY_SECONDS
        while True:
            with suppress(subprocess.TimeoutExpired):
                return program.wait(_POLL_SECONDS)
            relay.pass_on(program)
            if time.monotonic() > due:
                with suppress(OSError):
                    tidy()
                due = time.monotonic() + _TIDY_SECONDS
