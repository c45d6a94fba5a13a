"""Finds weights that are turned back into float on every run."""

import math
from collections.abc import Iterator

from qtool.analysis.execution.runs import OptimizedNode
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding, Severity, grouped
from qtool.analysis.wording import amount, percent
from qtool.errors import counted
from qtool.ops.kernels import DEQUANTIZE
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of

_NOTABLE_SHARE = 0.02
# The noun, the cause and the remedy.
_TABLE = (
    "embedding table",
    "The DQ comes before the Gather, so all {} values are converted to look up a few rows.",
    "Gather from the 8-bit table, then dequantize the rows, as qtool quantize does.",
)
_WEIGHT = (
    "weight",
    "Their layers run in float, and onnxruntime never folds a DQ: it converts {} values each time.",
    "Make the layers fuse, or store the weights as int8, Cast, Mul, which is folded at load.",
)
_UNFOLDED = (
    "weight",
    "onnxruntime does not fold their Cast at load, so it converts {} values each time.",
    "Remove the weights from the graph's inputs, if they are listed there.",
)
_VECTOR = (
    "bias or gain vector",
    "Their readers run in float, and onnxruntime never folds a DQ: it converts {} values each time.",
    "None is needed unless they take time; then store them in float.",
)


def find(inspection: Inspection) -> Iterator[Finding]:
    converted = (node for node in inspection.execution.nodes if math.prod(node.dequantized_weight) > 1)
    for (noun, cause, remedy), found in grouped(converted, _wording).items():
        elements = amount(sum(math.prod(node.dequantized_weight) for node in found))
        measured = inspection.time_share(found)
        share = inspection.estimates.share(found) if measured is None else measured
        words = "" if measured is None else f" ({percent(share)} of the time)"
        severity: Severity = "warning" if share >= _NOTABLE_SHARE else "note"
        title, nodes = f"{counted(len(found), noun)} dequantized on every run{words}", names(n.origin for n in found)
        yield Finding("weight-dequantized", severity, title, cause.format(elements), remedy, nodes, share)


def _wording(kernel_node: OptimizedNode) -> tuple[str, str, str]:
    if kernel_node.kernel.op != DEQUANTIZE:
        return _UNFOLDED
    if sum(size > 1 for size in kernel_node.dequantized_weight) == 1:
        return _VECTOR
    readers = kernel_node.origin.outputs[0].consumers() if kernel_node.origin else ()
    return _TABLE if any(spec_of(reader).movement is Movement.SELECTS for reader in readers) else _WEIGHT
