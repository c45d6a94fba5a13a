"""Restores the plain layout in a model that onnxruntime saved with convolutions on blocks of channels (NCHWc).

Such a file runs only on CPUs with the block size that it was saved on. Its channels stay padded to whole blocks.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_at, is_constant, operand, producer, reachable, shape_of
from qtool.passes.standard.fused_layers import unfuse_convolution
from qtool.targets.detect import channel_block

_DOMAIN = "com.microsoft.nchwc"
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


def rewrite(editor: Editor) -> None:
    graph = editor.model.graph
    nodes = [node for node in graph.all_nodes() if node.domain == _DOMAIN]
    if not nodes or not all(n.op_type in _PLAIN and (n.op_type != "Conv" or is_constant(n.inputs[1])) for n in nodes):
        return
    # These are about to hold their values in another order.
    blocked = reachable(_blocked(nodes), lambda node: _blocked(node.successors()))
    for value in (node.outputs[0] for node in blocked):
        value.name = editor.values.claim(f"{value.name}_plain")
        # Blocked tensors of unlike shape get a fifth axis for a while, so that an Add can broadcast them.
        if reshape := producer(value, "Reshape"):
            editor.bypass(reshape, operand(reshape, 0))
    for node in nodes:
        _PLAIN[node.op_type](editor.at(node), node)
    graph.opset_imports.pop(_DOMAIN, None)


def _blocked(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.op_type != "ReorderOutput" and not node.outputs[0].is_graph_output()]


def _reorder_input(editor: Editor, node: ir.Node) -> None:
    x, name, block = operand(node, 0), f"{node.name}_plain", channel_block()
    if attribute(node, "channels_last", 0):
        x = editor.op("Transpose", [x], name, perm=[0, 3, 1, 2])
    channels = (shape_of(node.inputs[0]) or (None,) * 4)[3 if attribute(node, "channels_last", 0) else 1]
    if channels and not channels % block:
        editor.replace_node(node, editor.op("Identity", [x], name))
        return
    count = editor.op("Gather", [editor.op("Shape", [x], name), editor.integers(1)], name)
    extra = editor.op("Mod", [editor.op("Neg", [count], name), editor.integers(block)], name)
    widths = editor.op("Concat", [editor.integers(0, 0, 0, 0, 0), extra, editor.integers(0, 0)], name, axis=0)
    editor.replace_node(node, editor.op("Pad", [x, widths], name))


def _reorder_output(editor: Editor, node: ir.Node) -> None:
    x, name, channels = operand(node, 0), f"{node.name}_plain", attribute(node, "channels")
    if channels % channel_block():
        x = editor.op("Slice", [x, *(editor.integers(number) for number in (0, channels, 1))], name)
    if attribute(node, "channels_last", 0):
        editor.replace_node(node, editor.op("Transpose", [x], name, perm=[0, 2, 3, 1]))
    else:
        editor.replace_node(node, editor.op("Identity", [x], name))


def _convolution(editor: Editor, node: ir.Node) -> None:
    stored, block = constant_at(node, 1), channel_block()
    outputs, inputs, *kernel = stored.shape
    inner = block if inputs >= block else 1  # fewer input channels are not blocked
    blocks = stored.reshape(outputs // block, inputs // inner, *kernel, inner, block)
    weight = blocks.transpose(0, 5, 1, 4, 2, 3).reshape(stored.shape)
    editor.set_input(node, 1, editor.constant(weight, f"{operand(node, 1).name}_plain"))
    unfuse_convolution(editor, node)


def _pool(editor: Editor, node: ir.Node) -> None:
    editor.replace_node(node, editor.op(node.op_type, node.inputs, f"{node.name}_plain", **node.attributes))


def _upsample(editor: Editor, node: ir.Node) -> None:
    scales = editor.constant(np.array(attribute(node, "scales"), np.float32), f"{node.name}_scales")
    modes = {
        "mode": attribute(node, "mode", "nearest"),
        "coordinate_transformation_mode": attribute(node, "coordinate_transformation_mode", "asymmetric"),
        "nearest_mode": "floor",
    }
    editor.replace_node(node, editor.op("Resize", [node.inputs[0], None, scales], f"{node.name}_plain", **modes))


_PLAIN = {
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Conv": _convolution,
    "Upsample": _upsample,
    **dict.fromkeys(_POOLS, _pool),
}
