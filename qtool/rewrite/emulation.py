"""A copy of a model for Arm that computes the same numbers on x86, and about as quickly as a model for x86.

On x86, onnxruntime unfuses signed activations that have several readers, and without VNNI it saturates on weights
that use their whole range. Its kernels on uint8 do neither, and adding 128 to codes and zero points changes no value.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qtool.decisions import Codes
from qtool.graph.edit import Editor
from qtool.graph.query import array_of, attribute, behind, input_at, is_constant, name_of, operand, producer, reachable
from qtool.ops.kernels import DEQUANTIZE, QUANTIZE
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.table import spec_of
from qtool.runtime.cpu import int8_features
from qtool.runtime.saturation import can_saturate

_MIDDLE = np.uint8(128)
_ZERO_POINT = 2  # its position in a Q or DQ
# Beside those that only move data, the operators whose results shift with their codes.
_ON_CODES = (
    QUANTIZE,
    "ConstantOfShape",
    "Clip",
    "Max",
    "Min",
    "Where",
    "Resize",
    "SpaceToDepth",
    "ScatterElements",
    "ScatterND",
)
# For each integer operator, the position of its input's zero point, then those of each weight and its zero point.
_OPERANDS: dict[str, tuple[int | None, dict[int, int]]] = {
    "MatMulInteger": (2, {1: 3}),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "DynamicQuantizeMatMul": (None, {1: 3}),
    "DynamicQuantizeLSTM": (None, {1: 9, 2: 11}),
    "QAttention": (6, {1: 7}),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, {3: 5})),
}


def is_foreign(codes: Codes) -> bool:
    """Return whether a model with such codes is made for other kernels than this CPU's."""
    return codes != Codes() and "NEON" not in int8_features()


def emulated(model: ir.Model, codes: Codes) -> ir.Model:
    """Return a model that computes here what this one does on its target. It is the same one if that does already."""
    saturates = codes.full_range_weights and can_saturate()
    if not is_foreign(codes) or not (codes.signed_activations or saturates):
        return model
    editor = Editor(copy := model.clone())
    nodes = list(copy.graph.all_nodes())
    if codes.signed_activations:
        for group in list(_signed_groups(nodes)):
            _shift_group(editor, group)
    for node in nodes:
        if node.op_type == DEQUANTIZE and _is_signed(node.inputs[0]):
            uses = node.outputs[0].uses()
            layers = [
                reader for reader, position in uses if spec_of(reader).layer and position == spec_of(reader).weight
            ]
            overflows = saturates and any(_is_paired(layer, operand(node, 0)) for layer in layers)
            # Other weights keep their quicker kernels. A constant that is no weight has the type of the activations.
            if overflows or (codes.signed_activations and not layers):
                _shift_weight(editor, node, 0, _ZERO_POINT)
        elif saturates and node.op_type in _OPERANDS:
            own, weights = _OPERANDS[node.op_type]
            signed = all(_is_signed(behind(node.inputs[position], "Transpose")) for position in weights)
            if signed and (own is None or not _is_signed(input_at(node, own))):  # only uint8 inputs saturate
                for position, zero_point in weights.items():
                    _shift_weight(editor, node, position, zero_point)
    return copy if editor.changed else model


def _is_signed(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and value.const_value.dtype == ir.DataType.INT8


def _is_paired(layer: ir.Node, weight: ir.Value) -> bool:
    layout = LAYER_KINDS[spec_of(layer).layer].layout(layer, tuple(weight.shape.numpy())) if weight.shape else None
    return layout is None or layout.paired


def _signed_groups(nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Yield the nodes that signed codes connect, up to their DQs, where a shift of all those codes changes nothing."""

    def readers(node: ir.Node) -> Sequence[ir.Node]:
        return () if node.op_type == DEQUANTIZE or spec_of(node).reads_shape else node.successors()

    def neighbours(node: ir.Node) -> list[ir.Node]:
        return [*readers(node), *(other for other in node.predecessors() if other in signed and node in readers(other))]

    starts = [node for node in nodes if node.op_type == QUANTIZE and _is_signed(input_at(node, _ZERO_POINT))]
    starts += filter(_fills_with_signed, nodes)
    signed, seen = {*reachable(starts, readers)}, set[ir.Node]()
    for start in starts:
        if start not in seen:
            seen.update(group := reachable([start], neighbours))
            if all(map(_can_shift, group)):
                yield group


def _can_shift(node: ir.Node) -> bool:
    spec = spec_of(node)
    if node.op_type == DEQUANTIZE or spec.reads_shape:
        return spec.reads_shape or _is_signed(input_at(node, _ZERO_POINT))
    states_fill = spec.fill_input is not None and input_at(node, spec.fill_input) is not None
    follows = states_fill or spec.moves_data or node.op_type in _ON_CODES
    return follows and not any(value.is_graph_output() for value in node.outputs)


def _fills_with_signed(node: ir.Node) -> bool:
    fill = attribute(node, "value") if node.op_type == "ConstantOfShape" else None
    return fill is not None and fill.dtype == ir.DataType.INT8


def _shift_group(editor: Editor, group: list[ir.Node]) -> None:
    for node in group:
        if _fills_with_signed(node):
            editor.set_attributes(node, value=_shifted_tensor(attribute(node, "value")))
        for position, value in enumerate(node.inputs):
            if value is not None and _is_signed(value):
                editor.set_input(node, position, _shifted(editor, value))
        for value in node.outputs:
            if value.dtype == ir.DataType.INT8:
                value.dtype = ir.DataType.UINT8


def _shift_weight(editor: Editor, node: ir.Node, position: int, zero_point: int) -> None:
    weight, given = operand(node, position), input_at(node, zero_point)
    if given is not None and not is_constant(given):
        return
    if given is None:  # a DQ's has the shape of its scale
        shape = operand(node, 1).shape if node.op_type == DEQUANTIZE else None
        middle = editor.constant(np.full(shape.numpy() if shape else (), _MIDDLE), "middle")
    editor.set_input(node, zero_point, middle if given is None else _shifted(editor, given))
    editor.set_input(node, position, _shifted(editor.at(node), weight))


def _shifted(editor: Editor, value: ir.Value) -> ir.Value:
    """Return a constant, or a Transpose of one, as uint8."""
    name = f"{name_of(value)}_unsigned"
    if turn := producer(value, "Transpose"):
        return editor.op("Transpose", [_shifted(editor, operand(turn, 0))], name, **turn.attributes)
    tensor = value.const_value
    assert tensor is not None
    return editor.once(value, lambda: editor.constant(_shifted_tensor(tensor), name))


def _shifted_tensor(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(np.asarray(array_of(tensor).view(np.uint8) ^ _MIDDLE))
