"""Repairs the operators that onnx's opset converter gets wrong or refuses."""

import numpy as np
import onnx
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, name_of, operand, shape_of
from qtool.passes.pattern import NodeEdit, apply, at_each

HIDDEN_DOMAIN = "qtool.unconverted"
# onnxruntime runs these at opsets where onnx has none of that name, and they mean the same at every one.
_RUNTIME_ONLY = {"LayerNormalization": 17, "ThresholdedRelu": 10, "SimplifiedLayerNormalization": 1000}
_SCALES = 2


def is_hidden(node: onnx.NodeProto, old: int) -> bool:
    """Return whether the node must be hidden from the converter."""
    if node.op_type == "Resize":  # a mode that opset 13 dropped and onnxruntime kept
        return any(found.s == b"tf_half_pixel_for_nn" for found in node.attribute)
    if node.op_type == "BatchNormalization":
        return any(found.name == "spatial" and not found.i for found in node.attribute)
    if node.op_type == "Hardmax":  # older converters miss that it changed
        return True
    return old < _RUNTIME_ONLY.get(node.op_type, 0) or node.op_type in ("ImageScaler", "Affine", "GroupNormalization")


def repair_converted(model: ir.Model, old: int, new: int) -> None:
    """Repair a model that the converter has just moved between these opsets."""
    due = [op for op, (version, _) in _REPAIRS.items() if old < version <= new]
    apply(at_each(*due, exact=True)(lambda editor, node: _REPAIRS[node.op_type][1](editor, node)), model)


def _resize(editor: Editor, node: ir.Node) -> None:
    """Keep what onnxruntime does before opset 11: asymmetric positions, rounded up only on an axis that shrinks."""
    editor.set_attributes(node, coordinate_transformation_mode="asymmetric")
    if attribute(node, "mode", "nearest") != "nearest":
        return
    scales, name = operand(node, _SCALES), name_of(node)
    known = constant(scales)
    if known is not None and (known.min() >= 1 or known.max() <= 1):
        editor.set_attributes(node, nearest_mode="floor" if known.min() >= 1 else "ceil")
        return
    one = editor.constant(np.float32(1), "one")
    down, up = (editor.op(op, [scales, one], f"{name}_scales") for op in ("Min", "Max"))
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
    editor.set_input(node, 0, editor.op("Resize", [node.inputs[0], None, down], f"{name}_shrunk", **modes))
    editor.set_input(node, _SCALES, up)
    editor.set_attributes(node, nearest_mode="floor")


def _pad(editor: Editor, node: ir.Node) -> None:
    """Drop the `value` that the converter leaves in other modes, and cast its float32 fill to the data's type."""
    node.attributes.pop("value", None)
    fill, dtype = input_at(node, 2), node.outputs[0].dtype or operand(node, 0).dtype
    if fill is not None and dtype not in (None, ir.DataType.FLOAT):
        editor.set_input(node, 2, editor.op("Cast", [fill], f"{node.name}_fill", to=dtype))


def _as_gain_and_shift(editor: Editor, node: ir.Node, gain: ir.Value, shift: ir.Value) -> None:
    scaled = editor.op("Mul", [node.inputs[0], gain], f"{node.name}_gain")
    editor.replace_node(node, editor.op("Add", [scaled, shift], f"{node.name}_shift"))


def _scaler(editor: Editor, node: ir.Node) -> None:
    """Replace ImageScaler or Affine, which were dropped at opset 10, with a Mul and an Add."""
    gain, shift = attribute(node, "alpha", 1.0), attribute(node, "beta", 0.0)
    if node.op_type == "ImageScaler":
        gain, shift = attribute(node, "scale", 1.0), np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1))
    arrays = (np.asarray(numbers, np.float32) for numbers in (gain, shift))
    _as_gain_and_shift(editor, node, *(editor.constant(array, f"{node.name}_term") for array in arrays))


def _batch_norm(editor: Editor, node: ir.Node) -> None:
    """Replace a node with `spatial=0`, in which each position has moments of its own, with a Mul and an Add."""
    if attribute(node, "spatial", 1):
        return
    name, (_, scale, offset, mean, variance) = f"{node.name}_term", node.inputs
    epsilon = editor.constant(np.float32(attribute(node, "epsilon", 1e-5)), name)
    gain = editor.op("Div", [scale, editor.op("Sqrt", [editor.op("Add", [variance, epsilon], name)], name)], name)
    _as_gain_and_shift(editor, node, gain, editor.op("Sub", [offset, editor.op("Mul", [mean, gain], name)], name))


def _hardmax(editor: Editor, node: ir.Node) -> None:
    """Keep what Hardmax did before opset 13, when it took all axes from `axis` on as one."""
    name, x = name_of(node), node.inputs[0]
    flat = editor.op("Flatten", [x], f"{name}_flat", axis=attribute(node, "axis", 1))
    chosen = editor.op("Hardmax", [flat], f"{name}_rows")
    editor.replace_node(node, editor.op("Reshape", [chosen, editor.op("Shape", [x], f"{name}_shape")], name), chosen)


def _group_norm(editor: Editor, node: ir.Node) -> None:
    """Repeat each group's gain and shift, as opset 18 takes them, for each channel, as opset 21 does."""
    name, groups = f"{node.name}_channels", attribute(node, "num_groups")
    channels = (shape_of(node.inputs[0]) or (None, None))[1]
    count = editor.integers(channels) if channels else editor.op("Shape", node.inputs[:1], name, start=1, end=2)
    repeats = editor.op("Div", [count, editor.integers(groups)], name)
    for position in (1, 2):
        column = editor.op("Reshape", [node.inputs[position], editor.integers(-1, 1)], name)
        editor.set_input(
            node, position, editor.op("Reshape", [editor.op("Expand", [column, repeats], name), count], name)
        )


# The opset at which an operator changed, and its repair.
_REPAIRS: dict[str, tuple[int, NodeEdit]] = {
    "BatchNormalization": (9, _batch_norm),
    "ImageScaler": (10, _scaler),
    "Affine": (10, _scaler),
    "Resize": (11, _resize),
    "Pad": (11, _pad),
    "Hardmax": (13, _hardmax),
    "GroupNormalization": (21, _group_norm),
}
