"""The last stage: load the result as a user would, see which kernels run, and time it against the original."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.analysis.kernels import kernels_by_node
from qtool.calibration.statistics import Calibration
from qtool.graph.load import ModelFile
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.passes.pipeline import FloatModels, made_up_feeds, needs_stand_in
from qtool.plan.types import Form
from qtool.runtime.session import Session, open_optimized, run_stream
from qtool.runtime.timing import alternate
from qtool.search.search import SearchResult

_TIMING_SECONDS = 1.0
_TIMED_FEEDS = 2
_SLOWER = 0.95  # below this, a speed-up is more than noise short of 1


@dataclass(frozen=True)
class Verification:
    int8_percent: float
    speedup: float | None
    notes: tuple[str, ...]


def verify(
    source: ModelFile, prepared: FloatModels, outcome: SearchResult, calibration: Calibration, threads: int
) -> Verification:
    session, optimized = open_optimized(outcome.model, threads)
    kernels = kernels_by_node(outcome.model, optimized)
    running = {name for name, kernel in kernels.items() if kernel.int8}
    notes = []
    promised = [n for n, planned in outcome.plan.nodes.items() if planned.layer and planned.form not in _FLOAT_KERNEL]
    if broken := [name for name in promised if name not in running and name in kernels and kernels[name].runs]:
        names = ", ".join(broken[:3]) + (", ..." if len(broken) > 3 else "")
        notes.append(f"this onnxruntime runs {len(broken)} quantized layers in float ({names}); see `qtool inspect`")

    feeds = calibration.judging_feeds[:_TIMED_FEEDS] or made_up_feeds(source)
    speedup = None
    if feeds:
        original = Session(prepared.model if needs_stand_in(source.model) else source.model, threads)
        whole = [feed for feed, _ in run_stream(original.run, feeds, calibration.state)]
        times = alternate([original, session], whole, _TIMING_SECONDS)
        speedup = float(np.median(times[:, 0] / times[:, 1]))
    share = _int8_percent(prepared, running, outcome.sizes)
    if not share:
        notes.append("int8 gains nothing on this model: no layer runs on an int8 kernel")
    elif speedup is not None and speedup < _SLOWER:
        notes.append("int8 gains no speed here: the result is slower than the float model; try --tune")
    return Verification(share, speedup, tuple(notes))


_FLOAT_KERNEL = (Form.FLOAT, Form.STORED, Form.TABLE)


def _int8_percent(prepared: FloatModels, running: set[str], sizes: Sizes) -> float:
    work = {node.name: multiply_adds(node, sizes) for node in prepared.folded.graph.all_nodes()}
    total = sum(work.values())
    return 100 * (sum(amount for name, amount in work.items() if name in running) / total) if total else 0.0
