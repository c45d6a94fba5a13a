"""Holding each tool's model against the float one, on feeds that no tool has seen."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.case import Case, Feed, model_bytes, read_feeds
from benchmarks.fidelity import Fidelity
from benchmarks.results import Comparison, Environment, Row, Score
from benchmarks.timing import time_in_turns

FLOAT = "float"
TIMED_FEEDS = 2


def score(case: Case, rows: Sequence[Row], threads: int, environment: Environment) -> Comparison:
    feeds = list(read_feeds(case.evaluation))
    sessions = {FLOAT: _session(case.model, threads)}
    fidelities = {row.tool: Fidelity(case.task, len(sessions[FLOAT].get_outputs())) for row in rows if not row.failure}
    for feed in feeds:
        _add_feed(case, feed, sessions, fidelities, threads)
    seconds = time_in_turns(sessions, feeds[:TIMED_FEEDS])
    float_bytes = model_bytes(case.model)

    def scored(row: Row) -> Row:
        if row.tool not in fidelities:
            return replace(row, failure=row.failure or "its model does not run")
        speedup = round(float(np.median(seconds[FLOAT] / seconds[row.tool])), 2)
        size_ratio = round(model_bytes(case.output(row.tool)) / float_bytes, 3)
        fidelity = fidelities[row.tool]
        return replace(row, score=Score(speedup, fidelity.agreement, fidelity.worst_sqnr_db, size_ratio))

    float_ms = round(1000 * float(np.median(seconds[FLOAT])), 2)
    finished = [scored(row) for row in rows]
    return Comparison(case.folder.name, threads, case.task, len(feeds), float_ms, float_bytes, environment, finished)


def _add_feed(
    case: Case,
    feed: Feed,
    sessions: dict[str, onnxruntime.InferenceSession],
    fidelities: dict[str, Fidelity],
    threads: int,
) -> None:
    """Opens sessions on first use, and drops a tool whose model fails to load or run."""
    names = [output.name for output in sessions[FLOAT].get_outputs()]
    expected = sessions[FLOAT].run(names, feed)
    for tool in list(fidelities):
        try:
            if tool not in sessions:
                sessions[tool] = _session(case.output(tool), threads)
            fidelities[tool].add(expected, sessions[tool].run(names, feed), feed)
        except Exception as error:  # the only base that onnxruntime's errors have in common
            print(f"  {tool}'s model does not run: {error}", file=sys.stderr)
            sessions.pop(tool, None)
            del fidelities[tool]


def _session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    """Default options, as in deployment."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
