"""`qtool calibrate`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from qtool.cli.common import FILE, common_options, config_option, skip_padding_option
from qtool.cli.console import print_json
from qtool.cli.data_options import data_options
from qtool.cli.goal_options import labels_option
from qtool.errors import file_size, printable


@click.command()
@click.argument("model", type=FILE)
@click.option("--output", "-o", type=FILE, required=True, metavar="FILE", help="Where to write the calibration.")
@config_option
@skip_padding_option
@labels_option
@common_options
@data_options
def calibrate(*, model: Path, output: Path, data: str | None, as_json: bool, quiet: bool, **options: Any) -> None:
    """Measure MODEL's activations on your data, for `quantize --calibration`.

    The file also keeps some of the feeds, so treat it as you treat the data.
    """
    if data is None:
        raise click.UsageError("Missing option '--data'.")
    from qtool.api.calibrate import calibrate as run

    result = run(model, data, output, **options)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif not quiet:
        click.echo(f"Wrote {printable(result.output)} ({file_size(result.size)})")
        click.echo(f"  ranges  {result.tensors} tensors, from {result.feeds - result.held_out} of {result.feeds} feeds")
        click.echo(f"  feeds   {result.kept} are kept in the file, {result.held_out} of them aside from the ranges")
