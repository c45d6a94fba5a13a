"""Rewrites recurrent nodes with `layout=1`, which onnxruntime refuses, as the usual layout between Transposes."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_read, op_of
from qtool.passes.pattern import at_each

_RECURRENT = ("LSTM", "GRU", "RNN")
_BATCHED_INPUTS = (0, 5, 6)  # the sequence and the two initial states


def is_batch_first(node: ir.Node) -> bool:
    return op_of(node) in _RECURRENT and bool(attribute(node, "layout", 0))


@at_each(*_RECURRENT, exact=True)
def rewrite(editor: Editor, node: ir.Node) -> None:
    if not is_batch_first(node):
        return
    for index in _BATCHED_INPUTS:
        if (value := input_at(node, index)) is not None:
            node.replace_input_with(index, editor.op("Transpose", [value], f"{value.name}_steps", perm=[1, 0, 2]))
    kept = {name: found for name, found in node.attributes.items() if name != "layout"}
    name, outputs = node.name, node.outputs
    new = editor.node(node.op_type, node.inputs, f"{name}_steps", len(outputs), **kept)
    turned = [
        (old, editor.op("Transpose", [value], f"{name}_batch", perm=[1, 0, 2] if index else [2, 0, 1, 3]))
        for index, (old, value) in enumerate(zip(outputs, new.outputs, strict=True))
        if is_read(old)
    ]
    for old, value in turned:
        editor.replace(old, value)
    new.name = name
