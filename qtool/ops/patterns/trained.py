"""What is left of a quantization-aware export's own quantization, once the model is in float."""

import onnx_ir as ir

from qtool.graph.query import op_of
from qtool.numerics.ranges import QuantParams

_WEIGHTS, _PARAMS = "qtool.trained_weights", "qtool.trained_params"


def has_trained_weights(node: ir.Node) -> bool:
    """Return whether each output channel's weights are multiples of one scale."""
    return bool(node.meta.get(_WEIGHTS))


def trained_params(node: ir.Node) -> QuantParams | None:
    """Return the scale and zero point of the node's output, if it is a Clip that stands for a Q and a DQ."""
    return node.meta.get(_PARAMS) if op_of(node) == "Clip" else None


def mark_trained_weights(layer: ir.Node) -> None:
    layer.meta[_WEIGHTS] = True


def mark_trained_params(clip: ir.Node, params: QuantParams) -> None:
    clip.meta[_PARAMS] = params
