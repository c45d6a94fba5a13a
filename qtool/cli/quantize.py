"""`qtool quantize`."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qtool.cli.common import (
    FILE,
    MISSED,
    Number,
    WithProgram,
    command_argument,
    common_options,
    config_option,
    skip_padding_option,
)
from qtool.cli.console import print_json, print_rendered, print_stderr
from qtool.cli.data_options import data_options
from qtool.cli.goal_options import goal_options
from qtool.errors import file_size, printable

if TYPE_CHECKING:
    from qtool.api.quantize_result import FolderResult, QuantizeResult


_EXAMPLES = """\b
Examples:
  qtool quantize model.onnx --data samples.npz -o model.int8.onnx
  qtool quantize t5/ -o t5-int8/ --compare words --min-agreement 95 -- python app.py t5/
"""


@click.command(cls=WithProgram, epilog=_EXAMPLES)
@click.argument("model", type=FILE)
@command_argument
@click.option("--output", "-o", type=click.Path(), required=True, metavar="FILE|DIR", help="Where to write the result.")
@click.option("--calibration", type=FILE, multiple=True, metavar="FILE", help="In place of --data; several merge.")
@config_option
@skip_padding_option
@click.option("--batch-invariant", is_flag=True, help="No sample's answer may depend on the others in its batch.")
@click.option("--last-logits", is_flag=True, help="A decoder gives only its last position's logits. Pad on the left.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave the nodes whose name fits this glob in float.")
@goal_options
@click.option("--effort", type=click.Choice(["quick", "normal", "thorough"]), help="How long to search [normal].")
@click.option("--time-limit", type=Number(0, min_open=True), metavar="SECONDS", help="Write the best model by then.")
@click.option("--target", metavar="auto|NAME|FILE", help="The CPU class, runtime or price file to optimize for [auto].")
@click.option("--tune", is_flag=True, help="Time the candidates on this CPU; the result can differ between runs.")
@click.option("--save-config", type=FILE, metavar="FILE", help="Write the decisions as a config that repeats them.")
@click.option("--html", type=FILE, metavar="FILE", help="Also write the summary as a page, with more changed lines.")
@common_options
@data_options
def quantize(*, model: Path, output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Write an int8 version of MODEL, or of a folder of models, that is faster and gives the same answers.

    With a COMMAND, your Python program gives the data, and --min-agreement is about what it prints. It will run
    several times.
    """
    from qtool.api.quantize import quantize as run
    from qtool.api.quantize_result import FolderResult

    result = run(model, output, **options)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif not quiet and isinstance(result, FolderResult):
        _print_folder(result)
    elif not quiet and not isinstance(result, FolderResult):
        click.echo("\n".join(map(printable, _summary(result))))
    for note in result.notes:
        print_stderr("warning: ", note)
    if not result.passed:
        for miss in result.misses():
            print_stderr("missed: ", miss)
        if at_fault := getattr(result, "at_fault", ()):
            print_stderr("  most of the error comes from: ", ", ".join(at_fault))
        if result.program and not result.program.passed:
            print_stderr("  ", "relax the limit, allow its numbers a --tolerance, or give the search more time")
        else:
            print_stderr("  ", "leave layers in float with --exclude, use the default config, or relax the goal")
        sys.exit(MISSED)


def _print_folder(result: FolderResult) -> None:
    from qtool.render.program import judged_line
    from qtool.render.quantize_summary import verdict_lines
    from qtool.render.terminal import render_overview_text

    verdicts = [("judged", judged_line(result.program))] if result.program else []
    for model in result.models:
        verdicts += [(label, f"{model.name}: {text}") for label, text in verdict_lines(model.result.assessment)]
    print_rendered(lambda columns: render_overview_text(result.overview, f"Wrote {result.output}", verdicts, columns))


def _summary(result: QuantizeResult) -> list[str]:
    from qtool.render.program import change_lines, judged_line, program_caveats, program_facts
    from qtool.render.quantize_summary import fidelity_lines, labelled, rate_lines

    sizes = f"{file_size(result.float_size)} -> {file_size(result.size)} ({result.size / result.float_size:.2f}x)"
    lines = [
        *program_facts(program := result.program),
        *(("changed", line) for line in change_lines(program)),
        *program_caveats(program),
        *fidelity_lines(result.assessment),
        *([("judged", judged_line(program))] if program else []),
        *(("speed-up", text) for text in _speedups(result)),
        *rate_lines(result.rates if result.target_is_at_hand else ()),
        ("int8", f"{result.int8_percent:.1f}% of multiply-adds, {result.int8_layers} of {result.layers} layers"),
        ("size", sizes),
        *([("target", result.target)] if result.target else []),
    ]
    return [f"Wrote {result.output}", *labelled(lines)]


def _speedups(result: QuantizeResult) -> list[str]:
    here = "not measured" if result.speedup is None else f"{result.speedup:.2f}x on this CPU"
    if result.target_is_at_hand:
        return [here]
    estimate = result.estimated_speedup
    there = f"about {estimate:.1f}x on {result.target}, an estimate from its prices" if estimate else "not estimated"
    return [there, *([f"{here}, which is not that target"] if result.speedup else [])]
