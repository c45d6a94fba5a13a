"""Heavy layers of a quantized model that nobody quantized."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.findings.evidence import Evidence, names
from qtool.analysis.findings.unfused import unfused_groups
from qtool.analysis.matching import is_layer, kind_of
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import tally
from qtool.graph.query import name_of

_NOTABLE_SHARE = 0.05


def find(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.quantized:
        return
    explained = unfused_groups(evidence)
    alike: dict[tuple[str, bool], list[ir.Node]] = defaultdict(list)
    for node, kernel in evidence.subject.execution.kernels.items():
        # A product of two activations, as in attention, is often better left in float.
        weighted = is_layer(node.op_type) and any(map(evidence.subject.is_fixed, node.inputs[:2]))
        if weighted and kernel.runs and not kernel.int8 and node not in explained:
            alike[kind_of(node.op_type), evidence.float_by_choice(node)].append(node)
    for (kind, by_choice), nodes in alike.items():
        nodes.sort(key=lambda node: -evidence.work.by_node.get(node, 0.0))
        share, words = evidence.weigh(nodes)
        # A recurrent layer takes far more time than its multiply-adds suggest.
        if share >= _NOTABLE_SHARE or kind == "LSTM":
            reason = evidence.decisions[name_of(nodes[0])].reason if by_choice else None
            severity, cause, remedy = _explain(kind, reason)
            title = f"{tally((node.op_type for node in nodes), 2)} left in float{words}"
            yield Finding("float-layer", severity, title, cause, remedy, names(nodes), share)


def _explain(kind: str, reason: str | None) -> tuple[Severity, str, str]:
    if reason is not None:
        return "note", f"qtool's reason: {reason.rstrip('.')}.", "Another --config or an override may choose otherwise."
    if kind == "LSTM":
        cause = "Static quantizers pass over LSTM, because it has no QDQ form that onnxruntime fuses."
        return "warning", cause, "Use DynamicQuantizeLSTM, the one int8 LSTM kernel, as qtool quantize does."
    if kind in ("GRU", "RNN", "ConvTranspose"):
        return (
            "note",
            f"onnxruntime has no int8 {kind}.",
            "Only another architecture avoids this; it caps the speed-up.",
        )
    cause = "The quantizer skipped them, so they cap the speed-up."
    return "warning", cause, "Quantize them too: qtool quantize with --data covers convolutions and products."
