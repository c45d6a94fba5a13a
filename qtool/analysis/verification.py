"""Runs the last stage of `quantize`: loads the result as a user would, sees which kernels run, and times it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from qtool.analysis.execution.elsewhere import execution_under
from qtool.analysis.execution.kernels import execution_of
from qtool.analysis.execution.remainder import float_remainder, remainder_sentences
from qtool.analysis.execution.runs import Execution
from qtool.analysis.execution.speed import measure_speed
from qtool.analysis.fidelity.comparison import Rate
from qtool.config.schema import Profile
from qtool.decisions import BIAS_OF_PRODUCT, Decision
from qtool.errors import listed
from qtool.feeds import Feed, Workload
from qtool.graph.query import is_constant, name_of
from qtool.ops.table import spec_of, spec_of_kernel
from qtool.runtime.session import Session, fusing_signed, open_optimized
from qtool.runtime.timing import Timed

_TIMING_SECONDS = 1.0
_SLOWER, _FASTER = 0.95, 1.05  # between these, a speed-up may be noise
_CODES = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Verification:
    int8_percent: float
    speedup: float | None
    notes: tuple[str, ...]
    decisions: Mapping[str, Decision]
    rates: tuple[Rate, ...] = ()
    has_int8_layers: bool = True

    def speed_notes(self, *, is_at_hand: bool, estimate: float | None = None) -> list[str]:
        """Say so if int8 brings no speed. This machine's timing says nothing about a target that is not at hand."""
        speedup = self.speedup if is_at_hand else None
        if not self.has_int8_layers and not is_at_hand and (estimate or 1) > _FASTER:
            return ["the estimated speed-up comes from stored weights: no layer runs on an int8 kernel"]
        if not self.has_int8_layers:
            is_faster = speedup is not None and speedup > _FASTER
            gain = "the speed-up comes from rewrites in float" if is_faster else "int8 gains nothing on this model"
            return [f"{gain}: no layer runs on an int8 kernel"]
        if speedup is not None and speedup < _SLOWER:
            return ["int8 gains no speed here: the result is slower than the float model; try --tune"]
        return []


def verify_model(
    model: ir.Model,
    work: Mapping[str, float],
    promised: Iterable[str],
    decisions: Mapping[str, Decision],
    original: Timed | None,
    feeds: list[Feed],
    workload: Workload,
    threads: int,
    *,
    signed: bool = False,
    elsewhere: Profile | None = None,
) -> Verification:
    """Load and time the model. `work` has each node's multiply-adds, and `promised` the layers planned as int8.

    `signed` says that the target fuses signed activations. `elsewhere` is the profile of a target whose runtime is
    not this one, and so tells the kernels in its place.
    """
    session, optimized = open_optimized(model, threads, fusing_signed if signed else None)
    execution = execution_of(model, optimized) if elsewhere is None else execution_under(model, elsewhere)
    kernels = {name_of(node): kernel for node, kernel in execution.kernels.items() if kernel.runs}
    notes = []
    if elsewhere is None and (broken := [name for name in promised if name in kernels and not kernels[name].int8]):
        names = listed(broken, quote="")
        notes.append(f"this onnxruntime runs {len(broken)} quantized layers in float ({names}); see `qtool inspect`")
    speedup, rates = None, tuple[Rate, ...]()
    if original:
        session = Session(model, threads) if signed else session
        latency, rates, _ = measure_speed(original, session, feeds, workload, _TIMING_SECONDS, None)
        speedup = latency.speedup.median
    has_int8 = any(kernel.int8 and spec_of_kernel(kernel.op).layer for kernel in kernels.values())
    done = {node: work.get(name_of(node), 0.0) for node, kernel in execution.kernels.items() if kernel.runs}
    reasons = {name: decision.reason for name, decision in decisions.items()}
    notes += remainder_sentences(float_remainder(execution, done, reasons))
    if elsewhere is None:
        decisions = _corrected(decisions, execution)
    return Verification(execution.int8_percent(done), speedup, tuple(notes), decisions, rates, has_int8)


def _corrected(decisions: Mapping[str, Decision], execution: Execution) -> dict[str, Decision]:
    """Correct bias Adds, and nodes that came quantized. Any other difference is a fault, and stays visible."""
    corrected = dict(decisions)
    for node, kernel in execution.kernels.items():
        decision = decisions.get(name := name_of(node))
        if decision is None or not kernel.runs or kernel.int8 == decision.int8:
            continue
        if decision.reason == BIAS_OF_PRODUCT:
            reason = f"{BIAS_OF_PRODUCT}, which onnxruntime adds in float after it"
        elif kernel.int8 and _came_quantized(node, decisions):
            reason = "it was quantized already, and is left as it is"
        else:
            continue
        corrected[name] = replace(decision, reason=reason, int8=kernel.int8, kernel=kernel.op)
    return corrected


def _came_quantized(node: ir.Node, planned: Collection[str]) -> bool:
    """Return whether the node has codes of its own, or is next to a Q or DQ that qtool did not add."""
    beside = (node, *node.predecessors(), *node.successors())
    has_codes = any(value is not None and is_constant(value) and value.dtype in _CODES for value in node.inputs)
    return has_codes or any(spec_of(other).converts and other.name in planned for other in beside)
