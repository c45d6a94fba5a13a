"""How many multiply-adds a node does."""

import onnx_ir as ir

from qtool.graph.query import input_at
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of


def multiply_adds(node: ir.Node, sizes: Sizes) -> float:
    """Return the node's multiply-adds per feed, for float and quantized operators alike."""
    spec = spec_of(node)
    if not spec.layer or not node.outputs or not sizes.shape(input_at(node, 0)):
        return 0.0
    return LAYER_KINDS[spec.layer].multiply_adds(node, spec, sizes)
