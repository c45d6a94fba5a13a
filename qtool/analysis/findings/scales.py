"""Finds scales that leave a tensor no usable codes."""

import math
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.inspection import Inspection, names
from qtool.analysis.quantized import is_quantizer, output_scale
from qtool.analysis.report import Finding
from qtool.errors import counted
from qtool.graph.query import input_at, reachable
from qtool.numerics.ranges import QuantParams
from qtool.ops.kernels import kernel_spec
from qtool.ops.table import spec_of

_HUGE = 1e8  # no trained activation spans this much
_TINY_SCALE = 1e-12
_SMALLEST_MASK = -5e3  # masks of -1e4 are common; so low a value is told from real ones by the Softmax after it


def find(inspection: Inspection) -> Iterator[Finding]:
    faults: dict[str, list[tuple[ir.Node, QuantParams]]] = defaultdict(list)
    for node in inspection.inspected.model.graph.all_nodes():
        if is_quantizer(node) and inspection.execution.is_fixed(input_at(node, 0)):
            continue
        if (params := output_scale(node)) and (fault := _fault(node, params)):
            faults[fault].append((node, params))
    for fault, found in faults.items():
        yield _describe(fault, found)


def _fault(node: ir.Node, params: QuantParams) -> str | None:
    if not math.isfinite(params.scale) or params.scale < _TINY_SCALE:
        return "degenerate"
    low, high = params.bounds()
    if high < -low / 50 and (low < -_HUGE or (low < _SMALLEST_MASK and _reaches_softmax(node))):
        return "mask"
    return "huge" if high - low > _HUGE else None


def _reaches_softmax(node: ir.Node) -> bool:
    later = reachable(node.successors(), lambda step: step.successors() if _keeps_values(step) else (), depth=4)
    return any(kernel_spec(reader.op_type).ignores_masked for reader in later)


def _keeps_values(node: ir.Node) -> bool:
    return spec_of(node).converts or spec_of(node).moves_data or kernel_spec(node.op_type).casts


def _describe(fault: str, found: list[tuple[ir.Node, QuantParams]]) -> Finding:
    params = max((params for _, params in found), key=lambda params: params.scale)
    tensors, nodes = counted(len(found), "tensor"), names(node for node, _ in found)
    if fault == "mask":
        title = f"A mask value is inside the range of {tensors}"
        cause = (
            f"The range reaches down to {params.bounds()[0]:.2g}, so one code is {params.scale:.2g} wide and the real "
            "values beside the mask all round to the same code."
        )
        remedy = "Keep the mask's Add and the Softmax in float. qtool quantize never lets a mask into a range."
        return Finding("mask-in-range", "error", title, cause, remedy, nodes, 1.0)
    if fault == "huge":
        cause = f"One code is {params.scale:.2g} wide, so ordinary values round to zero: an overflow entered the range."
        remedy = "Check the calibration data for huge values, or keep these tensors in float."
    else:
        cause = f"A scale of {params.scale:.2g} represents nothing: calibration saw only zeros, or values not finite."
        remedy = "Calibrate on real, preprocessed data that reaches these tensors."
    return Finding("absurd-scale", "error", f"Absurd scale on {tensors}", cause, remedy, nodes, 1.0)
