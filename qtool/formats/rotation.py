"""Writing a rotation of the last axis: a product with one small matrix, for each block of channels."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.numerics.rotation import rotation


def rotate(editor: Editor, x: ir.Value, rank: int, depth: int, block: int, *, back: bool = False) -> ir.Value:
    name, kept = f"{x.name}_rotated", [0] * (rank - 1)
    content = rotation(block).T.copy() if back else rotation(block)
    matrix = editor.once(("rotation", block, back), lambda: editor.constant(content, "rotation"))
    blocks = editor.op("Reshape", [x, editor.integers(*kept, depth // block, block)], f"{name}_blocks")
    return editor.op(
        "Reshape", [editor.op("MatMul", [blocks, matrix], f"{name}_each"), editor.integers(*kept, depth)], name
    )
