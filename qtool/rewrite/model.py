"""Applying a plan to a copy of the model."""

import onnx
import onnx_ir as ir

from qtool.formats.activations import Activations
from qtool.formats.format import NodePlan
from qtool.formats.parameters import Parameters
from qtool.formats.trained import keep_trained_rounding
from qtool.formats.writer import GraphWriter
from qtool.graph.query import operand
from qtool.graph.shapes import forget_shapes
from qtool.ops.table import spec_of
from qtool.passes.empty_tensors import guard_attention, guard_softmax
from qtool.passes.fences import add_fences
from qtool.passes.shared_axes import hide_shared_names
from qtool.plan.types import Plan

_NODE_METADATA_IR = 10


def rewrite(model: ir.Model, plan: Plan, parameters: Parameters) -> ir.Model:
    copy = model.clone()
    _write_nodes(copy, plan, parameters)
    forget_shapes(copy, types_too=True)
    opsets = [onnx.helper.make_opsetid("", copy.opset_imports[""])]
    annotated = any(node.metadata_props for node in copy.graph.all_nodes())
    copy.ir_version = max(onnx.helper.find_min_ir_version_for(opsets), _NODE_METADATA_IR if annotated else 0)
    return copy


def _write_nodes(model: ir.Model, plan: Plan, parameters: Parameters) -> None:
    writer = GraphWriter(model, parameters, plan.unclamped)
    editor = writer.editor
    for name, node in writer.nodes.items():
        planned = plan.nodes[name]
        _connect_float_inputs(writer.activations, node, planned)
        guard_attention(editor, node)
        planned.format.write(writer, node, planned)
        for position, array in parameters.rescaled.get(name, {}).items():
            editor.set_input(node, position, editor.constant(array, f"{operand(node, position).name}_scaled"))
    keep_trained_rounding(writer, [node for name, node in writer.nodes.items() if not plan.nodes[name].int8])
    writer.activations.restore_outputs()
    for name, node in writer.nodes.items():
        if plan.nodes[name].int8 and node.graph is not None:
            guard_softmax(editor, node)
    hide_shared_names(editor)
    has_int8_layers = any(planned.int8 and planned.layer for planned in plan.nodes.values())
    add_fences(editor, {name: planned.int8 for name, planned in plan.nodes.items()}, has_int8_layers=has_int8_layers)


def _connect_float_inputs(activations: Activations, node: ir.Node, planned: NodePlan) -> None:
    for position, value in enumerate(node.inputs):
        if value is None or not activations.is_int8_only(value) or position in planned.reads:
            continue
        if spec_of(node).reads_shape:
            node.replace_input_with(position, activations.codes(value, node))
        elif not planned.format.quantizes_input:
            node.replace_input_with(position, activations.dequantized(value, node))
