"""The time to plan and rewrite as the graph grows tenfold."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.case import Case
from benchmarks.growth.runs import labelled, quantize
from benchmarks.growth.synthetic import write_stack
from benchmarks.markdown import table
from qtool.api.stages import calibrate_model, open_feeds, prepare_model
from qtool.config.read import read_config
from qtool.graph.load import load_model
from qtool.parameters.activations import ActivationData
from qtool.plan.planner import make_plan
from qtool.search.candidates import Candidates

PRESET = "full"
GROWTH = 10
WIDTH = 32  # small, so that the time goes to the graph and not to arithmetic
REPEATS = 3
THREADS = 1


def measure_nodes(work: Path, nodes: int) -> str:
    layers = max(1, nodes // 2)
    counts, stages, runs = (2 * layers, 2 * layers * GROWTH), [], []
    for count in counts:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            case = Case(Path(folder))
            write_stack(case, count // 2, WIDTH)
            stages.append(_stage_seconds(case))
            runs.append(quantize(case, PRESET, work / f"nodes-{count}.log"))
    rows = [_row(stage, [seconds[stage] for seconds in stages]) for stage in stages[0]]
    rows.append(_row(labelled(f"`qtool quantize --config {PRESET}`", *runs), [run.seconds for run in runs]))
    return table(("Stage", *(f"{count:,} nodes" for count in counts), "Ratio"), rows)


def _stage_seconds(case: Case) -> dict[str, float]:
    source, config = load_model(case.model), read_config(PRESET, (), None)
    feeds = open_feeds(source, case.calibration, None)
    prepared = prepare_model(source, config, feeds, THREADS)
    calibration = calibrate_model(source, prepared, config, feeds, THREADS)

    # A new one for each repeat, because a workbench remembers the parameters that it has worked out.
    def workbench() -> Candidates:
        activations = ActivationData(prepared.model, prepared.info, calibration.tensors, calibration.samples, THREADS)
        return Candidates(prepared.model, activations)

    spans = workbench().activations.spans
    plan = make_plan(prepared.info, prepared.choices, spans)
    return {
        "Plan": _fastest(lambda: make_plan(prepared.info, prepared.choices, spans)),
        "Resolve parameters and rewrite": _fastest(lambda: workbench().build(plan)),
    }


def _fastest(action: Callable[[], object]) -> float:
    """Not timeit, which turns off the garbage collector and so hides a cost that grows with the graph."""
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _row(stage: str, seconds: Sequence[float]) -> Sequence[str]:
    small, large = seconds
    return stage, f"{small:.3g} s", f"{large:.3g} s", f"{large / small:.1f}"
