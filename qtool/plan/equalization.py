"""Finding strands: tensors whose channels can all be scaled alike, with convolutions at every end to absorb that.

A residual stream is one. Scaling it evens out its channels at no cost in time, and is exact in float.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from qtool.graph.query import attribute, is_constant, name_of, op_of, operand, producer, shape_of
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import EqualizationGroup

# f(g * x) = g * f(x) for these, for any positive gain per channel.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity")


def find_equalization_groups(info: Mapping[str, NodeInfo]) -> tuple[EqualizationGroup, ...]:
    seen: set[ir.Value] = set()
    equalizable = []
    for known in info.values():
        if _is_convolution(known) and known.node.outputs[0] not in seen:
            equalizable.append(_follow(known.node.outputs[0], info, seen))
    return tuple(group for group in equalizable if group)


def owns_weights(info: NodeInfo) -> bool:
    return info.layer is not None and len(operand(info.node, info.layer.weights[0].position).uses()) == 1


def _is_convolution(info: NodeInfo) -> bool:
    return info.layer is not None and bool(info.layer.input) and info.layer.channel_axis == 1 and owns_weights(info)


def _carried(node: ir.Node) -> list[ir.Value]:
    """The inputs whose gains come out of the node unchanged."""
    op, inputs = op_of(node), [value for value in node.inputs if value is not None]
    if op in _HOMOGENEOUS and len(node.outputs) == 1:
        return inputs
    if op == "Resize" and (shape_of(inputs[0]) or (0, 0))[1:2] == (shape_of(node.outputs[0]) or (1, 1))[1:2] != (None,):
        return inputs[:1] if attribute(node, "extrapolation_value", 0) == 0 else []
    if op == "Add" and not any(map(is_constant, inputs)):
        return inputs
    gated = [value for value in inputs if not producer(value, "Sigmoid", "HardSigmoid")]
    return gated if op == "Mul" and len(gated) == 1 else []


def _follow(start: ir.Value, info: Mapping[str, NodeInfo], seen: set[ir.Value]) -> EqualizationGroup | None:
    values: dict[ir.Value, None] = {}
    makers, readers, pending, closed = [], [], [start], True
    while pending:
        if (value := pending.pop()) in values:
            continue
        values[value] = None
        source = value.producer()
        if source is not None and _is_convolution(info[name_of(source)]):
            makers.append(name_of(source))
        elif source is not None and (carried := _carried(source)):
            pending += carried
        else:
            closed = False
        closed &= not value.is_graph_output()
        for reader in value.consumers():
            if _is_convolution(info[name_of(reader)]):
                readers.append(name_of(reader))
            elif value in _carried(reader):
                pending.append(reader.outputs[0])
            else:
                closed &= op_of(reader) == "Shape"
    seen.update(values)
    shapes = {(len(shape), shape[:1]) for name in makers if (shape := shape_of(info[name].node.inputs[1]))}
    widths = {layer.weights[0].layout for name in readers if (layer := info[name].layer)}
    shapes |= {(len(layout.shape), (layout.shape[1] * layout.groups,)) for layout in widths}
    if not closed or not readers or len(shapes) != 1:
        return None
    return EqualizationGroup(tuple(map(name_of, values)), tuple(makers), tuple(readers))
