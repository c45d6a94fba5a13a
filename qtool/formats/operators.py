"""The formats of nodes without weights."""

import numpy as np
import onnx_ir as ir

from qtool.formats.format import Format, NodePlan
from qtool.formats.writer import GraphWriter
from qtool.graph.edit import inherit_name
from qtool.graph.query import constant, input_at, name_of, operand
from qtool.numerics.ranges import QuantParams
from qtool.ops.patterns.constants import clamp_bounds, fill_of
from qtool.ops.table import spec_of


class Float(Format):
    """The node stays as it is."""

    rounds = int8 = own_kernel = False
    bits = 32


class Operand(Format):
    """A bias Add or a fill, which is written by the node that it serves."""

    own_kernel = False


class Fused(Format):
    """The node stands between DequantizeLinear and QuantizeLinear, and the runtime fuses the three."""

    fused = True

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        editor, activations, dtype = writer.editor, writer.activations, writer.parameters.activation_type
        for position in planned.reads:
            node.replace_input_with(position, activations.dequantized(operand(node, position), node))
        for position in planned.constants:
            # What a Concat joins takes the output's range. What an Add or a product computes with has its own.
            array = _content(operand(node, position))
            own = QuantParams.covering(float(array.min(initial=0)), float(array.max(initial=0)), dtype)
            params = writer.parameters.quant_params[planned.writes[0]] if planned.joins else own
            inputs = [_encoded(writer, node, position, params), *activations.params_inputs(params)]
            editor.set_input(node, position, editor.at(node).op("DequantizeLinear", inputs, f"{node.name}_dq"))
        writer.quantize_outputs(node, planned.writes)


class OnCodes(Format):
    """The node runs on the codes themselves, because the runtime does not fuse its operator."""

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        params, activations = writer.parameters.quant_params[planned.writes[0]], writer.activations
        for position in planned.reads:
            node.replace_input_with(position, activations.codes(operand(node, position), node))
        for position in planned.constants:
            writer.editor.set_input(node, position, _encoded(writer, node, position, params))
        fill = spec_of(node).fill_input
        if fill is not None and input_at(node, fill) is None:  # the default is code 0, which is not zero
            writer.editor.set_input(node, fill, activations.params_inputs(params)[1])
        for value in node.outputs:
            if value.name in planned.writes:
                activations.output_is_codes(value)


class Clamp(Fused):
    """A Relu or Clip is left to the Q after it if that clamps as much. Otherwise it becomes a Clip of the codes."""

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        x, output, name, editor = operand(node, 0), node.outputs[0], name_of(node), writer.editor
        if x.name in writer.unclamped and not writer.activations.is_int8_only(x):
            writer.activations.quantize_output(output, node)
            return
        params = writer.parameters.quant_params[name_of(output)]
        bounds = [editor.constant(params.encode(bound), f"{name}_bound") for bound in clamp_bounds(node) or ()]
        codes = writer.activations.codes(x, node)
        clipped = editor.at(node).op("Clip", [codes, *bounds], f"{name}_codes")
        editor.replace_node(node, clipped)
        writer.activations.output_is_codes(clipped)


def _content(value: ir.Value) -> np.ndarray:
    array = constant(value)
    return np.array([fill_of(value)], np.float32) if array is None else array


def _encoded(writer: GraphWriter, node: ir.Node, position: int, params: QuantParams) -> ir.Value:
    value, editor = operand(node, position), writer.editor
    codes, source = params.encode(_content(value)), value.producer()
    if source is None:
        return editor.constant(codes, f"{value.name}_q")
    filled = editor.at(node).op("ConstantOfShape", source.inputs, f"{value.name}_q", value=ir.Tensor(codes))
    if len(value.uses()) == 1 and not value.is_graph_output():
        inherit_name(filled, name_of(source))
    return filled


UNCHANGED, OPERAND, FUSED, ON_CODES, CLAMP = Float(), Operand(), Fused(), OnCodes(), Clamp()
