"""Corrects the decisions that only the runtime's optimizer can settle, from the kernels that it chose."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from qtool.analysis.execution.runs import Kernel
from qtool.decisions import BIAS_OF_PRODUCT, Decision
from qtool.graph.query import is_constant, name_of
from qtool.ops.table import spec_of

_CODES = (ir.DataType.INT8, ir.DataType.UINT8)


def corrected_decisions(
    decisions: Mapping[str, Decision], model: ir.Model, kernels: Mapping[str, Kernel]
) -> dict[str, Decision]:
    """Correct bias Adds, and nodes that came quantized. Any other difference is a fault, and stays visible."""
    corrected = dict(decisions)
    for node in model.graph.all_nodes():
        decision, kernel = decisions.get(name := name_of(node)), kernels.get(name)
        if decision is None or kernel is None or not kernel.runs or kernel.int8 == decision.int8:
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
