"""`qtool quantize`."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qtool.cli.common import FILE, MISSED, Number, common_options, config_option, skip_padding_option
from qtool.cli.console import file_size, print_json, print_stderr
from qtool.cli.data_options import data_options
from qtool.cli.goal_options import goal_options
from qtool.errors import printable

if TYPE_CHECKING:
    from qtool.api.quantize_result import QuantizeResult


@click.command()
@click.argument("model", type=FILE)
@click.option("--output", "-o", type=FILE, required=True, metavar="FILE", help="Where to write the int8 model.")
@click.option("--calibration", type=FILE, multiple=True, metavar="FILE", help="In place of --data; several merge.")
@config_option
@skip_padding_option
@click.option("--batch-invariant", is_flag=True, help="No sample's answer may depend on the others in its batch.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave the nodes whose name fits this glob in float.")
@goal_options
@click.option("--effort", type=click.Choice(["quick", "normal", "thorough"]), help="How long to search [normal].")
@click.option("--time-limit", type=Number(0, min_open=True), metavar="SECONDS", help="Write the best model by then.")
@click.option("--target", metavar="auto|NAME|FILE", help="The CPU to optimize for: a class, or a price file [auto].")
@click.option("--tune", is_flag=True, help="Time the candidates on this CPU; the result can differ between runs.")
@click.option("--save-config", type=FILE, metavar="FILE", help="Write the decisions as a config that repeats them.")
@common_options
@data_options
def quantize(*, model: Path, output: Path, as_json: bool, quiet: bool, **options: Any) -> None:
    """Write an int8 version of MODEL that is faster and gives the same answers."""
    from qtool.api.quantize import quantize as run
    from qtool.render.fidelity import miss_of

    result = run(model, output, **options)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif not quiet:
        click.echo("\n".join(map(printable, _summary(result))))
    for note in result.notes:
        print_stderr("warning: ", note)
    if not result.passed:
        for goal in (goal for goal in result.goals if not goal.passed):
            print_stderr("missed: ", miss_of(goal))
        if result.at_fault:
            print_stderr("  most of the error comes from: ", ", ".join(result.at_fault))
        print_stderr("  ", "leave layers in float with --exclude, use the default config, or relax the goal")
        sys.exit(MISSED)


def _summary(result: QuantizeResult) -> list[str]:
    from qtool.render.quantize_summary import fidelity_lines, labelled, rate_lines

    sizes = f"{file_size(result.float_size)} -> {file_size(result.size)} ({result.size / result.float_size:.2f}x)"
    lines = [
        *fidelity_lines(result.assessment),
        ("speed-up", "not measured" if result.speedup is None else f"{result.speedup:.2f}x on this CPU"),
        *rate_lines(result.rates),
        ("int8", f"{result.int8_percent:.1f}% of multiply-adds, {result.int8_layers} of {result.layers} layers"),
        ("size", sizes),
        *([("target", result.target)] if result.target else []),
    ]
    return [f"Wrote {result.output}", *labelled(lines)]
