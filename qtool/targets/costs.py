"""What a node takes in float and in int8, in nanoseconds on one core of a reference CPU.

The figures come from onnxruntime's profiler on x86-64, with and without VNNI. They lean to the slower int8
kernels, so that what pays here pays on both. They are fixed, so that a search gives the same model everywhere.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from qtool.graph.query import attribute, op_of
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.plan.types import Layer

# Per element of a pass over a tensor.
QUANTIZE, DEQUANTIZE, RELAYOUT, ELEMENTWISE = 0.2, 0.15, 0.35, 0.22
# Per call.
NODE, _INT8_LAYER, _INT8_LSTM_STEP = 600.0, 1500.0, 300.0
# Per multiply-add, and per weight that has to come from memory: in float, in int8.
_MULTIPLY_ADD, _DEPTHWISE, _WEIGHT = (0.019, 0.0085), (0.03, 0.07), (0.1, 0.03)

_VIEW = 0.0, 0.0
_PER_ELEMENT = {
    "Add": (0.25, 0.17), "Mul": (0.2, 0.23), "Concat": (0.17, 0.3), "Sigmoid": (0.3, 0.24), "Softmax": (0.5, 1.5),
    "LeakyRelu": (0.2, 0.24), "AveragePool": (0.15, 1.2), "GlobalAveragePool": (0.1, 0.12), "MaxPool": (0.2, 0.15),
    "Relu": (0.1, 0.1), "Clip": (0.1, 0.1), "Gelu": (0.7, 0.7), "Resize": (0.5, 0.4), "Where": (1.0, 1.0),
    "Reshape": _VIEW, "Flatten": _VIEW, "Squeeze": _VIEW, "Unsqueeze": _VIEW, "Shape": _VIEW, "Identity": _VIEW,
}  # fmt: skip
_OTHER = 0.2, 0.12
_READ_IN_PART = ("Gather", "Slice", "GatherElements", "Shape")


def runs_per_feed(node: ir.Node, sizes: Sizes) -> float:
    """More than 1 in a loop, less in a branch."""
    once = math.prod(sizes.shape(node.outputs[0])) if node.outputs else 0
    return sizes.elements(node.outputs[0]) / once if once else 1.0


def node_costs(node: ir.Node, layer: Layer | None, sizes: Sizes) -> tuple[float, float]:
    """In float and in int8, without the passes that convert between them."""
    runs = runs_per_feed(node, sizes)
    written = max((sizes.elements(value) for value in node.outputs), default=0.0)
    read = sizes.elements(node.inputs[0]) if node.inputs else 0.0
    work = multiply_adds(node, sizes)
    if not work:
        elements = written if op_of(node) in _READ_IN_PART else max(read, written)
        in_float, in_int8 = _PER_ELEMENT.get(op_of(node), _OTHER)
        return runs * NODE + in_float * elements, runs * NODE + in_int8 * elements
    weights = runs * layer.size if layer else 0.0
    in_float, in_int8 = (work * each + weights * load for each, load in zip(_MULTIPLY_ADD, _WEIGHT, strict=True))
    if layer and op_of(node) == "Conv":
        in_float, in_int8 = _convolution(layer, work, written, weights)
    elif op_of(node) == "LSTM":
        in_int8 += (
            _INT8_LSTM_STEP * written / max(attribute(node, "hidden_size", 1) * sizes.shape(node.inputs[0])[1], 1)
        )
    else:
        in_int8 += 0.05 * read + 0.15 * written  # summing the input's rows, and scaling the result
    return runs * NODE + in_float, runs * _INT8_LAYER + in_int8


def _convolution(layer: Layer, work: float, written: float, weights: float) -> tuple[float, float]:
    layout = layer.weights[0].layout
    outputs, inputs = layout.shape[0] // layout.groups, layout.shape[1]
    positions = written / outputs  # counted once per group
    if not layout.paired:
        slower = 1.5 if layout.groups % 16 else 1.0
        return work * _DEPTHWISE[0] + 0.1 * written, slower * work * _DEPTHWISE[1] + 10 * written / layout.groups
    in_float = work * _MULTIPLY_ADD[0] * _padding(outputs, 8) + weights * _WEIGHT[0] + 0.15 * written
    in_int8 = work * _MULTIPLY_ADD[1] * _padding(outputs, 16) + weights * _WEIGHT[1] + 0.1 * written
    unfolding = 0.3 * positions * layout.depth if layout.depth > inputs else 0.0
    if len(layout.shape) != 4:  # only 2-D convolutions have the blocked float kernel
        in_float += unfolding
    if layout.groups > 1 or inputs % 4 or outputs < 16 or outputs % 8:  # no symmetric kernel
        in_int8 += unfolding + 0.3 * written + 10 * positions
    return in_float, in_int8


def _padding(channels: int, block: int) -> float:
    return math.ceil(channels / block) * block / channels
