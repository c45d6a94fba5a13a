"""Computes the scores against keys that the caller supplies as `(K Q')'`.

For `Q K'` the runtime repacks all of K at each step. With K on the left it is read once, without repacking.
"""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import is_float, operand
from qtool.passes.decoder.heads import HEADS_THEN_LAST, SWAP_HEADS, SWAP_LAST, transpose, transposed
from qtool.passes.pattern import at_each, unscaled


@at_each("MatMul")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if not is_float(node.outputs[0]):
        return
    (query, query_scale), (flipped, key_scale) = unscaled(operand(node, 0)), unscaled(operand(node, 1))
    split, keys = transposed(query, SWAP_HEADS), transposed(flipped, SWAP_LAST)
    if split is None or keys is None or not keys.is_graph_input():
        return
    if (scale := query_scale * key_scale) != 1:
        split = editor.op("Mul", [split, editor.constant(np.float32(scale), "scale")], f"{node.name}_scaled")
    product = editor.op("MatMul", [keys, transpose(editor, split, HEADS_THEN_LAST)], f"{node.name}_keys")
    editor.replace(node.outputs[0], transpose(editor, product, SWAP_LAST))
