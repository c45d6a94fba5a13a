"""A plan in the making: the steps so far, and which tensors they have put in 8 bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from qtool.config.schema import (
    FLOAT,
    Choices,
)
from qtool.graph.query import name_of
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Step
from qtool.rules.sharing import Groups, Span

MASKED = "a mask value such as -inf passes through it, and must not enter a range"
UNMEASURED = "the calibration has no range for it"


class Draft:
    def __init__(self, facts: Mapping[str, Facts], choices: Choices, spans: Mapping[str, Span]) -> None:
        self.facts, self.choices, self.spans, self.groups = facts, choices, spans, Groups(spans)
        self.steps: dict[str, Step] = {}
        self.born: set[str] = set()  # tensors that exist only in 8 bits
        self.asked: set[str] = set()  # float tensors that a layer quantizes for itself
        self.unclamped: set[str] = set()

    def step(self, facts: Facts, form: Form, rule: str, reason: str, **more: object) -> Step:
        fused = form in (Form.QDQ, Form.CLAMP, Form.LSTM) and facts.rule.kernels
        kernels = facts.rule.kernels if fused else (facts.node.op_type,)
        choice = self.choices.of(name_of(facts.node))
        if choice.reason and choice.path == rule:
            reason = choice.reason
        step = Step(form, rule, reason, kernels, choice, facts.family, facts.layer, joins=facts.rule.joins)
        return dataclasses.replace(step, **more) if more else step  # type: ignore[arg-type]

    def float_step(self, facts: Facts, rule: str, reason: str) -> Step:
        return self.step(facts, Form.FLOAT, rule, reason)

    def is_measured(self, tensors: Iterable[str]) -> bool:
        """Calibration follows the plan without guards, which can have left in float what this one would not."""
        return not self.spans or all(tensor in self.spans for tensor in tensors)

    def range_obstacle(self, tensors: list[str]) -> str:
        if not self.is_measured(tensors):
            return UNMEASURED
        spans = [self.groups.span(tensor) for tensor in tensors]
        if not all(span.reached for span in spans):
            return "no calibration feed reaches it"
        return MASKED if any(span.masked for span in spans) else ""

    def written(self, facts: Facts) -> str:
        """The tensor whose range the node's output takes: its own, or that of the Relu or Clip after it."""
        absorbs = facts.clamp is not None and self.choices.of(name_of(facts.clamp)).path != FLOAT
        return name_of(facts.clamp.outputs[0]) if facts.clamp and absorbs else facts.outputs[0]

    def write(self, facts: Facts, step: Step) -> None:
        """Give the node's outputs observers, where they have none yet."""
        if (written := self.written(facts)) != facts.outputs[0]:
            self.groups.observe(written, step.choice)
            self.groups.follow(facts.outputs[0], written)
            self.unclamped.add(facts.outputs[0])
        for output in facts.outputs:
            self.groups.observe(output, step.choice)
        self.born.update(facts.outputs)

    def is_quantized(self, tensor: str) -> bool:
        return tensor in self.born or tensor in self.asked
