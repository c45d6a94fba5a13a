"""`qtool measure`."""

import dataclasses
from pathlib import Path

import click

from qtool.cli.common import FILE, common_options
from qtool.cli.console import print_json
from qtool.errors import printable


@click.command()
@click.option("--output", "-o", type=FILE, required=True, metavar="FILE", help="Where to write the prices.")
@common_options
def measure(*, output: Path, as_json: bool, quiet: bool, threads: int) -> None:
    """Measure what kernels take on one core of this CPU, for `quantize --target FILE`."""
    if threads > 1:
        raise click.UsageError("Prices are those of one core; leave out --threads.")
    from qtool.api.measure import measure as run

    result = run(output)
    if as_json:
        print_json(dataclasses.asdict(result))
    elif not quiet:
        click.echo(f"Wrote {printable(result.output)}")
        click.echo(f"  CPU      {printable(result.cpu)}, nearest to the class {result.nearest}")
        click.echo(f"  int8     {result.int8_speedup:.1f}x as fast as float on a large product")
