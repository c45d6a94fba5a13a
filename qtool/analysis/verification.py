"""Runs the last stage of `quantize`: loads the result as a user would, sees which kernels run, and times it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.analysis.execution.corrections import corrected_decisions
from qtool.analysis.execution.kernels import kernels_by_node
from qtool.analysis.execution.remainder import float_remainder, remainder_sentences
from qtool.analysis.execution.speed import token_rates
from qtool.analysis.execution.work import int8_percent
from qtool.analysis.fidelity.comparison import Rate
from qtool.decisions import Decision
from qtool.errors import listed
from qtool.feeds import Feed, Workload
from qtool.ops.table import spec_of_kernel
from qtool.runtime.session import Session, open_optimized
from qtool.runtime.timing import alternate

_TIMING_SECONDS = 1.0
_SLOWER = 0.95  # below this, a speed-up is more than noise short of 1


@dataclass(frozen=True)
class Verification:
    int8_percent: float
    speedup: float | None
    notes: tuple[str, ...]
    decisions: Mapping[str, Decision]
    rates: tuple[Rate, ...] = ()


def verify_model(
    model: ir.Model,
    work: Mapping[str, float],
    promised: Iterable[str],
    decisions: Mapping[str, Decision],
    original: Session | None,
    feeds: list[Feed],
    workload: Workload,
    threads: int,
) -> Verification:
    """Load and time the model. `work` has each node's multiply-adds, and `promised` the layers planned as int8."""
    session, optimized = open_optimized(model, threads)
    kernels = kernels_by_node(model, optimized)
    notes = []
    if broken := [name for name in promised if name in kernels and kernels[name].runs and not kernels[name].int8]:
        names = listed(broken, quote="")
        notes.append(f"this onnxruntime runs {len(broken)} quantized layers in float ({names}); see `qtool inspect`")
    speedup, rates = _time(original, session, feeds, workload) if original else (None, ())
    share = int8_percent(work, kernels)
    if not any(kernel.int8 and spec_of_kernel(kernel.op).layer for kernel in kernels.values()):
        notes.append("int8 gains nothing on this model: no layer runs on an int8 kernel")
    elif speedup is not None and speedup < _SLOWER:
        notes.append("int8 gains no speed here: the result is slower than the float model; try --tune")
    holders = float_remainder(model, work, kernels, {name: decision.reason for name, decision in decisions.items()})
    notes += remainder_sentences(holders)
    return Verification(share, speedup, tuple(notes), corrected_decisions(decisions, model, kernels), rates)


def _time(original: Session, session: Session, feeds: list[Feed], workload: Workload) -> tuple[float, tuple[Rate, ...]]:
    """Return the speed-up and any token rates. A language model's speed-up is that of a step: a reply takes many."""
    if rates := token_rates(original, session, feeds, workload):
        return rates[-1].model / rates[-1].reference, rates
    times = alternate([original, session], feeds, _TIMING_SECONDS)
    return float(np.median(times[:, 0] / times[:, 1])), ()
