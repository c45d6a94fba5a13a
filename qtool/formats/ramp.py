"""HardSigmoid in 8 bits. It has no kernel of its own, but an int8 Add that saturates at 0 and 1 computes the same."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.formats.format import Format, NodePlan
from qtool.formats.writer import GraphWriter
from qtool.graph.query import attribute, name_of, operand
from qtool.numerics.ranges import QuantParams


def slope_of(node: ir.Node) -> float:
    return attribute(node, "alpha", 0.2)


class Ramp(Format):
    """The codes of `x + beta / alpha`, on the output's scale over alpha, are the codes of `alpha * x + beta`."""

    fused = True

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        editor, activations, name = writer.editor, writer.activations, name_of(node)
        params, slope = writer.parameters.quant_params[name_of(node.outputs[0])], slope_of(node)
        offset = attribute(node, "beta", 0.5) / slope
        own = QuantParams.covering(min(offset, 0), max(offset, 0), writer.parameters.activation_type)
        x = activations.dequantized(operand(node, 0), node)
        stored = [
            editor.constant(own.encode(np.array([offset], np.float32)).reshape(()), f"{name}_offset"),
            *activations.params_inputs(own),
        ]
        total = editor.at(node).op(
            "Add", [x, editor.op("DequantizeLinear", stored, f"{name}_offset_dq")], f"{name}_sum"
        )
        steep = activations.params_inputs(replace(params, scale=params.scale / slope))
        codes = editor.op("QuantizeLinear", [total, *steep], f"{name}_codes")
        if not params.lies_within(0, 1):  # it shares a wider range
            bounds = [editor.constant(params.encode(bound), f"{name}_bound") for bound in (0.0, 1.0)]
            codes = editor.op("Clip", [codes, *bounds], f"{name}_clipped")
        editor.replace_node(node, codes, total)
        activations.output_is_codes(codes)


RAMP = Ramp()
