"""Makes a float16 model compute in float32 between its inputs and outputs, as onnxruntime's CPU kernels do anyway."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import array_of, attribute, defined_in, initializers, is_optional, op_of

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def uses_half(model: ir.Model) -> bool:
    return any(value.dtype == _HALF for value in (*model.graph.inputs, *model.graph.initializers.values()))


def widen_half(model: ir.Model) -> None:
    inputs, outputs = ([v for v in side if v.dtype == _HALF] for side in (model.graph.inputs, model.graph.outputs))
    editor = Editor(model)
    optional = [value for value in inputs if is_optional(value)]
    for value, tensor in initializers(model):
        if tensor.dtype == _HALF:
            value.const_value, value.type = _widened(tensor), ir.TensorType(_FLOAT)
    for value in (value for graph in model.graphs() for value in defined_in(graph)):
        if value.dtype == _HALF and value not in inputs:
            value.type = ir.TensorType(_FLOAT) if isinstance(value.type, ir.TensorType) else None
    for node in model.graph.all_nodes():
        editor.set_attributes(node, **{name: _FLOAT for name in ("to", "dtype") if attribute(node, name) == _HALF})
        if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None and fill.dtype == _HALF:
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
        narrow = ir.Value(name=name, type=ir.TensorType(_HALF), shape=value.shape)
        model.graph.append(ir.node("Cast", [value], {"to": _HALF}, outputs=[narrow], name=editor.nodes.claim("Cast")))
        model.graph.outputs[model.graph.outputs.index(value)] = narrow


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(array_of(tensor).astype(np.float32))
