"""`qtool record`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from qtool.cli.common import FILE, failures_as_exit_codes
from qtool.cli.console import print_stderr
from qtool.cli.process import guard_streams
from qtool.errors import counted, file_size

if TYPE_CHECKING:
    from qtool.recording.harvest import RecordedModel

_EXAMPLE = """\b
Example:
  qtool record -o feeds -- python app.py photos/
  qtool quantize model.onnx --data feeds/model -o model.int8.onnx
"""


@click.command(epilog=_EXAMPLE, context_settings={"allow_interspersed_args": False})
@click.option("--output", "-o", type=FILE, required=True, metavar="DIR", help="Gets a folder of feeds for each model.")
@click.option("--max-feeds", type=click.IntRange(min=1), metavar="N", help="Feeds for each model [64, within 512 MB].")
@click.option("--quiet", "-q", is_flag=True, help="Print no summary; warnings and errors remain.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def record(*, command: tuple[str, ...], output: Path, max_feeds: int | None, quiet: bool) -> None:
    """Run your Python program, and save what it feeds to onnxruntime, for --data.

    The program runs unchanged, and its output and exit code pass through. The feeds hold your data.
    """
    guard_streams()
    with failures_as_exit_codes():
        from qtool.api.record import record as run

        result = run(command, output, max_feeds=max_feeds)
        for note in result.notes:
            print_stderr("warning: ", note)
        if result.models and not quiet:
            if result.exit_code:
                print_stderr("warning: ", "the program did not end well, so the feeds may cover only part of its work")
            for line in _summary(result.models):
                print_stderr("", line)  # standard output is the program's
    _end_like_the_program(result.exit_code)


def _summary(models: tuple[RecordedModel, ...]) -> list[str]:
    lines = ["Recorded feeds, which hold your data:"]
    for model in models:
        runs = f"{model.feeds:,} of {counted(model.runs, 'run')}"
        kinds = f", {model.kinds} kinds of step" if model.kinds > 1 else ""
        lines.append(f"  {model.folder}  {runs}{kinds} ({file_size(model.size)})")
    lines.append("To quantize:")
    for model in models:
        paths = _word(model.model), "--data", _word(model.folder), "-o", _word(Path(f"{model.folder.name}.int8.onnx"))
        lines.append(f"  qtool quantize {shlex.join(paths)}")
    return lines


def _word(path: Path) -> str:
    with suppress(ValueError, OSError):
        path = path.relative_to(Path.cwd())
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)


def _end_like_the_program(exit_code: int) -> NoReturn:
    """Exit with the program's code, or die of the signal that ended it.

    A shell stops a loop for a command that died of Ctrl-C, and not for one that exited with 130.
    """
    if exit_code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of qtool would replace the program's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    sys.exit(128 - exit_code if exit_code < 0 else exit_code)
