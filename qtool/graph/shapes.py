"""Inferring element types and shapes. Only the inputs' declarations are trusted: exporters get the others wrong."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from qtool.graph.maps import holds_map
from qtool.graph.query import array_of, name_of
from qtool.graph.save import SMALL_TENSOR_BYTES, serialize


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without the content of its large weights, and without shapes that inference could trip over."""
    proto = serialize(model, lambda _: ("absent", 0))
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value < 0 or axis.dim_param == "?":
                axis.Clear()
    return proto


def forget_shapes(model: ir.Model, *, types_too: bool = False) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
                value.type = None if types_too else value.type


def infer_shapes(model: ir.Model) -> None:
    forget_shapes(model)
    proto = skeleton(model)
    for opset in proto.opset_import:
        if not opset.domain and opset.version == 13:
            opset.version = 14  # the same shapes, but it can follow a computed one through Reshape
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return  # what stays unknown is left in float
    found = _declared_types(inferred.graph)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.name in found and not (value.is_graph_output() and node.graph is model.graph):
                _set_type(value, found[name_of(value)])


def _declared_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    found = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                found |= _declared_types(attribute.g)
    return found


def _set_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    if holds_map(proto):
        return
    value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
    if not value.is_graph_output():
        value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def infer_node(node: ir.Node, opset: int) -> None:
    """Bring one node's output shapes up to date with its inputs."""
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or any(value.type is None for value in inputs):
        return
    types, data = {}, {}
    for value in inputs:
        types[name_of(value)] = ir.serde.serialize_value(value).type
        for axis in types[name_of(value)].tensor_type.shape.dim:
            if axis.dim_value < 0:
                axis.Clear()
        if value.const_value is not None and value.const_value.nbytes <= SMALL_TENSOR_BYTES:
            data[name_of(value)] = ir.serde.serialize_tensor(ir.Tensor(array_of(value.const_value), name=value.name))
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except Exception:  # onnx has several errors for "cannot tell"
        return
    for value in node.outputs:
        if value.name in found and not value.is_graph_output():
            _set_type(value, found[name_of(value)])
