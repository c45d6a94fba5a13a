"""Finds weights whose neighbouring products overflow 16 bits on x86 CPUs without VNNI."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qtool.analysis.inspection import Inspection, names
from qtool.analysis.quantized import conversion_scale, weight_codes
from qtool.analysis.report import Finding
from qtool.errors import counted
from qtool.graph.query import attribute, constant, input_at, producer
from qtool.numerics.ranges import LEVELS
from qtool.numerics.weights import saturating_pairs
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.patterns.constants import clamp_bounds
from qtool.ops.table import spec_of
from qtool.runtime.saturation import can_saturate


def find(inspection: Inspection) -> Iterator[Finding]:
    layers = [node.origin for node in inspection.execution.nodes if node.spec.saturates and node.origin]
    counts = {node: sum(saturating_pairs(rows, _highest_code(node)) for rows in _weight_rows(node)) for node in layers}
    pairs = {node: count for node, count in counts.items() if count}
    meant_for = inspection.target.profile if inspection.target else inspection.decisions.codes
    if pairs and not meant_for.full_range_weights:
        hidden = "" if can_saturate() else "; this one does not"
        yield Finding(
            "saturation",
            "error",
            f"Weights of {counted(len(pairs), 'layer')} can saturate on AVX2",
            f"{counted(sum(pairs.values()), 'pair')} of neighbouring weights add to more than 128. x86 CPUs "
            f"without VNNI clamp the sum and go wrong{hidden}.",
            "Use pair-safe weights (qtool quantize) or 7-bit ones (reduce_range).",
            names(sorted(pairs, key=lambda node: -pairs[node])),
            inspection.work.share(list(pairs)),
        )
    if unasked := [node for node in layers if _float_weight(node) is not None]:
        yield Finding(
            "quantized-at-load",
            "warning",
            f"onnxruntime itself quantizes the float weights of {counted(len(unasked), 'layer')}",
            "A float layer between a DQ and a Q gets int8 weights at load, with one scale for all its channels.",
            "Quantize the layer per channel, or keep it float with a one-input Sum after the DQ.",
            names(unasked),
            inspection.work.share(unasked),
        )


def _highest_code(layer: ir.Node) -> int:
    """Return the highest code that the layer's input can have, which a Clip before it may lower."""
    dequantize = producer(input_at(layer, 0), "DequantizeLinear")
    codes = input_at(dequantize, 0) if dequantize else None
    if (clip := producer(codes, "Clip")) and (high := constant(input_at(clip, 2))) is not None:
        return int(high.item()) if high.dtype == np.uint8 else LEVELS
    quantize = producer(codes, "QuantizeLinear")
    if quantize and (clip := producer(quantize.inputs[0], "Clip")) and (bounds := clamp_bounds(clip)):
        params = conversion_scale(quantize)
        return int(params.encode(bounds[1])) if params and params.scale > 0 and params.dtype == np.uint8 else LEVELS
    return LEVELS


def _float_weight(node: ir.Node) -> np.ndarray | None:
    weight = constant(input_at(node, spec_of(node).weight))
    return weight if weight is not None and weight.dtype.kind == "f" else None


def _weight_rows(node: ir.Node) -> Iterator[np.ndarray]:
    """Yield a layer's int8 weights as [output channel, K], in the order in which its kernel pairs them."""
    for position in (1, 2) if spec_of(node).layer == RECURRENT else (spec_of(node).weight,):
        codes = weight_codes(input_at(node, position))
        if codes is None and (weight := _float_weight(node)) is not None and weight.any():
            codes = np.rint(weight * (127 / np.abs(weight).max())).astype(np.int8)  # as the runtime does at load
        if codes is None or codes.dtype != np.int8 or not codes.size:
            continue
        if spec_of(node).layer == CONVOLUTION:
            if (layout := LAYER_KINDS[CONVOLUTION].layout(node, codes.shape)) and layout.paired:
                yield layout.rows(codes)
        elif codes.ndim == 1 or attribute(node, "transB", 0):
            yield np.atleast_2d(codes)
        else:
            yield np.swapaxes(codes, -1, -2).reshape(-1, codes.shape[-2])
