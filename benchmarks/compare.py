"""Compare qtool's defaults with other quantizers on public models, and write the results for the docs."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import markdown, plot, results, tables
from benchmarks.build import MODELS, add_model_arguments
from benchmarks.case import Case
from benchmarks.environment import detect
from benchmarks.peers import PEERS
from benchmarks.process import HERE, module_command
from benchmarks.results import QTOOL, Comparison, Environment
from benchmarks.scoring import score
from benchmarks.tools import TOOLS, quantize


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="for timing the models [1]")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="[all]")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", metavar="DIR", help="[the checkout's]")
    parser.add_argument("--again", nargs="+", choices=[*TOOLS, "all"], default=[], help="quantize anew with these")
    parser.add_argument("--rescore", action="store_true", help="time and score anew the models that are done")
    parser.add_argument("--redraw", action="store_true", help="only write the table and the plot, from the JSON")
    arguments = parser.parse_args()
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    return arguments


def compare(name: str, arguments: argparse.Namespace, environment: Environment, record: Path) -> None:
    tools = [tool for tool in TOOLS if tool == QTOOL or tool in arguments.peers]
    again = TOOLS if "all" in arguments.again else arguments.again
    recorded = results.load(record)
    same = next((old for old in recorded if (old.model, old.threads) == (name, arguments.threads)), None)
    if same and not (again or arguments.rescore) and _covers(same, tools, environment):
        print(f"{name}: already in {record}", file=sys.stderr)
        return

    case = Case(arguments.work.resolve() / name)
    if not case.task_file.exists():
        print(f"{name}: building", file=sys.stderr)
        # Elsewhere, so that PyTorch's threads are gone when the timing starts.
        if subprocess.call([*module_command("benchmarks.build"), arguments.data, arguments.work, name]):
            sys.exit(f"error: {name} could not be built; benchmarks/README.md lists what it needs")
        again = TOOLS
    rows = [quantize(case, tool, environment, again=tool in again) for tool in tools]
    print(f"{name}: scoring", file=sys.stderr)
    new = score(case, rows, arguments.threads, environment)

    # After quantizing anew, the figures for other thread counts belong to files that are gone.
    kept = [old for old in recorded if old.model != name or not (again or old is same)]
    results.save(sorted([*kept, new], key=lambda entry: (entry.threads, list(MODELS).index(entry.model))), record)


def _covers(comparison: Comparison, tools: Sequence[str], environment: Environment) -> bool:
    return comparison.environment == environment and {row.tool for row in comparison.rows} >= set(tools)


def main() -> None:
    arguments = parse_arguments()
    record = arguments.docs / "benchmarks.json"
    if not arguments.redraw:
        environment = detect(["onnxruntime", "onnx", "nncf"])
        arguments.docs.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or MODELS:
            compare(name, arguments, environment, record)
    if not (comparisons := results.load(record)):
        sys.exit(f"error: there are no results in {record}; run without --redraw first")
    text = tables.render(comparisons)
    markdown.place(text, arguments.docs / "benchmarks.md")
    plot.draw(comparisons, arguments.docs / "images" / "benchmarks.png")
    print(text)


if __name__ == "__main__":
    main()
