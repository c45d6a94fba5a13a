"""Having one tool quantize one model, and remembering what that cost."""

import json
import sys
from dataclasses import asdict

from benchmarks.case import Case
from benchmarks.peers import PEERS
from benchmarks.process import Command, Run, last_line, measure, module_command, qtool_command
from benchmarks.results import QTOOL, Environment, Row

TOOLS = (QTOOL, *PEERS)
MISSED_FLOOR = 1


def quantize(case: Case, tool: str, environment: Environment, *, again: bool) -> Row:
    """The row has no scores yet. An earlier success is reused if it had the same CPU and versions."""
    output = case.output(tool)
    receipt, log = output.with_suffix(".json"), output.with_suffix(".log")
    if not again and receipt.exists() and output.exists():
        earlier = json.loads(receipt.read_text())
        if earlier["environment"] == environment:
            return _row(tool, Run(**earlier["run"]))

    print(f"{case.folder.name}: running {tool}", file=sys.stderr)
    output.parent.mkdir(exist_ok=True)
    receipt.unlink(missing_ok=True)
    output.unlink(missing_ok=True)
    run = measure(_command(case, tool), log)
    accepted = (0, MISSED_FLOOR) if tool == QTOOL else (0,)
    if run.status not in accepted or not output.exists():
        # The message stays out of the results, as it may hold local paths.
        print(f"  failed, see {log}: {last_line(log)}", file=sys.stderr)
        ending = f"killed by signal {-run.status}" if run.status < 0 else f"exit {run.status}"
        return Row(tool, run.seconds, run.peak_bytes, failure=f"failed to quantize ({ending})")
    receipt.write_text(json.dumps({"environment": environment, "run": asdict(run)}))
    return _row(tool, run)


def _row(tool: str, run: Run) -> Row:
    return Row(tool, run.seconds, run.peak_bytes, missed_floor=run.status == MISSED_FLOOR)


def _command(case: Case, tool: str) -> Command:
    if tool == QTOOL:
        return [*qtool_command(), "quantize", case.model, "--data", case.calibration, "-o", case.output(tool)]
    return [*module_command("benchmarks.peers"), tool, case.folder]
