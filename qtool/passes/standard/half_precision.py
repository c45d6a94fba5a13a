"""Makes a model in float16 or bfloat16 compute in float32 between its inputs and outputs, as CPU kernels do anyway."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import array_of, attribute, defined_in, initializers, is_optional, name_of, op_of, top_graphs
from qtool.graph.save import is_large
from qtool.runtime.scratch import moved_to_disk

_HALVES, _FLOAT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16), ir.DataType.FLOAT


def half_types(model: ir.Model) -> list[ir.DataType]:
    """Return the 16-bit types among the model's inputs and weights."""
    types = {value.dtype for value in model.graph.inputs} | {tensor.dtype for _, tensor in initializers(model)}
    return [half for half in _HALVES if half in types]


def rounds_to_bfloat16(model: ir.Model) -> bool:
    """Return whether activations are in bfloat16 too, and not the weights alone."""
    casts = (node for graph in top_graphs(model) for node in graph.all_nodes() if node.op_type == "Cast")
    return any(attribute(node, "to") == ir.DataType.BFLOAT16 for node in casts)


def widen_half(model: ir.Model, half: ir.DataType) -> None:
    inputs, outputs = ([v for v in side if v.dtype == half] for side in (model.graph.inputs, model.graph.outputs))
    editor = Editor(model)
    optional = [value for value in inputs if is_optional(value)]
    for value, tensor in initializers(model):
        if tensor.dtype == half:
            # A weight that was left on disk is one of a large model's, and all of them may not fit in memory.
            stays = isinstance(tensor, ir.ExternalTensor) and is_large(tensor)
            value.const_value = moved_to_disk(_widened(tensor), name_of(value)) if stays else _widened(tensor)
            value.type = ir.TensorType(_FLOAT)
    for value in (value for graph in model.graphs() for value in defined_in(graph)):
        if value.dtype == half and value not in inputs:
            value.type = ir.TensorType(_FLOAT) if isinstance(value.type, ir.TensorType) else None
    for node in model.graph.all_nodes():
        editor.set_attributes(node, **{name: _FLOAT for name in ("to", "dtype") if attribute(node, name) == half})
        if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None and fill.dtype == half:
            editor.set_attributes(node, value=_widened(fill))
    for value in (value for value in inputs if value not in optional):
        readers = value.uses()
        wide = editor.at(model.graph[0]).op("Cast", [value], f"{value.name}_float32", to=_FLOAT)
        for reader, index in readers:
            reader.replace_input_with(index, wide)
    # Cast takes no optional value, so it follows the node that unwraps one.
    for node in (node for value in optional for node in value.consumers() if op_of(node) == "OptionalGetElement"):
        content = editor.at(node).op("OptionalGetElement", list(node.inputs), f"{node.name}_float16")
        editor.replace(node.outputs[0], editor.op("Cast", [content], f"{node.name}_float32", to=_FLOAT))
    for value in (value for value in outputs if value not in inputs):
        name, value.name = value.name, editor.values.claim(f"{value.name}_float32")
        narrow = ir.Value(name=name, type=ir.TensorType(half), shape=value.shape)
        model.graph.append(ir.node("Cast", [value], {"to": half}, outputs=[narrow], name=editor.nodes.claim("Cast")))
        model.graph.outputs[model.graph.outputs.index(value)] = narrow


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(array_of(tensor).astype(np.float32))
