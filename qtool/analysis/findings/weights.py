"""Weights that are turned back into float on every run."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.estimates import conversion_ns
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.kernels import OptimizedNode
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import amount, counted, percent
from qtool.ops.kernels import DEQUANTIZE
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of

_NOTABLE_SHARE = 0.02


def find(inspection: Inspection) -> Iterator[Finding]:
    inspected, sizes = inspection.inspected, inspection.work.sizes
    tables: dict[OptimizedNode, ir.Node] = {}
    others: dict[OptimizedNode, ir.Node] = {}
    for kernel_node in inspected.execution.nodes:
        node = kernel_node.origin
        if node is None or kernel_node.kernel.op != DEQUANTIZE or node not in inspected.constants:
            continue
        if sum(size > 1 for size in sizes.shape(node.outputs[0])) > 1:  # a bias or a gain costs next to nothing
            is_table = any(spec_of(reader).movement is Movement.SELECTS for reader in node.outputs[0].consumers())
            (tables if is_table else others)[kernel_node] = node
    if tables:
        cause = "The DQ comes before the Gather, so all {} values are converted to look up a few rows."
        remedy = "Gather from the 8-bit table, then dequantize the rows, as qtool quantize does."
        yield _describe(inspection, tables, "embedding table", cause, remedy)
    if others:
        cause = "Their layers run in float, and onnxruntime never folds a DQ: it converts {} values each time."
        remedy = "Make the layers fuse, or store the weights as int8, Cast, Mul, which is folded at load."
        yield _describe(inspection, others, "weight", cause, remedy)


def _describe(
    inspection: Inspection, found: dict[OptimizedNode, ir.Node], noun: str, cause: str, remedy: str
) -> Finding:
    elements = sum(inspection.work.sizes.elements(node.outputs[0]) for node in found.values())
    share = inspection.time_share(found)
    words = "" if share is None else f" ({percent(share)} of the time)"
    if share is None:
        converting = conversion_ns(DEQUANTIZE, elements)
        share = converting / (converting + inspection.computing_ns or 1)
    severity: Severity = "warning" if share >= _NOTABLE_SHARE else "note"
    title = f"{counted(len(found), noun)} dequantized on every run{words}"
    cause = cause.format(amount(elements))
    return Finding("weight-dequantized", severity, title, cause, remedy, names(found.values()), share)
