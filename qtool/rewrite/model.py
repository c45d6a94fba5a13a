"""Applying a plan to a copy of the model."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from qtool.graph.edit import Editor, inherit_name
from qtool.graph.query import constant, input_at, name_of, op_of, operand
from qtool.graph.shapes import forget_shapes
from qtool.numerics.ranges import QuantParams
from qtool.parameters.solver import Parameters
from qtool.plan.node_info import clamp_bounds, fill_of
from qtool.plan.types import Form, NodePlan, Plan
from qtool.rewrite.activations import Activations
from qtool.rewrite.fences import add_fences
from qtool.rewrite.layers import LayerWriter

_SHAPE_READERS = ("Shape", "Size")
_PAD_FILL = 2
_NODE_METADATA_IR = 10


def rewrite(model: ir.Model, plan: Plan, parameters: Parameters) -> ir.Model:
    copy = model.clone()
    _Writer(copy, plan, parameters).write()
    forget_shapes(copy, types_too=True)
    opsets = [onnx.helper.make_opsetid("", copy.opset_imports[""])]
    annotated = any(node.metadata_props for node in copy.graph.all_nodes())
    copy.ir_version = max(onnx.helper.find_min_ir_version_for(opsets), _NODE_METADATA_IR if annotated else 0)
    return copy


class _Writer:
    def __init__(self, model: ir.Model, plan: Plan, parameters: Parameters) -> None:
        self.plan, self.parameters, self.editor = plan, parameters, Editor(model)
        self.nodes = {name_of(node): node for node in model.graph.all_nodes()}
        self.activations = Activations(self.editor, plan, parameters)
        self.layers = LayerWriter(self.editor, self.activations, plan, parameters, self.nodes)

    def write(self) -> None:
        for name, node in self.nodes.items():
            planned = self.plan.nodes[name]
            self._connect_float_inputs(node, planned)
            if planned.layer and planned.form != Form.FLOAT:
                self.layers.write(node, planned, planned.layer)
            elif planned.form == Form.QDQ:
                self._between_dq_and_q(node, planned)
            elif planned.form == Form.DIRECT:
                self._on_codes(node, planned)
            elif planned.form == Form.CLAMP:
                self._clamp(node)
            for position, array in self.parameters.rescaled.get(name, {}).items():
                self.editor.set_input(
                    node, position, self.editor.constant(array, f"{operand(node, position).name}_scaled")
                )
            if planned.form == Form.QDQ:
                self._quantize_outputs(node, planned)
        self.activations.restore_outputs()
        add_fences(self.editor, self.plan)

    def _connect_float_inputs(self, node: ir.Node, planned: NodePlan) -> None:
        for position, value in enumerate(node.inputs):
            if value is None or not self.activations.is_int8_only(value) or position in planned.reads:
                continue
            if op_of(node) in _SHAPE_READERS:
                node.replace_input_with(position, self.activations.codes(value, node))
            elif planned.form != Form.DYNAMIC:
                node.replace_input_with(position, self.activations.dequantized(value, node))

    def _between_dq_and_q(self, node: ir.Node, planned: NodePlan) -> None:
        for position in planned.reads:
            node.replace_input_with(position, self.activations.dequantized(operand(node, position), node))
        for position in planned.constants:
            # What a Concat joins is on the output's grid. What an Add or a product computes with has its own.
            array = self._content(operand(node, position))
            own = QuantParams.covering(float(array.min(initial=0)), float(array.max(initial=0)))
            params = self.parameters.quant_params[planned.writes[0]] if planned.joins else own
            inputs = [self._encoded(node, position, params), *self.activations.params_inputs(params)]
            self.editor.set_input(
                node, position, self.editor.at(node).op("DequantizeLinear", inputs, f"{node.name}_dq")
            )

    def _quantize_outputs(self, node: ir.Node, planned: NodePlan) -> None:
        for value in node.outputs:
            if value.name in planned.writes and not self._clamp_is_implied(value):
                self.activations.quantize_output(value, node)

    def _clamp_is_implied(self, value: ir.Value) -> bool:
        """Whether the Q after the Relu or Clip that reads the value clamps as much, so that the runtime drops it."""
        if value.graph is not self.editor.model.graph:  # onnxruntime 1.20 keeps it there, and runs a float layer
            return False
        bounds = clamp_bounds(value.consumers()[0]) if value.name in self.plan.unclamped else None
        return bounds is not None and self.parameters.quant_params[name_of(value)].lies_within(*bounds)

    def _on_codes(self, node: ir.Node, planned: NodePlan) -> None:
        params = self.parameters.quant_params[planned.writes[0]]
        for position in planned.reads:
            node.replace_input_with(position, self.activations.codes(operand(node, position), node))
        for position in planned.constants:
            self.editor.set_input(node, position, self._encoded(node, position, params))
        if op_of(node) == "Pad" and input_at(node, _PAD_FILL) is None:  # the default is code 0, which is not zero
            self.editor.set_input(node, _PAD_FILL, self.activations.params_inputs(params)[1])
        for value in node.outputs:
            if value.name in planned.writes:
                self.activations.output_is_codes(value)

    def _clamp(self, node: ir.Node) -> None:
        x, output, name = operand(node, 0), node.outputs[0], name_of(node)
        if x.name in self.plan.unclamped and not self.activations.is_int8_only(x):
            self.activations.quantize_output(output, node)
            return
        params = self.parameters.quant_params[name_of(output)]
        bounds = [self.editor.constant(params.encode(bound), f"{name}_bound") for bound in clamp_bounds(node) or ()]
        codes = self.activations.codes(x, node)
        clipped = self.editor.at(node).op("Clip", [codes, *bounds], f"{name}_codes")
        self.editor.replace(output, clipped)
        inherit_name(clipped, name)
        self.activations.output_is_codes(clipped)

    def _content(self, value: ir.Value) -> np.ndarray:
        array = constant(value)
        return np.array([fill_of(value)], np.float32) if array is None else array

    def _encoded(self, node: ir.Node, position: int, params: QuantParams) -> ir.Value:
        value = operand(node, position)
        codes, source = params.encode(self._content(value)), value.producer()
        if source is None:
            return self.editor.constant(codes, f"{value.name}_q")
        filled = self.editor.at(node).op("ConstantOfShape", source.inputs, f"{value.name}_q", value=ir.Tensor(codes))
        if len(value.uses()) == 1 and not value.is_graph_output():
            inherit_name(filled, name_of(source))
        return filled
