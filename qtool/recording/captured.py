"""Running the user's program for what it prints, with other models in the place of those that it opens."""

import os
import signal
import stat
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.limits import MAX_PRINTED_BYTES
from qtool.recording.command import start_hooked
from qtool.recording.harvest import prune
from qtool.recording.hook.sampling import SampleLimits
from qtool.recording.hook.staging import write_limits, write_swaps

_POLL_SECONDS, _GRACE_SECONDS, _TIDY_SECONDS = 0.05, 1.0, 2.0
_STEADY = {"PYTHONHASHSEED": "0"}  # or each run prints a set in another order
_ERROR_BYTES, _ERROR_CHARACTERS = 4096, 300


@dataclass(frozen=True)
class Captured:
    """`failure` says how the program ended, unless that was with exit code 0."""

    printed: str
    seconds: float
    failure: str


def has_input() -> bool:
    """Return whether the program gets qtool's standard input. Only a file can be read once for each run."""
    try:
        return stat.S_ISREG(os.fstat(0).st_mode)
    except OSError:
        return False


def run_captured(
    command: Sequence[str], staging: Path, limits: SampleLimits, swaps: Mapping[str, str], timeout: float
) -> Captured:
    """`staging` is an empty folder, in which the hook leaves what it saw."""
    write_limits(staging, limits)
    write_swaps(staging, swaps)
    out, errors, began = staging / "stdout", staging / "stderr", time.monotonic()
    with out.open("wb") as stdout, errors.open("wb") as stderr, _rewound_input() as stdin:
        # In a session of its own, the program can be stopped together with all its children.
        program = start_hooked(
            command, staging, _STEADY, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        try:
            failure = _wait(program, out, began + timeout, staging, limits)
        finally:
            _stop(program)
    seconds = time.monotonic() - began
    if failure is None and (code := program.returncode):
        ending = f"exited with code {code}" if code > 0 else f"died of signal {-code}"
        failure = ending + _last_words(errors)
    printed = "" if failure else out.read_bytes().decode(errors="backslashreplace")
    return Captured(printed, seconds, failure or "")


def _wait(program: subprocess.Popen[bytes], out: Path, end: float, staging: Path, limits: SampleLimits) -> str | None:
    """Return why the program must be stopped, or None once it has ended."""
    began = tidied = time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            program.wait(_POLL_SECONDS)
        if out.stat().st_size > MAX_PRINTED_BYTES:
            return f"printed more than {MAX_PRINTED_BYTES >> 20} MB"
        if program.returncode is not None:
            return None
        if (now := time.monotonic()) > end:
            return f"was still running after {now - began:.0f} s"
        if now > tidied + _TIDY_SECONDS:
            with suppress(OSError):
                prune(staging, limits)
            tidied = time.monotonic()


def _stop(program: subprocess.Popen[bytes]) -> None:
    """End the program and what it started. It gets a moment to clean up."""
    if os.name != "posix":
        if program.poll() is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(program.pid)], capture_output=True, check=False)
        return
    try:
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(program.pid, signal.SIGTERM)
            program.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()


@contextmanager
def _rewound_input() -> Iterator[int]:
    if not has_input():
        yield subprocess.DEVNULL
        return
    start = os.lseek(0, 0, os.SEEK_CUR)
    try:
        yield 0
    finally:
        os.lseek(0, start, os.SEEK_SET)


def _last_words(errors: Path) -> str:
    with errors.open("rb") as file:
        file.seek(max(errors.stat().st_size - _ERROR_BYTES, 0))
        lines = file.read().decode(errors="backslashreplace").strip().splitlines()
    return f" ({lines[-1].strip()[:_ERROR_CHARACTERS]})" if lines else ""
