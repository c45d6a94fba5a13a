"""Removes the Flatten and Reshape that the opset converter puts around a Softmax whose rank it does not know."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, producer, rank_of, sole_reader
from qtool.passes.pattern import at_each


@at_each("Softmax", "LogSoftmax", exact=True)
def rewrite(editor: Editor, softmax: ir.Node) -> None:
    if attribute(softmax, "axis", -1) not in (-1, 1):
        return
    flatten, reshape = producer(softmax.inputs[0], "Flatten"), sole_reader(softmax.outputs[0], "Reshape")
    shape = producer(reshape.inputs[1], "Shape") if reshape else None
    if not (flatten and reshape and shape) or shape.inputs[0] is not (x := flatten.inputs[0]):
        return
    last_axis = (-1,) if (rank := rank_of(x)) is None else (-1, rank - 1)
    if attribute(shape, "start", 0) or "end" in shape.attributes or attribute(flatten, "axis", 1) not in last_axis:
        return
    editor.set_attributes(softmax, axis=-1)
    editor.set_input(softmax, 0, x)
    editor.replace(reshape.outputs[0], softmax.outputs[0])
