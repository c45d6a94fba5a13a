"""SmoothQuant: where a tensor's channels can be evened out before it is quantized, and what can scale them for free."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qtool.formats.format import NodePlan
from qtool.graph.query import name_of, operand, rank_of
from qtool.numerics.rotation import block_for
from qtool.ops.layer import Layer
from qtool.ops.patterns.gains import before_relu, normalization_of
from qtool.plan.equalization import owns_weights
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan, Smoothing


def scalable_inputs(info: Mapping[str, NodeInfo]) -> dict[str, list[str]]:
    """Return each tensor with its layers, if they agree on its channel axis and no convolution shares a weight."""
    readers = defaultdict(list)
    for name, known in info.items():
        if known.layer and known.layer.input:
            readers[known.layer.input].append(name)

    def suits(names: list[str]) -> bool:
        axes = {_layer(info[name]).channel_axis for name in names}
        return len(axes) == 1 and (axes == {-1} or all(owns_weights(info[name]) for name in names))

    return {tensor: names for tensor, names in readers.items() if suits(names)}


def plan_gains(info: Mapping[str, NodeInfo], plan: Plan, is_alone: Callable[[str], bool]) -> dict[str, Smoothing]:
    """Plan the smoothing of the float tensors that only layers take in 8 bits."""
    nodes = plan.nodes
    producers = {
        planned.layer.output: name for name, planned in nodes.items() if planned.layer and _can_smooth(planned)
    }
    taken = {tensor for planned in nodes.values() for tensor in planned.writes}
    taken.update(tensor for group in plan.equalized() for tensor in group.tensors)
    gains = {}
    for tensor, names in scalable_inputs(info).items():
        value, axis = operand(info[names[0]].node, 0), _layer(info[names[0]]).channel_axis
        readers = [nodes[name] for name in names if _can_smooth(nodes[name])]
        requested = [
            planned.choice.smoothing for planned in readers if isinstance(planned.choice.smoothing, float | int)
        ]
        borrowed = any(nodes[name_of(node)].reads for node in value.consumers() if node.name not in names)
        in_int8 = [nodes[name] for name in names if nodes[name].int8]
        block = _rotation_block(value, in_int8)
        if not (any(requested) or block) or tensor in taken or borrowed or not is_alone(tensor):
            continue
        producer = producers.get(name_of(before_relu(value)))
        if producer and not (_layer(info[producer]).channel_axis == axis and owns_weights(info[producer])):
            producer = None
        free = len(value.uses()) == len(readers) and not value.is_graph_output()
        free &= name_of(before_relu(value)) not in taken
        if not producer and axis == -1 and (norm := normalization_of(value)):
            producer = name_of(norm)
        gains[tensor] = Smoothing(max(requested, default=0), producer if free and any(requested) else None, block)
    return gains


def _rotation_block(value: ir.Value, readers: list[NodePlan]) -> int:
    """Return the block in which to rotate a tensor, if all its int8 readers ask for that and find its range anew."""
    rotate = all(planned.choice.rotation is True and planned.format.quantizes_input for planned in readers)
    layer, form = (
        (readers[0].layer, readers[0].weight_format) if readers and rotate and rank_of(value) else (None, None)
    )
    return (
        block_for(layer.weights[0].layout.depth, form.rotation[0]) if layer and form and layer.channel_axis == -1 else 0
    )


def _layer(info: NodeInfo) -> Layer:
    if info.layer is None:
        raise LookupError(f"{info.node.name} is not a layer")
    return info.layer


def _can_smooth(planned: NodePlan) -> bool:
    return planned.weight_format is not None and planned.weight_format.smooths
