"""Inferring element types and shapes. Only the inputs' declarations are trusted: exporters get the others wrong."""

import onnx
import onnx_ir as ir

from qtool.graph.protos import graphs_in, holds_map
from qtool.graph.query import array_of, name_of, opset_of
from qtool.graph.save import SMALL_TENSOR_BYTES, serialize
from qtool.graph.stand_ins import like_input, put_stand_ins, unreliable_axes


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """Return the model without the content of its large weights, and without shapes that could mislead inference."""
    known = {value: value.shape for node in model.graph.all_nodes() for value in node.outputs}
    forget_shapes(model)
    proto = serialize(model, lambda _: ("absent", 0))
    for computed, shape in known.items():
        computed.shape = shape
    for graph in graphs_in(proto.graph):
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        for axis in (*value.type.tensor_type.shape.dim, *value.type.optional_type.elem_type.tensor_type.shape.dim):
            if axis.dim_value < 0 or axis.dim_param == "?":
                axis.Clear()
    return proto


def forget_shapes(model: ir.Model, *, types_too: bool = False) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
                value.type = None if types_too else value.type


def infer_shapes(model: ir.Model, *, outputs_too: bool = False) -> None:
    """Infer all types and shapes anew. The outputs of graphs keep their declared shapes, unless `outputs_too`."""
    forget_shapes(model)
    found = inferred_types(model, skeleton(model))
    parsed: dict[bytes, ir.Shape | None] = {}  # most tensors have the shape of another
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if (proto := found.get(name_of(value))) is None or holds_map(proto):
                continue
            if not (value.is_graph_output() and node.graph is model.graph):
                value.type = value.type or ir.serde.deserialize_type_proto_for_type(proto)
            if not value.is_graph_output() or (outputs_too and isinstance(value.type, ir.TensorType)):
                if (key := proto.SerializeToString()) not in parsed:
                    parsed[key] = ir.serde.deserialize_type_proto_for_shape(proto)
                value.shape = parsed[key]


def inferred_types(model: ir.Model, proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Return the type of each tensor, by name. `proto` is the model's skeleton, and is modified."""
    put_stand_ins(model, proto)
    fed = {value.name for value in proto.graph.input}
    for index in reversed([index for index, tensor in enumerate(proto.graph.initializer) if tensor.name in fed]):
        del proto.graph.initializer[index]  # only a default
    for opset in proto.opset_import:
        if not opset.domain and opset.version == 13:
            opset.version = 14  # the same shapes, but it can follow a computed one through Reshape
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return {}  # what stays unknown is left in float
    return {v.name: v.type for graph in graphs_in(inferred.graph) for v in (*graph.value_info, *graph.output)}


def infer_new_nodes(model: ir.Model, old: set[ir.Node]) -> None:
    """Infer the shapes of only the nodes that are not in `old`, after edits that kept the old tensors' shapes."""
    for node in model.graph.all_nodes():
        if node not in old and any(value.shape is None or value.type is None for value in node.outputs):
            infer_node(node, opset_of(model))


def infer_node(node: ir.Node, opset: int) -> None:
    """Bring one node's output shapes up to date with its inputs."""
    inputs = [value for value in node.inputs if value is not None]
    for index in like_input(node):
        node.outputs[index].shape = inputs[0].shape or node.outputs[index].shape
        node.outputs[index].type = node.outputs[index].type or inputs[0].type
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
        if unreliable := unreliable_axes(node):
            for axis in unreliable[1]:
                types[name_of(inputs[0])].tensor_type.shape.dim[axis].Clear()
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except Exception:  # onnx has several errors for "cannot tell"
        return
    for value in node.outputs:
        if (proto := found.get(name_of(value))) is None or holds_map(proto):
            continue
        if not value.is_graph_output():
            value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
        if not value.is_graph_output() or isinstance(value.type, ir.TensorType):
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)
