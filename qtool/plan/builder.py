"""A plan in the making: the nodes planned so far, and which tensors they have put in 8 bits."""

from collections.abc import Iterable, Mapping
from typing import Any

from qtool.config.schema import (
    FLOAT,
    Choices,
)
from qtool.formats.format import Format, NodePlan
from qtool.formats.operators import UNCHANGED
from qtool.graph.query import name_of
from qtool.plan.node_info import NodeInfo
from qtool.plan.sharing import SharedRanges, ValueRange

MASKED = "a mask value such as -inf passes through it, and must not enter a range"
UNMEASURED = "the calibration has no range for it"


class PlanBuilder:
    def __init__(self, info: Mapping[str, NodeInfo], choices: Choices, spans: Mapping[str, ValueRange]) -> None:
        self.info, self.choices, self.spans, self.groups = info, choices, spans, SharedRanges(spans)
        self.nodes: dict[str, NodePlan] = {}
        self.int8_only: set[str] = set()  # tensors that exist only in 8 bits
        self.layer_inputs: set[str] = set()  # float tensors that a layer quantizes for itself
        self.unclamped: set[str] = set()

    def planned(self, info: NodeInfo, form: Format, rule: str, reason: str, **more: Any) -> NodePlan:
        choice, kernels = self.choices.of(name_of(info.node)), form.kernels(info.rule, info.node.op_type)
        if choice.reason and (choice.path == rule or (choice.noise_percent is not None and not choice.path)):
            reason = choice.reason
        return NodePlan(form, rule, reason, kernels, choice, info.family, info.layer, joins=info.rule.joins, **more)

    def in_float(self, info: NodeInfo, rule: str, reason: str) -> NodePlan:
        return self.planned(info, UNCHANGED, rule, reason)

    def is_measured(self, tensors: Iterable[str]) -> bool:
        """Return whether calibration saw the tensors. It follows a plan without range guards, which can differ."""
        return not self.spans or all(tensor in self.spans for tensor in tensors)

    def range_obstacle(self, tensors: list[str]) -> str:
        if not self.is_measured(tensors):
            return UNMEASURED
        spans = [self.groups.span(tensor) for tensor in tensors]
        if not all(span.reached for span in spans):
            return "no calibration feed reaches it"
        return MASKED if any(span.masked for span in spans) else ""

    def written(self, info: NodeInfo) -> str:
        """Return the tensor whose range the node's output takes: itself, or the output of its Relu or Clip."""
        absorbs = info.clamp is not None and self.choices.of(name_of(info.clamp)).path != FLOAT
        return name_of(info.clamp.outputs[0]) if info.clamp and absorbs else info.outputs[0]

    def write(self, info: NodeInfo, planned: NodePlan) -> None:
        """Give the node's outputs observers, where they have none yet."""
        if (written := self.written(info)) != info.outputs[0]:
            self.groups.observe(written, planned.choice)
            self.groups.follow(info.outputs[0], written)
            self.unclamped.add(info.outputs[0])
        for output in info.outputs:
            self.groups.observe(output, planned.choice)
        self.int8_only.update(info.outputs)

    def is_quantized(self, tensor: str) -> bool:
        return tensor in self.int8_only or tensor in self.layer_inputs
