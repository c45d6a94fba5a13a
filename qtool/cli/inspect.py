"""`qtool inspect`."""

import sys
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from qtool.cli.common import FILE, MISSED, Number, common_options
from qtool.cli.console import console, print_json, print_stderr
from qtool.cli.data_options import data_options
from qtool.cli.goal_options import goal_options
from qtool.errors import InputError
from qtool.files import check_output

_EXAMPLES = """\b
Examples:
  qtool inspect model.onnx
  qtool inspect model.int8.onnx --only flagged
  qtool inspect model.int8.onnx --reference model.onnx --data feeds/ \\
      --min-agreement 98 --min-speedup 1.2 --html report.html
"""


def _complete_config(_context: click.Context, _parameter: click.Parameter, start: str) -> list[CompletionItem]:
    from qtool.config.read import PRESETS

    presets = [CompletionItem(name) for name in PRESETS if name.startswith(start)]
    return presets or [CompletionItem(start, type="file")]


@click.command(epilog=_EXAMPLES)
@click.argument("model", type=FILE)
@click.option("--reference", type=FILE, metavar="FLOAT_MODEL", help="Measure against this model, on --data.")
@click.option(
    "--config",
    metavar="C",
    shell_complete=_complete_config,
    help="Goals to gate on, and rules to preview on a float model [full].",
)
@goal_options
@click.option("--skip-padding", is_flag=True, help="Nobody reads the outputs at padded positions: leave them out.")
@click.option("--min-int8", type=Number(0, 100), metavar="PERCENT", help="Gate: multiply-adds on int8 kernels.")
@click.option("--min-speedup", type=Number(0), metavar="X", help="Gate: speed-up over the reference.")
@click.option("--full", is_flag=True, help="Print every finding and every table but that of the nodes.")
@click.option("--nodes", is_flag=True, help="Print the table of all nodes, or of a calibration file's tensors.")
@click.option("--name", "names", multiple=True, metavar="GLOB", help="List the nodes of this name. Repeatable.")
@click.option(
    "--op", "ops", multiple=True, metavar="GLOB", help="List the nodes of this operator or kernel. Repeatable."
)
@click.option(
    "--only", type=click.Choice(["int8", "float", "flagged"]), help="List these nodes; flagged is by a finding."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a CI job summary.")
@click.option("--html", type=FILE, metavar="FILE", help="Also write a self-contained page with charts.")
@common_options
@data_options
def inspect(
    model: Path,
    *,
    full: bool,
    nodes: bool,
    names: tuple[str, ...],
    ops: tuple[str, ...],
    only: str | None,
    markdown: bool,
    html: Path | None,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Explain a model, measure it, and gate it in CI.

    MODEL is a float model, a quantized model from any tool, or a calibration file. Each goal is a gate, and a
    missed gate exits 1.
    """
    if as_json and markdown:
        raise InputError("--markdown", "and --json both take standard output", "choose one")
    if html:
        others = (options[name] for name in ("reference", "data", "labels", "config"))
        check_output(html, [model, *map(Path, filter(None, others))])
        _refuse_other_content(html)

    from qtool.analysis.nodes import filtered
    from qtool.api.inspect import inspect as run
    from qtool.render.fidelity import too_little_data
    from qtool.render.gates import verdict
    from qtool.render.markdown import render_markdown
    from qtool.render.terminal import render_terminal

    report = run(model, html=html, **options)
    chosen, listing = filtered(report, names, ops, only), any((nodes, names, ops, only))
    if as_json:
        print_json(chosen.to_dict())
    elif markdown:
        click.echo(render_markdown(chosen, with_nodes=listing), nl=False)
    elif not quiet:
        terminal = console()
        columns = terminal.width if terminal.is_terminal else None
        terminal.print(render_terminal(report, chosen if listing else None, columns, full=full), soft_wrap=True)
    # The summary shows the gates itself, but a log that holds only standard error must say why the job failed.
    if as_json or markdown or quiet or not sys.stdout.isatty():
        for gate in report.gates:
            if not gate.passed:
                print_stderr("gate missed: ", verdict(gate))
        if caveat := report.comparison and too_little_data(report.comparison.goals, report.comparison.feeds):
            print_stderr("warning: ", caveat)
    if not report.passed:
        sys.exit(MISSED)


def _refuse_other_content(path: Path) -> None:
    """Refuse to overwrite a file that is not a web page, as `--html model.onnx` would."""
    if path.suffix.lower() not in (".html", ".htm") and path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(14).lower().startswith(b"<!doctype html"):
                raise InputError(path, "exists and is not a web page", "give --html a name that ends in .html")
