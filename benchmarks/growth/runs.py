"""Measured qtool runs, of which a failed one must not pass for a cheap one."""

import sys
from pathlib import Path

from benchmarks.case import Case
from benchmarks.process import Command, Run, last_line, measure, qtool_command


def run_qtool(arguments: Command, log: Path) -> Run:
    print(f"running {log.stem}", file=sys.stderr)
    run = measure([*qtool_command(), *arguments], log)
    if run.status:
        print(f"  exit {run.status}, see {log}: {last_line(log)}", file=sys.stderr)
    return run


def quantize(case: Case, preset: str, log: Path) -> Run:
    output = case.output(preset)
    output.parent.mkdir(exist_ok=True)
    return run_qtool(["quantize", case.model, "--data", case.calibration, "--config", preset, "-o", output], log)


def labelled(label: str, *runs: Run) -> str:
    statuses = [str(run.status) for run in runs if run.status]
    return f"{label} (exit {', '.join(statuses)})" if statuses else label
