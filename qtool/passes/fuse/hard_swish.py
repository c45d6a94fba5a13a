"""Brings hard-swish to the form `x * HardSigmoid(x)`.

onnxruntime fuses that into a float convolution before it, and both its operators have an int8 form.
"""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import input_at, is_float, operand, scalar
from qtool.passes.pattern import at_each, close, gated_product, undo


@at_each("Clip", "HardSwish")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if node.op_type == "Clip":
        _from_clip(editor, node)
    elif is_float(x := operand(node, 0)):
        editor.replace_node(node, editor.op("Mul", [x, _gate(editor, node, x)], f"{node.name}_swish"))


def _gate(editor: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    return editor.op("HardSigmoid", [x], f"{node.name}_gate", alpha=1 / 6, beta=0.5)


def _from_clip(editor: Editor, clip: ir.Node) -> None:
    if scalar(input_at(clip, 1)) != 0 or not close(scalar(input_at(clip, 2)), 6):
        return
    x = undo(clip.inputs[0], "Add", 3)
    if x is None or not is_float(x):
        return
    swish = gated_product(clip.outputs[0], x, 1 / 6)
    result = swish or gated_product(clip.outputs[0], None, 1 / 6)
    if result is None:
        return
    gate = _gate(editor, clip, x)
    editor.replace(result, editor.op("Mul", [x, gate], f"{clip.name}_swish") if swish else gate)
