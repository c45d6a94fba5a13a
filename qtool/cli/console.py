"""The terminal: results on standard output, progress and warnings on standard error."""

from __future__ import annotations

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from qtool import progress
from qtool.cli.progress_lines import ProgressLines
from qtool.errors import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

SCHEMA = 1


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints strings as they are, with no markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_rendered(render: Callable[[int | None], Text]) -> None:
    """`render` gets the terminal's width, or None for a pipe."""
    terminal = console()
    terminal.print(render(terminal.width if terminal.is_terminal else None), soft_wrap=True)


def print_json(document: Mapping[str, Any]) -> None:
    click.echo(json.dumps({"schema": SCHEMA, **document}, indent=2, allow_nan=False, default=str))


def print_stderr(label: str, message: object) -> None:
    click.echo(f"{label}{printable(message)}", err=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a live progress bar replaces it, to print above itself.
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(record.getMessage()), file=sys.stderr, flush=True)


class _Bars(progress.Display):
    def track(self, items: Iterable[Any], description: str, total: int | None) -> Iterator[Any]:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, total=total, description=description)


@contextmanager
def _display(quiet: bool) -> Iterator[progress.Display]:
    if quiet or sys.stderr.isatty():
        yield progress.Display() if quiet else _Bars()
        return
    lines = ProgressLines(lambda text: click.echo(text, err=True))
    with lines.ticking():
        yield lines


@contextmanager
def reporting(quiet: bool) -> Iterator[None]:
    """Show notes, warnings and progress while the context lasts. `quiet` keeps only the warnings."""
    logger, handler = logging.getLogger("qtool"), _Messages()
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
    try:
        with (
            _display(quiet) as display,
            progress.shown_by(display),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # numpy's, on a model that gives NaN
        ):
            yield
    finally:
        logger.removeHandler(handler)
