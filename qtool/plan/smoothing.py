"""Where a tensor's channels can be evened out before it is quantized, and what can do the scaling for free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, op_of, operand, producer, rank_of, sole_reader
from qtool.plan.equalization import owns_weights
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Form, Layer, NodePlan, Plan, Smoothing


def scalable_inputs(info: Mapping[str, NodeInfo]) -> dict[str, list[str]]:
    """Each tensor that layers read, with those layers, if they agree on its channels and own their weights."""
    readers = defaultdict(list)
    for name, known in info.items():
        if known.layer and known.layer.input:
            readers[known.layer.input].append(name)

    def suits(names: list[str]) -> bool:
        axes = {_layer(info[name]).channel_axis for name in names}
        return len(axes) == 1 and all(owns_weights(info[name]) for name in names)

    return {tensor: names for tensor, names in readers.items() if suits(names)}


def plan_gains(info: Mapping[str, NodeInfo], plan: Plan, is_alone: Callable[[str], bool]) -> dict[str, Smoothing]:
    """The smoothing of float tensors that only layers take in 8 bits."""
    nodes = plan.nodes
    makers = {planned.layer.output: name for name, planned in nodes.items() if planned.layer and _multiplies(planned)}
    taken = {tensor for planned in nodes.values() for tensor in planned.writes}
    taken.update(tensor for group in plan.equalized() for tensor in group.tensors)
    gains = {}
    for tensor, names in scalable_inputs(info).items():
        value, axis = operand(info[names[0]].node, 0), _layer(info[names[0]]).channel_axis
        readers = [nodes[name] for name in names if _multiplies(nodes[name])]
        requested = [
            planned.choice.smoothing for planned in readers if isinstance(planned.choice.smoothing, float | int)
        ]
        borrowed = any(nodes[name_of(node)].reads for node in value.consumers() if node.name not in names)
        if not any(requested) or tensor in taken or borrowed or not is_alone(tensor):
            continue
        maker = makers.get(name_of(_before_relu(value)))
        if maker and not (_layer(info[maker]).channel_axis == axis and owns_weights(info[maker])):
            maker = None
        free = len(value.uses()) == len(readers) and not value.is_graph_output()
        free &= name_of(_before_relu(value)) not in taken
        gains[tensor] = Smoothing(max(requested), (maker or _normalization(value, axis)) if free else None)
    return gains


def _layer(info: NodeInfo) -> Layer:
    if info.layer is None:
        raise LookupError(f"{info.node.name} is not a layer")
    return info.layer


def _multiplies(planned: NodePlan) -> bool:
    return planned.form in (Form.QDQ, Form.DYNAMIC)


def _before_relu(value: ir.Value) -> ir.Value:
    """A positive gain passes through a Relu unchanged."""
    relu = producer(value, "Relu")
    return operand(relu, 0) if relu and sole_reader(operand(relu, 0)) else value


def _normalization(value: ir.Value, axis: int) -> str | None:
    node = value.producer()
    if node is None or op_of(node) != "LayerNormalization" or axis != -1 or attribute(node, "axis", -1) != -1:
        return None
    parameters = [given for position in (1, 2) if (given := input_at(node, position)) is not None]
    return name_of(node) if all(is_constant(given) and rank_of(given) == 1 for given in parameters) else None
