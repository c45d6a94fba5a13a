"""Cross-layer equalization: tensors whose channels can be scaled alike, with convolutions at every end.

A residual stream is such a group. Scaling it evens out its channels at no cost in time, and is exact in float.
"""

from collections.abc import Mapping

import onnx_ir as ir

from qtool.graph.query import name_of, operand
from qtool.ops.channels import follow_channels
from qtool.ops.patterns.gains import carries_gains
from qtool.ops.table import spec_of
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import EqualizationGroup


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
    """Return whether the node is a convolution whose weights may be rescaled."""
    layer = info.layer
    return (
        layer is not None and bool(layer.input) and layer.channel_axis == 1 and not layer.trained and owns_weights(info)
    )


def _follow(start: ir.Value, info: Mapping[str, NodeInfo], seen: set[ir.Value]) -> EqualizationGroup | None:
    group = follow_channels(start, carries_gains)
    seen.update(group.values)
    producers = [name_of(source) for value in group.origins if (source := value.producer())]
    readers = list(dict.fromkeys(name_of(node) for node, _ in group.ends if not spec_of(node).reads_shape))
    closed = len(producers) == len(group.origins) and not group.leaves_graph
    if not closed or not readers or not all(_is_convolution(info[name]) for name in (*producers, *readers)):
        return None
    layouts = {name: layer.weights[0].layout for name in (*producers, *readers) if (layer := info[name].layer)}
    widths = {(len(layouts[name].shape), layouts[name].shape[0]) for name in producers}
    widths |= {(len(layouts[name].shape), layouts[name].shape[1] * layouts[name].groups) for name in readers}
    tensors = tuple(map(name_of, group.values))
    return EqualizationGroup(tensors, tuple(producers), tuple(readers)) if len(widths) == 1 else None
