"""Finds the heavy layers of a quantized model that were never quantized."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.findings.unfused import unfused_groups
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import tally
from qtool.graph.query import name_of
from qtool.ops.kernels import is_layer, kernel_spec
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of_kernel

_NOTABLE_SHARE = 0.05


def find(inspection: Inspection) -> Iterator[Finding]:
    if not inspection.quantized:
        return
    explained = unfused_groups(inspection)
    alike: dict[tuple[str, bool, bool], list[ir.Node]] = defaultdict(list)
    for node, kernel in inspection.execution.kernels.items():
        # A product of two activations, as in attention, is often better left in float.
        weighted = is_layer(node.op_type) and any(map(inspection.execution.is_fixed, node.inputs[:2]))
        if weighted and kernel.runs and not kernel.int8 and node not in explained:
            blocked = kernel_spec(kernel.op).blocked
            alike[kernel_spec(node.op_type).computes, inspection.float_by_choice(node), blocked].append(node)
    for (kind, by_choice, blocked), nodes in alike.items():
        nodes.sort(key=lambda node: -inspection.work.by_node.get(node, 0.0))
        share, words = inspection.weigh(nodes)
        # A recurrent layer takes far more time than its multiply-adds suggest.
        if share >= _NOTABLE_SHARE or spec_of_kernel(kind).integer_op:
            reason = inspection.decisions.nodes[name_of(nodes[0])].reason if by_choice else None
            severity, cause, remedy = _explain(kind, reason, blocked)
            title = f"{tally((node.op_type for node in nodes), 2)} left in float{words}"
            yield Finding("float-layer", severity, title, cause, remedy, names(nodes), share)


def _explain(kind: str, reason: str | None, blocked: bool) -> tuple[Severity, str, str]:
    if blocked:
        cause = "Their weights are in blocks of few bits, but at this accuracy level the kernel multiplies floats."
        return "warning", cause, "Set accuracy_level to 4, at which it quantizes its input and multiplies integers."
    if reason is not None:
        return "note", f"qtool's reason: {reason.rstrip('.')}.", "Another --config or an override may choose otherwise."
    spec = spec_of_kernel(kind)
    if spec.integer_op:
        cause = f"Static quantizers pass over {kind}, because it has no QDQ form that onnxruntime fuses."
        twin = spec.integer_op.rpartition(".")[2]
        return "warning", cause, f"Use {twin}, the one int8 {kind} kernel, as qtool quantize does."
    if spec.layer not in (CONVOLUTION, PRODUCT):
        cause = f"onnxruntime has no int8 {kind}."
        return "note", cause, "Only another architecture avoids this; it caps the speed-up."
    cause = "The quantizer skipped them, so they cap the speed-up."
    return "warning", cause, "Quantize them too: qtool quantize with --data covers convolutions and products."
