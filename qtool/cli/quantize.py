"""`qtool quantize`."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qtool.cli.common import FILE, MISSED, Number, common_options, config_option, skip_padding_option
from qtool.cli.console import complain, file_size, print_json, printable
from qtool.cli.data_options import data_options

if TYPE_CHECKING:
    from qtool.api.quantize import QuantizeResult

_SHOWN_OUTPUTS = 6


@click.command()
@click.argument("model", type=FILE)
@click.option("--output", "-o", type=FILE, required=True, metavar="FILE", help="Where to write the int8 model.")
@click.option("--calibration", type=FILE, multiple=True, metavar="FILE", help="In place of --data; several merge.")
@config_option
@skip_padding_option
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave the nodes whose name fits this glob in float.")
@click.option("--min-sqnr", type=Number(), metavar="DB", help="The fidelity floor, on every output [20].")
@click.option("--tune", is_flag=True, help="Time the candidates on this CPU; the result can differ between runs.")
@click.option("--save-config", type=FILE, metavar="FILE", help="Write the decisions as a config that repeats them.")
@common_options
@data_options
def quantize(*, model: Path, output: Path, as_json: bool, quiet: bool, **options: Any) -> None:
    """Write an int8 version of MODEL that is faster and keeps the fidelity floor."""
    from qtool.api.quantize import quantize as run

    result = run(model, output, **options)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif not quiet:
        click.echo("\n".join(map(printable, _summary(result))))
    for note in result.notes:
        complain("warning: ", note)
    if not result.passed:
        worst = min(result.outputs, key=lambda output: output.sqnr_db)
        complain("missed: ", f"{worst.name} has {worst.sqnr_db:.1f} dB, below the floor of {result.min_sqnr:g} dB")
        if result.at_fault:
            complain("  most of the error comes from: ", ", ".join(result.at_fault))
        complain("  ", "leave layers in float with --exclude, use the default config, or lower --min-sqnr")
        sys.exit(MISSED)


def _summary(result: QuantizeResult) -> list[str]:
    from qtool.numerics.fidelity import EXACT_DB

    sizes = f"{file_size(result.float_size)} -> {file_size(result.size)} ({result.size / result.float_size:.2f}x)"
    lines = [
        f"Wrote {result.output}",
        f"  size      {sizes}",
        f"  int8      {result.int8_percent:.1f}% of multiply-adds, {result.int8_layers} of {result.layers} layers",
        f"  speed-up  {'not measured' if result.speedup is None else f'{result.speedup:.2f}x on this CPU'}",
    ]
    if not result.outputs:
        return [*lines, "  SQNR      not measured: give --data"]
    worst_first = sorted(result.outputs, key=lambda output: output.sqnr_db)
    for index, output in enumerate(worst_first[:_SHOWN_OUTPUTS]):
        figure = "exact" if output.sqnr_db >= EXACT_DB else f"{output.sqnr_db:.1f} dB"
        lines.append(f"  {'' if index else 'SQNR':<8}  {figure}  {output.name}")
    if len(worst_first) > _SHOWN_OUTPUTS:
        lines.append(f"            and {len(worst_first) - _SHOWN_OUTPUTS} more outputs that are no worse")
    floor = "" if result.min_sqnr is None else f"; the floor is {result.min_sqnr:g} dB"
    return [*lines, f"            on {result.judged_on} feed{'s' * (result.judged_on != 1)}{floor}"]
