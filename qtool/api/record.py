"""`qtool.record`, which the command of that name calls."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.errors import InputError
from qtool.files import cause_of, check_writable
from qtool.recording.command import Command, words_of
from qtool.recording.harvest import RecordedModel, harvest, prune
from qtool.recording.hook.sampling import DEFAULT_LIMITS, SampleLimits
from qtool.recording.hook.staging import write_limits
from qtool.recording.program import relayed_signals, run_program


@dataclass(frozen=True)
class RecordResult:
    """`exit_code` is the program's, or minus the signal that ended it. `notes` say what was left out, and why."""

    exit_code: int
    models: tuple[RecordedModel, ...]
    notes: tuple[str, ...]


def record(command: Command, output: str | os.PathLike[str], *, max_feeds: int | None = None) -> RecordResult:
    """Run a Python program, and save a sample of what it feeds to each onnxruntime session in `output`.

    A string is split into words as a shell would. A program that fails is not an error: see `exit_code`.
    Raises InputError if the command cannot be started or `output` cannot be written.
    """
    words = words_of(command)
    if max_feeds is not None and max_feeds < 1:
        raise InputError("--max-feeds", f"is {max_feeds}", "give 1 or more")
    target, limits = Path(output), DEFAULT_LIMITS if max_feeds is None else SampleLimits(int(max_feeds))
    with relayed_signals() as relay, _staging_in(target, limits) as staging:
        exit_code = run_program(words, staging, relay, lambda: prune(staging, limits))
        if not staging.is_dir():
            return RecordResult(exit_code, (), (f"nothing was recorded: the program emptied or removed {target}",))
        try:
            models, notes = harvest(staging, target, limits)
        except OSError as error:  # the program's exit code still counts
            models, notes = [], [f"{target}: not all feeds could be put there ({cause_of(error)})"]
    return RecordResult(exit_code, tuple(models), tuple(notes))


@contextmanager
def _staging_in(output: Path, limits: SampleLimits) -> Iterator[Path]:
    """Yield a hidden folder inside the output folder, so that feeds are moved into place and not copied."""
    try:
        made = [folder for folder in (output, *output.parents) if not folder.exists()]
        if not made and not output.is_dir():
            raise InputError(output, "is not a folder", "give -o a folder for the feeds")
        output.mkdir(parents=True, exist_ok=True)
        check_writable(output)
        staging = tempfile.TemporaryDirectory(prefix=".qtool-", dir=output.resolve(), ignore_cleanup_errors=True)
        write_limits(Path(staging.name), limits)
    except OSError as error:
        raise InputError(output, f"cannot be written ({cause_of(error)})", "choose another folder") from error
    try:
        yield Path(staging.name)
    finally:
        staging.cleanup()
        for folder in made:
            with suppress(OSError):  # it goes only if it is empty
                folder.rmdir()
