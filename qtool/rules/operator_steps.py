"""The steps of the nodes without weights, which propagate, share or fill if their inputs are quantized."""

from __future__ import annotations

import dataclasses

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
)
from qtool.graph.query import name_of, op_of, producer
from qtool.rules.draft import MASKED, UNMEASURED, Draft
from qtool.rules.facts import Facts, fill_of
from qtool.rules.families import WRAPPED_OPS
from qtool.rules.plan import Form, Step
from qtool.rules.sharing import MIN_JOINED_CODES, MIN_SHARED_CODES, Span, codes_left, is_mask


def operator_step(draft: Draft, facts: Facts) -> Step:
    rule, inputs = facts.rule, list(facts.activations.values())
    choice = draft.choices.of(name_of(facts.node))
    if rule.clamps and inputs and inputs[0] in draft.unclamped:
        draft.born.update(facts.outputs)
        reason = "observed together with the node before it"
        return draft.step(facts, Form.CLAMP, SHARE, reason, reads=(0,), writes=facts.outputs)
    in_lstm = choice.path == NO_OBSERVER or (facts.family == LSTM_FAMILY and not choice.path)
    # Inside an LSTM, only a layer or integer arithmetic has a better reason to give.
    if choice.path == FLOAT or (facts.obstacle and not (in_lstm and facts.outputs and not rule.weights)):
        return draft.float_step(facts, FLOAT, facts.obstacle)
    if in_lstm:
        return draft.float_step(facts, NO_OBSERVER, "an LSTM adds no observer: its gates and its state stay float")
    path = choice.path or rule.path
    with_scalar = len(inputs) == 1 and len(facts.constants) == 1 and facts.constants[0].scalar
    if path == PROPAGATE and with_scalar:
        path = rule.with_scalar
    wrapped = facts.family == WRAPPER_FAMILY and op_of(facts.node) in WRAPPED_OPS and not with_scalar
    requested = choice.path == OBSERVE or (wrapped and not choice.path)
    if path == OBSERVE and not requested and (choice.ranges == "dynamic" or _in_attention(facts.node)):
        return draft.float_step(facts, OBSERVE, "has no weights, and loses more in 8 bits than it gains")
    if not inputs:
        return draft.float_step(facts, path, "it has no activation among its inputs")
    requested |= path == OBSERVE
    if requested and draft.choices.common.ranges == "dynamic" and not choice.path:
        return draft.float_step(facts, path, "ranges are found at run time, which only products and LSTMs can do")
    if not requested and not (draft.born.intersection(inputs) and all(map(draft.is_quantized, inputs))):
        reason = "its input is float" if len(inputs) == 1 else "not all of its inputs are quantized"
        return draft.float_step(facts, path, reason)
    if obstacle := draft.range_obstacle(inputs):
        return draft.float_step(facts, path, obstacle)
    if path in (OBSERVE, PROPAGATE):  # an operator that only moves codes cannot give them another range
        path = rule.path if rule.path in (SHARE, FILL) else PROPAGATE
    step = _shared(draft, facts, path) if path in (SHARE, FILL) else _own_range(draft, facts)
    if step.int8 and requested:
        reason = "the operation of a functional wrapper, observed once" if wrapped else "its inputs are observed"
        step = dataclasses.replace(step, rule=NO_OBSERVER if wrapped else OBSERVE, reason=choice.reason or reason)
    return step


def _quantized(draft: Draft, facts: Facts, form: Form, path: str, reason: str, float_output: bool = False) -> Step:
    constants = tuple(operand.position for operand in facts.constants)
    writes = () if float_output else facts.outputs
    step = draft.step(facts, form, path, reason, reads=tuple(facts.activations), constants=constants, writes=writes)
    for tensor in facts.activations.values():
        draft.groups.observe(tensor, step.choice)
    draft.born.update(writes)
    return step


def _own_range(draft: Draft, facts: Facts, reason: str = "all its inputs are quantized; it has its own range") -> Step:
    spans = [draft.groups.span(tensor) for tensor in facts.activations.values()]
    if any(is_mask(value, spans[0]) for c in facts.constants for value in (c.low, c.high) if spans[0].width):
        return draft.float_step(facts, PROPAGATE, MASKED)
    if facts.rule.float_output:
        return _quantized(draft, facts, Form.QDQ, PROPAGATE, "all its inputs are quantized", float_output=True)
    if obstacle := draft.range_obstacle([draft.written(facts)]):
        return draft.float_step(facts, PROPAGATE, obstacle)
    output = draft.groups.span(draft.written(facts))
    if facts.rule.joins and len(spans) == 1 and facts.constants and all(c.low == c.high for c in facts.constants):
        return _shared(draft, facts, FILL)
    parts = [*spans, *(Span(c.low, c.high) for c in facts.constants if c.low != c.high)]
    if facts.rule.joins and any(codes_left(part.width, output) < MIN_JOINED_CODES for part in parts):
        return draft.float_step(facts, PROPAGATE, "one range for all its inputs would leave one of them a few codes")
    if facts.constants and codes_left(output.high - output.low, output) < MIN_SHARED_CODES:
        return draft.float_step(facts, PROPAGATE, "its output lies far from zero, and would be left a few codes")
    if facts.rule.max_narrowing and spans[0].width > facts.rule.max_narrowing * output.width:
        return draft.float_step(facts, PROPAGATE, "its output is too small beside its input for the int8 kernel")
    step = _quantized(draft, facts, Form.QDQ, PROPAGATE, reason)
    draft.write(facts, step)
    return step


def _shared(draft: Draft, facts: Facts, path: str) -> Step:
    inputs, rule = list(facts.activations.values()), facts.rule
    choice = draft.choices.of(name_of(facts.node))
    if rule.path in (OBSERVE, PROPAGATE) and not rule.joins:  # computes new values, as an Add with a scalar does
        tensors = [*inputs, draft.written(facts)]
        if draft.range_obstacle(tensors) or not draft.groups.can_share(tensors):
            return _own_range(draft, facts, "sharing would leave its input or output a few codes; it has its own range")
        draft.groups.share(tensors, choice)
        step = _quantized(draft, facts, Form.QDQ, path, "shares its input's observer, over a range that covers both")
        draft.write(facts, step)
        return step
    if not draft.is_measured(facts.outputs):
        return draft.float_step(facts, path, UNMEASURED)
    span = draft.groups.span(inputs[0])
    values = [value for operand in facts.constants for value in (operand.low, operand.high)]
    masks = [value for value in values if is_mask(value, span)]
    if not all(_is_discarded(draft, facts.node, value) for value in masks):
        return draft.float_step(facts, path, MASKED)
    fills = [value for value in values if not is_mask(value, span)]
    if (len(inputs) > 1 or fills) and not draft.groups.can_share(inputs, fills):
        return draft.float_step(facts, path, "one range for its values and its fill would leave the values a few codes")
    draft.groups.share(inputs, choice, fills)
    for output in facts.outputs:
        draft.groups.include(output, inputs[0])
    if masks:
        draft.groups.saturate(facts.outputs)
    form = Form.CLAMP if rule.clamps else Form.DIRECT if facts.direct else Form.QDQ
    reason = "fills the codes, on its input's scale and zero point" if path == FILL else "shares its input's observer"
    return _quantized(draft, facts, form, path, reason + ("; the mask value saturates" if masks else ""))


def _is_discarded(draft: Draft, node: ir.Node, mask: float) -> bool:
    """Whether a saturated mask does what the real one would: every reader drops the values at that end."""
    end = "low" if mask < 0 else "high"
    output = node.outputs[0]
    readers = [draft.facts[name_of(reader)] for reader in output.consumers()]
    if output.is_graph_output() or any(reader.rule.discards != end for reader in readers):
        return False
    # A window or a row that is masked throughout has nothing else to give.
    return not any(draft.groups.span(tensor).masked for reader in readers for tensor in reader.outputs)


def note_fills(draft: Draft) -> None:
    for name, facts in draft.facts.items():
        if facts.outputs and fill_of(output := facts.node.outputs[0]) is not None and not output.is_graph_output():
            steps = [(draft.steps[name_of(reader)], index) for reader, index in output.uses()]
            if all(index in step.constants for step, index in steps):
                reason = "makes codes, on the scale and zero point of the node that reads it"
                draft.steps[name] = draft.step(facts, Form.OPERAND, FILL, reason)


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
