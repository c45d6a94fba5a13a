"""Sending each node down its path. The code here knows paths; which operator takes which is in the table."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from qtool.config.schema import (
    FILL,
    FLOAT,
    LSTM_FAMILY,
    NO_OBSERVER,
    OBSERVE,
    PROPAGATE,
    SHARE,
    WRAPPER_FAMILY,
    Choices,
)
from qtool.graph.query import name_of, op_of, producer
from qtool.rules.facts import Facts, fill_of
from qtool.rules.families import WRAPPED_OPS
from qtool.rules.gains import plan_gains
from qtool.rules.layers import worth_storing
from qtool.rules.plan import Form, Plan, Step
from qtool.rules.sharing import MIN_JOINED_CODES, MIN_SHARED_CODES, Groups, Span, codes_left, is_mask

_MASKED = "a mask value such as -inf passes through it, and must not enter a range"


def make_plan(facts: Mapping[str, Facts], choices: Choices, spans: Mapping[str, Span] | None = None) -> Plan:
    """Without `spans`, the range guards let everything pass."""
    return _Planner(facts, choices, spans or {}).plan()


class _Planner:
    def __init__(self, facts: Mapping[str, Facts], choices: Choices, spans: Mapping[str, Span]) -> None:
        self.facts, self.choices, self.groups = facts, choices, Groups(spans)
        self.steps: dict[str, Step] = {}
        self.born: set[str] = set()  # tensors that exist only in 8 bits
        self.asked: set[str] = set()  # float tensors that a layer quantizes for itself
        self.unclamped: set[str] = set()

    def plan(self) -> Plan:
        # Layers come first: whether another node finds its inputs quantized depends on them, wherever they stand.
        for name, facts in self.facts.items():
            if facts.layer:
                self.steps[name] = self._layer(facts)
        for name, facts in self.facts.items():
            if name not in self.steps:
                self.steps[name] = self._other(facts)
            elif self.steps[name].layer:
                self._observe_layer(name, facts)
        self._share_between_steps()
        self._note_fills()
        steps = {name: self.steps[name] for name in self.facts}
        gains = plan_gains(self.facts, steps, self.groups.is_alone)
        return Plan(steps, self.groups.observers(), gains, frozenset(self.unclamped))

    def _step(self, facts: Facts, form: Form, rule: str, reason: str, **more: object) -> Step:
        fused = form in (Form.QDQ, Form.CLAMP, Form.LSTM) and facts.rule.kernels
        kernels = facts.rule.kernels if fused else (facts.node.op_type,)
        choice = self.choices.of(name_of(facts.node))
        if choice.reason and choice.path == rule:
            reason = choice.reason
        step = Step(form, rule, reason, kernels, choice, facts.family, facts.layer, joins=facts.rule.joins)
        return dataclasses.replace(step, **more) if more else step  # type: ignore[arg-type]

    def _float(self, facts: Facts, rule: str, reason: str) -> Step:
        return self._step(facts, Form.FLOAT, rule, reason)

    def _range_obstacle(self, tensors: list[str]) -> str:
        spans = [self.groups.span(tensor) for tensor in tensors]
        if not all(span.reached for span in spans):
            return "no calibration feed reaches it"
        return _MASKED if any(span.masked for span in spans) else ""

    def _layer(self, facts: Facts) -> Step:
        layer, rule, choice = facts.layer, facts.rule, self.choices.of(name_of(facts.node))
        assert layer
        in_lstm = facts.family == LSTM_FAMILY or choice.path == NO_OBSERVER
        path = NO_OBSERVER if in_lstm or rule.path == NO_OBSERVER else OBSERVE

        def stays_float(path: str, reason: str, store: bool) -> Step:
            step = self._float(facts, path, reason)
            if store and worth_storing(layer):
                form = Form.TABLE if rule.layout == "table" else Form.STORED
                return dataclasses.replace(step, form=form, reason=f"{step.reason}; its weights are stored in 8 bits")
            return step

        # A layer that the user or the search sent to float keeps its weights as they are, unless told otherwise.
        own = self.choices.nodes.get(name_of(facts.node))
        store = not own or own.store is not False
        if choice.path == FLOAT:
            return stays_float(FLOAT, "", bool(own and own.store is True))
        if facts.obstacle:
            return stays_float(FLOAT, facts.obstacle, store)
        if rule.layout == "table":
            if not worth_storing(layer):
                return self._float(facts, FLOAT, "its table is too small to gain from 8 bits")
            return self._step(facts, Form.TABLE, OBSERVE, "looks up rows of an int8 table, each with its own scale")
        if not rule.kernels:
            return stays_float(path, f"there is no int8 kernel for {op_of(facts.node)} in this rule table", store)
        if rule.layout == "recurrent":
            return self._step(facts, Form.LSTM, path, "an LSTM has no observer: its kernel finds ranges at run time")
        tensors = [layer.input] if rule.float_output else [layer.input, self._written(facts)]
        if obstacle := self._range_obstacle(tensors):
            return stays_float(path, obstacle, choice.store is True)
        what = "a gate product of an LSTM" if in_lstm else "a layer with weights"
        if choice.ranges == "dynamic" and rule.float_output:
            kernels = "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger"
            return self._step(
                facts, Form.DYNAMIC, path, f"{what}; its input's range is found at run time", kernels=kernels
            )
        if not isinstance(choice.smoothing, float | int) or not choice.smoothing:
            self.asked.add(layer.input)
        if rule.float_output:
            return self._step(facts, Form.QDQ, path, f"{what}: its input is observed, its output is float", reads=(0,))
        reason = f"{what}: its input and output are observed"
        return self._step(facts, Form.QDQ, path, reason, reads=(0,), writes=facts.outputs)

    def _observe_layer(self, name: str, facts: Facts) -> None:
        step, layer = self.steps[name], facts.layer
        assert layer
        if step.reads:
            self.groups.observe(layer.input, step.choice)
        if step.writes:
            self._write(facts, step)
        if step.int8 and layer.bias and layer.bias[0] != name:
            add = self.facts[layer.bias[0]]
            self.steps[layer.bias[0]] = self._step(add, Form.OPERAND, step.rule, "the bias of an int8 product")

    def _written(self, facts: Facts) -> str:
        """The tensor whose range the node's output takes: its own, or that of the Relu or Clip after it."""
        absorbs = facts.clamp is not None and self.choices.of(name_of(facts.clamp)).path != FLOAT
        return name_of(facts.clamp.outputs[0]) if facts.clamp and absorbs else facts.outputs[0]

    def _write(self, facts: Facts, step: Step) -> None:
        """Give the node's outputs observers, where they have none yet."""
        if (written := self._written(facts)) != facts.outputs[0]:
            self.groups.observe(written, step.choice)
            self.groups.follow(facts.outputs[0], written)
            self.unclamped.add(facts.outputs[0])
        for output in facts.outputs:
            self.groups.observe(output, step.choice)
        self.born.update(facts.outputs)

    def _other(self, facts: Facts) -> Step:
        rule, inputs = facts.rule, list(facts.activations.values())
        choice = self.choices.of(name_of(facts.node))
        if rule.clamps and inputs and inputs[0] in self.unclamped:
            self.born.update(facts.outputs)
            reason = "observed together with the node before it"
            return self._step(facts, Form.CLAMP, SHARE, reason, reads=(0,), writes=facts.outputs)
        if choice.path == FLOAT or facts.obstacle:
            return self._float(facts, FLOAT, facts.obstacle)
        if choice.path == NO_OBSERVER or (facts.family == LSTM_FAMILY and not choice.path):
            return self._float(facts, NO_OBSERVER, "an LSTM adds no observer: its gates and its state stay float")
        path = choice.path or rule.path
        with_scalar = len(inputs) == 1 and len(facts.constants) == 1 and facts.constants[0].scalar
        if path == PROPAGATE and with_scalar:
            path = rule.with_scalar
        wrapped = facts.family == WRAPPER_FAMILY and op_of(facts.node) in WRAPPED_OPS and not with_scalar
        requested = choice.path == OBSERVE or (wrapped and not choice.path)
        if path == OBSERVE and not requested and (choice.ranges == "dynamic" or _in_attention(facts.node)):
            return self._float(facts, OBSERVE, "has no weights, and loses more in 8 bits than it gains")
        if not inputs:
            return self._float(facts, path, "it has no activation among its inputs")
        requested |= path == OBSERVE
        if requested and self.choices.common.ranges == "dynamic" and not choice.path:
            return self._float(facts, path, "ranges are found at run time, which only products and LSTMs can do")
        if not requested and not (self.born.intersection(inputs) and all(map(self._is_quantized, inputs))):
            reason = "its input is float" if len(inputs) == 1 else "not all of its inputs are quantized"
            return self._float(facts, path, reason)
        if obstacle := self._range_obstacle(inputs):
            return self._float(facts, path, obstacle)
        if path == OBSERVE:
            path = rule.path if rule.path in (SHARE, FILL) else PROPAGATE
        step = self._shared(facts, path) if path in (SHARE, FILL) else self._own_range(facts)
        if step.int8 and requested:
            reason = "the operation of a functional wrapper, observed once" if wrapped else "its inputs are observed"
            step = dataclasses.replace(step, rule=NO_OBSERVER if wrapped else OBSERVE, reason=choice.reason or reason)
        return step

    def _is_quantized(self, tensor: str) -> bool:
        return tensor in self.born or tensor in self.asked

    def _quantized(self, facts: Facts, form: Form, path: str, reason: str, float_output: bool = False) -> Step:
        constants = tuple(operand.position for operand in facts.constants)
        writes = () if float_output else facts.outputs
        step = self._step(facts, form, path, reason, reads=tuple(facts.activations), constants=constants, writes=writes)
        for tensor in facts.activations.values():
            self.groups.observe(tensor, step.choice)
        self.born.update(writes)
        return step

    def _own_range(self, facts: Facts, reason: str = "all its inputs are quantized; it has its own range") -> Step:
        spans = [self.groups.span(tensor) for tensor in facts.activations.values()]
        if any(is_mask(value, spans[0]) for c in facts.constants for value in (c.low, c.high) if spans[0].width):
            return self._float(facts, PROPAGATE, _MASKED)
        if facts.rule.float_output:
            return self._quantized(facts, Form.QDQ, PROPAGATE, "all its inputs are quantized", float_output=True)
        if obstacle := self._range_obstacle([self._written(facts)]):
            return self._float(facts, PROPAGATE, obstacle)
        output = self.groups.span(self._written(facts))
        if facts.rule.joins and len(spans) == 1 and facts.constants and all(c.low == c.high for c in facts.constants):
            return self._shared(facts, FILL)
        if facts.rule.joins and any(codes_left(span.width, output) < MIN_JOINED_CODES for span in spans):
            return self._float(facts, PROPAGATE, "one range for all its inputs would leave one of them a few codes")
        if facts.constants and codes_left(output.high - output.low, output) < MIN_SHARED_CODES:
            return self._float(facts, PROPAGATE, "its output lies far from zero, and would be left a few codes")
        if facts.rule.max_narrowing and spans[0].width > facts.rule.max_narrowing * output.width:
            return self._float(facts, PROPAGATE, "its output is too small beside its input for the int8 kernel")
        step = self._quantized(facts, Form.QDQ, PROPAGATE, reason)
        self._write(facts, step)
        return step

    def _shared(self, facts: Facts, path: str) -> Step:
        inputs, rule = list(facts.activations.values()), facts.rule
        choice = self.choices.of(name_of(facts.node))
        if rule.path == PROPAGATE and not rule.joins:  # computes new values, as an Add with a scalar does
            tensors = [*inputs, self._written(facts)]
            if self._range_obstacle(tensors) or not self.groups.can_share(tensors):
                return self._own_range(
                    facts, "sharing would leave its input or output a few codes; it has its own range"
                )
            self.groups.share(tensors, choice)
            step = self._quantized(facts, Form.QDQ, path, "shares its input's observer, over a range that covers both")
            self._write(facts, step)
            return step
        span = self.groups.span(inputs[0])
        values = [value for operand in facts.constants for value in (operand.low, operand.high)]
        masks = [value for value in values if is_mask(value, span)]
        if not all(self._is_discarded(facts.node, value) for value in masks):
            return self._float(facts, path, _MASKED)
        fills = [value for value in values if not is_mask(value, span)]
        if (len(inputs) > 1 or fills) and not self.groups.can_share(inputs, fills):
            return self._float(facts, path, "one range for its values and its fill would leave the values a few codes")
        self.groups.share(inputs, choice, fills)
        for output in facts.outputs:
            self.groups.include(output, inputs[0])
        if masks:
            self.groups.saturate(facts.outputs)
        form = Form.CLAMP if rule.clamps else Form.DIRECT if facts.direct else Form.QDQ
        reason = (
            "fills the codes, on its input's scale and zero point" if path == FILL else "shares its input's observer"
        )
        return self._quantized(facts, form, path, reason + ("; the mask value saturates" if masks else ""))

    def _is_discarded(self, node: ir.Node, mask: float) -> bool:
        """Whether a saturated mask does what the real one would: every reader drops the values at that end."""
        end = "low" if mask < 0 else "high"
        output = node.outputs[0]
        readers = [self.facts[name_of(reader)] for reader in output.consumers()]
        return not output.is_graph_output() and all(reader.rule.discards == end for reader in readers)

    def _share_between_steps(self) -> None:
        """The steps of an unrolled LSTM are calls of one layer, which has one observer."""
        inputs = defaultdict(list)
        for step in self.steps.values():
            if step.family == LSTM_FAMILY and step.layer and step.reads:
                inputs[step.layer.weights[0].name].append(step)
        for first, *others in inputs.values():
            for step in others:
                assert first.layer and step.layer
                if self.groups.can_share(pair := [first.layer.input, step.layer.input]):
                    self.groups.share(pair, first.choice)

    def _note_fills(self) -> None:
        for name, facts in self.facts.items():
            if facts.outputs and fill_of(output := facts.node.outputs[0]) is not None and not output.is_graph_output():
                steps = [(self.steps[name_of(reader)], index) for reader, index in output.uses()]
                if all(index in step.constants for step, index in steps):
                    reason = "makes codes, on the scale and zero point of the node that reads it"
                    self.steps[name] = self._step(facts, Form.OPERAND, FILL, reason)


def _in_attention(product: ir.Node) -> bool:
    """Whether a product of two activations makes or applies the scores of a Softmax."""
    between = ("Add", "Mul", "Div", "Sub", "Where", "Reshape", "Cast", "Transpose", "Flatten", "Tanh", "Max")
    before, after = [product.inputs[0]], list(product.successors())
    for _ in range(8):
        if any(producer(value, "Softmax") for value in before) or any(op_of(node) == "Softmax" for node in after):
            return True
        before = [source for value in before if (node := producer(value, *between)) for source in node.inputs][:16]
        after = [reader for node in after if op_of(node) in between for reader in node.successors()][:16]
    return False
