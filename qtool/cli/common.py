"""What all commands share: three options, and the meaning of exit codes."""

import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from qtool.cli.console import print_stderr, reporting
from qtool.cli.process import Stopped, guard_streams, stopping_on_signals
from qtool.errors import InputError
from qtool.version import __version__

MISSED = 1
BAD_INPUT = 2
FAULT = 70
INTERRUPTED = 130

FILE = click.Path(path_type=Path)

config_option = click.option(
    "--config", default="default", metavar="NAME|FILE", help="default, full, portable, dynamic, int4, or a TOML file."
)
skip_padding_option = click.option(
    "--skip-padding", is_flag=True, help="Skip padded tokens even without a proof, or if an output is then 0 there."
)


class WithProgram(click.Command):
    """A command that takes the user's own after `--`. Without that sign, a stray word is a mistake and is not run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after = args[args.index("--") + 1 :] if "--" in args else []
        rest = super().parse_args(ctx, args)
        words = list(ctx.params.get("command") or ())
        if not ctx.resilient_parsing and len(words) > len(after):
            ctx.fail(f"Got unexpected extra argument ({words[0]}); a program to run goes after `--`.")
        ctx.params["command"] = words or None
        return rest


command_argument = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")


class Number(click.FloatRange):
    """A float that is not NaN or infinite: a comparison with those would pass or fail whatever the model."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a finite number.", param, ctx)
        return number

    def _describe_range(self) -> str:
        return "" if self.min is None and self.max is None else super()._describe_range()


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json, --quiet and --threads, and turn every failure into a message and an exit code."""

    @click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="Threads for onnxruntime [all cores].")
    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
    @click.option("--quiet", "-q", is_flag=True, help="Print no progress and no summary; warnings and errors remain.")
    @functools.wraps(command)
    def guarded(*, threads: int | None, quiet: bool, **options: Any) -> None:
        guard_streams()
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # nothing about a user's model leaves the machine
        with failures_as_exit_codes(), stopping_on_signals(), reporting(quiet):
            command(threads=threads or 0, quiet=quiet, **options)

    return guarded


@contextmanager
def failures_as_exit_codes() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except InputError as error:
        print_stderr("error: ", error)
        sys.exit(BAD_INPUT)
    except MemoryError:
        print_stderr("error: ", "out of memory; use smaller feeds, or a machine with more")
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt as stop:
        print_stderr("", "interrupted; no output is left half-written")
        sys.exit(128 + stop.number if isinstance(stop, Stopped) else INTERRUPTED)
    except Exception as error:
        _report_fault(error)
        sys.exit(FAULT)


def _report_fault(error: Exception) -> None:
    if os.environ.get("QTOOL_TRACEBACK"):
        traceback.print_exception(error)
    print_stderr("internal error: ", f"{type(error).__name__}: {error}")
    print_stderr(
        "",
        f"This is a fault in qtool {__version__}, not in your input. Please run the command again with "
        "QTOOL_TRACEBACK=1 and report what it prints on the issue tracker of the repository you installed from.",
    )
