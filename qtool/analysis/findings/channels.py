"""Finds weights with one scale for all channels, where the small channels are left only a few codes."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qtool.analysis.inspection import Inspection, names
from qtool.analysis.quantized import dequantizer_of, weight_codes
from qtool.analysis.report import Finding
from qtool.errors import counted
from qtool.graph.query import attribute, input_at, scalar
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of

_FEW_CODES = 8  # a channel whose largest code is below this has lost four of its eight bits
_NOTABLE_CHANNELS = 0.1


def find(inspection: Inspection) -> Iterator[Finding]:
    running = (node for node, kernel in inspection.execution.kernels.items() if kernel.runs)
    coarse = {node: share for node in running if (share := _coarse_share(node)) >= _NOTABLE_CHANNELS}
    if coarse:
        yield Finding(
            "coarse-weights",
            "warning",
            f"One weight scale is too coarse for the channels of {counted(len(coarse), 'layer')}",
            f"The largest channel sets the scale, and up to {max(coarse.values()):.0%} of a layer's channels keep "
            "under 4 bits.",
            "Give each output channel its own scale (qtool quantize, or per_channel=True).",
            names(sorted(coarse, key=lambda node: -coarse[node])),
            inspection.work.share(list(coarse)),
        )


def _coarse_share(node: ir.Node) -> float:
    """Return the share of a layer's channels that use few codes, or 0 if it has a scale for each channel."""
    kind = spec_of(node).layer
    if kind not in (CONVOLUTION, PRODUCT):
        return 0.0
    position = spec_of(node).weight
    dequantizer = dequantizer_of(input_at(node, position))
    holder, first = (dequantizer, 1) if dequantizer else (node, position + 1)
    if not (dequantizer or position > 1) or scalar(input_at(holder, first)) is None:
        return 0.0
    codes = weight_codes(input_at(node, position))
    if codes is None or codes.ndim < 2 or not codes.size or codes.dtype.itemsize > 1:
        return 0.0
    channels = np.moveaxis(codes, 0 if kind == CONVOLUTION or attribute(node, "transB", 0) else -1, 0)
    rows = channels.reshape(len(channels), -1)
    zero = int(scalar(input_at(holder, first + 1)) or 0)
    peaks = np.maximum(rows.max(axis=1).astype(int) - zero, zero - rows.min(axis=1).astype(int))
    return float(np.mean((peaks > 0) & (peaks < _FEW_CODES)))  # a channel of zeros may have been pruned
