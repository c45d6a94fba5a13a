"""Converts a model to another opset."""

import onnx
import onnx_ir as ir

from qtool.graph.edit import Names
from qtool.graph.protos import graphs_in, hide_maps
from qtool.graph.query import defined_in, initializers, name_of, opset_of
from qtool.graph.shapes import infer_new_nodes, skeleton
from qtool.passes.standard.normalize import tidy
from qtool.passes.standard.old_operators import HIDDEN_DOMAIN, is_hidden, repair_converted

PER_CHANNEL_OPSET = 13
HIGHEST_QDQ_OPSET = 27  # onnxruntime loads 28, but has no QuantizeLinear for it


class OpsetError(Exception):
    """onnx's converter cannot convert one of the model's operators."""


def convert_opset(model: ir.Model, version: int) -> None:
    """Convert the model in place. Its tensors keep their types and shapes."""
    old = opset_of(model)
    known = {name_of(v): (v.type, v.shape) for graph in model.graphs() for v in defined_in(graph)}
    proto = skeleton(model)
    for node in (node for graph in graphs_in(proto.graph) for node in graph.node):
        if not node.domain and is_hidden(node, old):
            node.domain = HIDDEN_DOMAIN
    proto.opset_import.append(onnx.helper.make_opsetid(HIDDEN_DOMAIN, 1))
    try:
        converted = ir.serde.deserialize_model(hide_maps(_converted(proto, version)))
    except Exception as error:  # the converter's errors share no narrower base class
        raise OpsetError(str(error).rpartition("failed: ")[2].strip().rstrip(".")[:200]) from error
    converted.opset_imports.pop(HIDDEN_DOMAIN, None)
    _restore(model, converted)
    model.graph = converted.graph
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    )
    for value in (value for graph in model.graphs() for value in defined_in(graph) if value.name in known):
        value.type, value.shape = known[name_of(value)][0] or value.type, known[name_of(value)][1]
    tidy(model)
    repair_converted(model, old, version)
    infer_new_nodes(model, {node for node in model.graph.all_nodes() if all(v.name in known for v in node.outputs)})


def _converted(proto: onnx.ModelProto, version: int) -> onnx.ModelProto:
    converted = onnx.version_converter.convert_version(proto, version)
    for graph in graphs_in(converted.graph):
        # The converter's own inference believes what onnxruntime does not compute.
        for value in graph.value_info:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for node in graph.node:
            if node.domain == HIDDEN_DOMAIN:
                node.domain = ""
    return converted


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
