"""`qtool inspect`."""

import functools
import sys
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from qtool.cli.common import FILE, MISSED, Number, WithProgram, command_argument, common_options
from qtool.cli.console import print_json, print_rendered, print_stderr
from qtool.cli.data_options import data_options
from qtool.cli.goal_options import goal_options
from qtool.errors import InputError
from qtool.files import check_output, check_page

_EXAMPLES = """\b
Examples:
  qtool inspect model.onnx
  qtool inspect model.int8.onnx --only flagged
  qtool inspect model.int8.onnx --reference model.onnx --data feeds/ \\
      --min-agreement 98 --min-speedup 1.2 --html report.html
  qtool inspect t5-int8/ --reference t5/ --min-agreement 90 -- python app.py t5/
"""


def _complete_config(_context: click.Context, _parameter: click.Parameter, start: str) -> list[CompletionItem]:
    from qtool.config.read import PRESETS

    presets = [CompletionItem(name) for name in PRESETS if name.startswith(start)]
    return presets or [CompletionItem(start, type="file")]


@click.command(cls=WithProgram, epilog=_EXAMPLES)
@click.argument("model", type=FILE)
@command_argument
@click.option("--reference", type=FILE, metavar="FLOAT_MODEL", help="Measure against this model or folder.")
@click.option(
    "--config",
    metavar="C",
    shell_complete=_complete_config,
    help="Goals to gate on, and rules to preview on a float model [full].",
)
@click.option("--target", metavar="auto|NAME|FILE", help="Also report what would not run there, or run slowly.")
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

    MODEL is a float model, a quantized model from any tool, a folder of those, or a calibration file. Each goal is
    a gate, and a missed gate exits 1. With a COMMAND, --min-agreement is about what your Python program prints.
    """
    if as_json and markdown:
        raise InputError("--markdown", "and --json both take standard output", "choose one")
    if html:
        others = (options[name] for name in ("reference", "data", "labels", "config"))
        check_output(html, [model, *map(Path, filter(None, others))])
        check_page(html)

    from qtool.analysis.folder_report import FolderReport
    from qtool.analysis.nodes import filtered
    from qtool.api.inspect import inspect as run
    from qtool.render.fidelity import too_little_data
    from qtool.render.gates import verdict
    from qtool.render.markdown import render_markdown, render_overview_markdown
    from qtool.render.overview import overview_of
    from qtool.render.program import program_misses
    from qtool.render.terminal import render_overview_text, render_terminal

    report, listing = run(model, html=html, **options), any((nodes, names, ops, only))
    if isinstance(report, FolderReport):
        overview, caveats = overview_of(report), list(report.notes)
        document = report.to_dict
        as_markdown = functools.partial(render_overview_markdown, overview, passed=report.passed)
        as_text = functools.partial(render_overview_text, overview, f"{report.path} against {report.reference}", ())
        caveats += ["the nodes and all findings are shown for one model: give its path"] * (listing or full)
    else:
        chosen, comparison = filtered(report, names, ops, only), report.comparison
        document, as_markdown = chosen.to_dict, functools.partial(render_markdown, chosen, with_nodes=listing)
        as_text = functools.partial(render_terminal, report, chosen if listing else None, full=full)
        caveats = [too_little_data(comparison.goals, comparison.feeds)] if comparison else []
    if as_json:
        print_json(document())
    elif markdown:
        click.echo(as_markdown(), nl=False)
    elif not quiet:
        print_rendered(as_text)
    missed = [verdict(gate) for gate in report.gates if not gate.passed]
    # The summary shows the gates itself, but a log that holds only standard error must say why the job failed.
    is_unseen = as_json or markdown or quiet or not sys.stdout.isatty()
    for miss in missed * is_unseen if missed else program_misses(report.program):
        print_stderr("gate missed: ", miss)
    for caveat in filter(None, caveats if is_unseen or isinstance(report, FolderReport) else ()):
        print_stderr("warning: ", caveat)
    if not report.passed:
        sys.exit(MISSED)
