"""Fuses `Clip(x + 3, 0, 6) / 6` into a HardSigmoid, which onnxruntime fuses into the convolution before it."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import input_at, is_float, scalar
from qtool.passes.pattern import at_each, close, gated_product, undo


@at_each("Clip")
def rewrite(editor: Editor, clip: ir.Node) -> None:
    if scalar(input_at(clip, 1)) != 0 or not close(scalar(input_at(clip, 2)), 6):
        return
    x = undo(clip.inputs[0], "Add", 3)
    if x is None or not is_float(x):
        return
    swish = gated_product(clip.outputs[0], x, 1 / 6)
    result = swish or gated_product(clip.outputs[0], None, 1 / 6)
    if result is None:
        return
    gate = editor.op("HardSigmoid", [x], f"{clip.name}_gate", alpha=1 / 6, beta=0.5)
    editor.replace(result, editor.op("Mul", [x, gate], f"{clip.name}_swish") if swish else gate)
