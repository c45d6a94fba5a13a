"""The steps of the nodes with weights, which ask for quantized inputs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from qtool.config.schema import (
    FLOAT,
    LSTM_FAMILY,
    NO_OBSERVER,
    OBSERVE,
)
from qtool.graph.query import name_of, op_of
from qtool.rules.draft import Draft
from qtool.rules.facts import Facts
from qtool.rules.layers import worth_storing
from qtool.rules.plan import Form, Step


def layer_step(draft: Draft, facts: Facts) -> Step:
    layer, rule, choice = facts.layer, facts.rule, draft.choices.of(name_of(facts.node))
    assert layer
    in_lstm = facts.family == LSTM_FAMILY or choice.path == NO_OBSERVER
    path = NO_OBSERVER if in_lstm or rule.path == NO_OBSERVER else OBSERVE

    def stays_float(path: str, reason: str, store: bool) -> Step:
        step = draft.float_step(facts, path, reason)
        if store and worth_storing(layer):
            form = Form.TABLE if rule.layout == "table" else Form.STORED
            return dataclasses.replace(step, form=form, reason=f"{step.reason}; its weights are stored in 8 bits")
        return step

    # A layer that the user or the search sent to float keeps its weights as they are, unless told otherwise.
    own = draft.choices.nodes.get(name_of(facts.node))
    store = not own or own.store is not False
    if choice.path == FLOAT:
        return stays_float(FLOAT, "", bool(own and own.store is True))
    if facts.obstacle:
        return stays_float(FLOAT, facts.obstacle, store)
    if rule.layout == "table":
        if not worth_storing(layer):
            return draft.float_step(facts, FLOAT, "its table is too small to gain from 8 bits")
        return draft.step(facts, Form.TABLE, OBSERVE, "looks up rows of an int8 table, each with its own scale")
    if not rule.kernels:
        return stays_float(path, f"there is no int8 kernel for {op_of(facts.node)} in this rule table", store)
    if rule.layout == "recurrent":
        return draft.step(facts, Form.LSTM, path, "an LSTM has no observer: its kernel finds ranges at run time")
    tensors = [layer.input] if rule.float_output else [layer.input, draft.written(facts)]
    if obstacle := draft.range_obstacle(tensors):
        return stays_float(path, obstacle, choice.store is True)
    what = "a gate product of an LSTM" if in_lstm else "a layer with weights"
    if choice.ranges == "dynamic" and rule.float_output:
        kernels = "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger"
        found = "a range for each row of its input" if choice.per_row is True else "its input's range"
        return draft.step(facts, Form.DYNAMIC, path, f"{what}; {found} is found at run time", kernels=kernels)
    if not isinstance(choice.smoothing, float | int) or not choice.smoothing:
        draft.asked.add(layer.input)
    if rule.float_output:
        return draft.step(facts, Form.QDQ, path, f"{what}: its input is observed, its output is float", reads=(0,))
    reason = f"{what}: its input and output are observed"
    return draft.step(facts, Form.QDQ, path, reason, reads=(0,), writes=facts.outputs)


def observe_layer(draft: Draft, name: str, facts: Facts) -> None:
    step, layer = draft.steps[name], facts.layer
    assert layer
    if step.reads:
        draft.groups.observe(layer.input, step.choice)
    if step.writes:
        draft.write(facts, step)
    if step.int8 and layer.bias and layer.bias[0] != name:
        add = draft.facts[layer.bias[0]]
        draft.steps[layer.bias[0]] = draft.step(add, Form.OPERAND, step.rule, "the bias of an int8 product")


def share_between_steps(draft: Draft) -> None:
    """The steps of an unrolled LSTM are calls of one layer, which has one observer."""
    inputs = defaultdict(list)
    for step in draft.steps.values():
        if step.family == LSTM_FAMILY and step.layer and step.reads:
            inputs[step.layer.weights[0].name].append(step)
    for first, *others in inputs.values():
        for step in others:
            assert first.layer and step.layer
            if draft.groups.can_share(pair := [first.layer.input, step.layer.input]):
                draft.groups.share(pair, first.choice)
