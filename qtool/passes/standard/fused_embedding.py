"""Splits onnxruntime's EmbedLayerNormalization into look-ups and a normalization, so its tables can be in 8 bits."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_read, weight_shape
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import at_each

OPSET = 17
_IDS, _SEGMENT_IDS, _WORDS, _POSITIONS, _SEGMENTS, _GAIN, _SHIFT, _MASK, _POSITION_IDS = range(9)


@at_each(f"{RUNTIME_DOMAIN}.EmbedLayerNormalization")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if not weight_shape(words := input_at(node, _WORDS)):
        return
    name, ids = node.name, node.inputs[_IDS]
    zero, one = (editor.constant(np.int64(number), "number") for number in (0, 1))
    if (positions := input_at(node, _POSITION_IDS)) is None:
        length = editor.op("Gather", [editor.op("Shape", [ids], f"{name}_shape"), one], f"{name}_length")
        positions = editor.op("Range", [zero, length, one], f"{name}_places")
    total = looked_up = editor.op("Gather", [words, ids], f"{name}_words")
    for table, indices in ((_POSITIONS, positions), (_SEGMENTS, input_at(node, _SEGMENT_IDS))):
        if indices is not None:
            rows = editor.op("Gather", [node.inputs[table], indices], f"{name}_rows")
            total = editor.op("Add", [total, rows], f"{name}_sum")
    inputs = [total, node.inputs[_GAIN], node.inputs[_SHIFT]]
    normalized = editor.op("LayerNormalization", inputs, f"{name}_norm", epsilon=attribute(node, "epsilon", 1e-12))
    results = normalized, _lengths(editor, node), total
    for old, new in reversed(list(zip(node.outputs, results, strict=False))):
        if new is not None and is_read(old):
            editor.replace(old, new, looked_up)


def _lengths(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Return the number of ones in each row of the mask, or zeros without a mask. None if nothing reads them."""
    if len(node.outputs) < 2 or not is_read(node.outputs[1]):
        return None
    name, mask = f"{node.name}_lengths", input_at(node, _MASK)
    if mask is None:
        ones = editor.op("Mul", [node.inputs[_IDS], editor.constant(np.int32(0), "zero")], name)
    else:
        is_one = editor.op("Equal", [mask, editor.constant(np.int32(1), "one")], name)
        ones = editor.op("Cast", [is_one], name, to=ir.DataType.INT32)
    return editor.op("ReduceSum", [ones, editor.integers(1)], name, keepdims=0)
