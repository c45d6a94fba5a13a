"""Scales that leave a tensor no usable codes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.findings.evidence import Evidence, names
from qtool.analysis.quantized import Grid, output_grid, quantizer
from qtool.analysis.report import Finding
from qtool.analysis.wording import counted
from qtool.graph.query import input_at

_HUGE = 1e8  # no trained activation spans this much
_TINY_SCALE = 1e-12
_SMALLEST_MASK = -5e3  # masks of -1e4 are common; so low a value is told from real ones by the Softmax after it
_SOFTMAXES = ("Softmax", "LogSoftmax", "QLinearSoftmax")
_ON_THE_WAY = ("DequantizeLinear", "QuantizeLinear", "Reshape", "Flatten", "Cast", "Identity")


def find(evidence: Evidence) -> Iterator[Finding]:
    faults: dict[str, list[tuple[ir.Node, Grid]]] = defaultdict(list)
    for node in evidence.subject.model.graph.all_nodes():
        if quantizer(node) and evidence.subject.is_fixed(input_at(node, 0)):
            continue
        if (grid := output_grid(node)) and (fault := _fault(node, grid)):
            faults[fault].append((node, grid))
    for fault, found in faults.items():
        yield _describe(fault, found)


def _fault(node: ir.Node, grid: Grid) -> str | None:
    if not math.isfinite(grid.scale) or grid.scale < _TINY_SCALE:
        return "degenerate"
    low, high = grid.range
    if high < -low / 50 and (low < -_HUGE or (low < _SMALLEST_MASK and _reaches_softmax(node))):
        return "mask"
    return "huge" if high - low > _HUGE else None


def _reaches_softmax(node: ir.Node, hops: int = 4) -> bool:
    return any(
        reader.op_type in _SOFTMAXES
        or (hops > 0 and reader.op_type in _ON_THE_WAY and _reaches_softmax(reader, hops - 1))
        for reader in node.outputs[0].consumers()
    )


def _describe(fault: str, found: list[tuple[ir.Node, Grid]]) -> Finding:
    grid = max((grid for _, grid in found), key=lambda grid: grid.scale)
    tensors, nodes = counted(len(found), "tensor"), names(node for node, _ in found)
    if fault == "mask":
        title = f"A mask value is inside the range of {tensors}"
        cause = (
            f"The range reaches down to {grid.range[0]:.2g}, so one code is {grid.scale:.2g} wide and the real "
            "values beside the mask all round to the same code."
        )
        remedy = "Keep the mask's Add and the Softmax in float. qtool quantize never lets a mask into a range."
        return Finding("mask-in-range", "error", title, cause, remedy, nodes, 1.0)
    if fault == "huge":
        cause = f"One code is {grid.scale:.2g} wide, so ordinary values round to zero: an overflow entered the range."
        remedy = "Check the calibration data for huge values, or keep these tensors in float."
    else:
        cause = f"A scale of {grid.scale:.2g} represents nothing: calibration saw only zeros, or values not finite."
        remedy = "Calibrate on real, preprocessed data that reaches these tensors."
    return Finding("absurd-scale", "error", f"Absurd scale on {tensors}", cause, remedy, nodes, 1.0)
