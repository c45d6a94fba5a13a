"""Moving a model to another version of the standard operators."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from qtool.graph.edit import Names
from qtool.graph.maps import hide_maps
from qtool.graph.query import initializers, name_of
from qtool.graph.shapes import forget_shapes, skeleton
from qtool.passes.normalize import tidy

PER_CHANNEL_OPSET = 13
HIGHEST_QDQ_OPSET = 27  # onnxruntime loads 28, but has no QuantizeLinear for it


class OpsetError(Exception):
    """onnx's converter has no way to carry one of the model's operators over."""


def convert_opset(model: ir.Model, version: int) -> None:
    forget_shapes(model)
    try:
        proto = onnx.version_converter.convert_version(skeleton(model), version)
        converted = ir.serde.deserialize_model(hide_maps(proto))
    except Exception as error:  # the converter's errors share no narrower base class
        raise OpsetError(str(error).rpartition("failed: ")[2].strip().rstrip(".")[:200]) from error
    _restore(model, converted)
    model.graph = converted.graph
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    )
    tidy(model)


def _restore(original: ir.Model, converted: ir.Model) -> None:
    """Put back what the converter never saw or dropped: weights, metadata, and the interface as it was declared."""
    weights = {value.name: tensor for value, tensor in initializers(original)}
    for value, tensor in list(initializers(converted)):
        value.const_value = weights.get(value.name, tensor)
    before = {node.name: node for node in original.graph.all_nodes()}
    names = Names(map(str, before))
    for node in converted.graph.all_nodes():
        if source := before.get(node.name):
            node.meta.update(source.meta)
            node.metadata_props.update(source.metadata_props)
        else:
            node.name = names.claim(node.op_type)
    declared = {name_of(value): value for value in (*original.graph.inputs, *original.graph.outputs)}
    for value in (*converted.graph.inputs, *converted.graph.outputs):
        if old := declared.get(name_of(value)):
            value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
            value.metadata_props.update(old.metadata_props)
    converted.graph.metadata_props.update(original.graph.metadata_props)
