"""Applying the last rewrites to a copy of a written model."""

from collections.abc import Collection

import onnx_ir as ir

from qtool.graph.query import op_of, producer
from qtool.graph.shapes import forget_shapes, infer_shapes
from qtool.passes.layout.align_channels import align_channels
from qtool.passes.layout.inner_softmax import may_be_inner, spell_out_softmaxes
from qtool.passes.layout.residual_shapes import residual_shapes
from qtool.passes.pattern import apply
from qtool.passes.pipeline import ALIGN_CHANNELS, INNER_SOFTMAX, RESIDUAL_SHAPES


def polish(model: ir.Model, skip: Collection[str], channel_block: int) -> ir.Model | None:
    """Return a copy with aligned channels, declared residual shapes and expanded softmaxes, or None if none apply."""
    convolutions = (node for node in model.graph.all_nodes() if op_of(node) == "Conv")
    softmaxes = INNER_SOFTMAX not in skip and any(map(may_be_inner, model.graph.all_nodes()))
    if not softmaxes and all(producer(node.inputs[1], "DequantizeLinear") for node in convolutions):
        return None
    copy = model.clone()
    infer_shapes(copy)
    if aligned := ALIGN_CHANNELS not in skip and apply(lambda editor: align_channels(editor, channel_block), copy):
        infer_shapes(copy)
    declared = {} if RESIDUAL_SHAPES in skip else residual_shapes(copy)
    spelled_out = softmaxes and apply(spell_out_softmaxes, copy)
    forget_shapes(copy, types_too=True)
    for value, shape in declared.items():
        value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), shape
    return copy if aligned or declared or spelled_out else None
