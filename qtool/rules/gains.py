"""Where a tensor's channels can be evened out before it is quantized, and what can do the scaling for free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, op_of, operand, producer, rank_of, sole_reader
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Gain, Layer, Plan, Step
from qtool.rules.strands import owns_weights


def scalable_inputs(facts: Mapping[str, Facts]) -> dict[str, list[str]]:
    """Each tensor that layers read, with those layers, if they agree on its channels and own their weights."""
    readers = defaultdict(list)
    for name, known in facts.items():
        if known.layer and known.layer.input:
            readers[known.layer.input].append(name)

    def suits(names: list[str]) -> bool:
        axes = {_layer(facts[name]).channel_axis for name in names}
        return len(axes) == 1 and all(owns_weights(facts[name]) for name in names)

    return {tensor: names for tensor, names in readers.items() if suits(names)}


def plan_gains(facts: Mapping[str, Facts], plan: Plan, is_alone: Callable[[str], bool]) -> dict[str, Gain]:
    """The smoothing of float tensors that only layers take in 8 bits."""
    steps = plan.steps
    makers = {step.layer.output: name for name, step in steps.items() if step.layer and _multiplies(step)}
    taken = {tensor for step in steps.values() for tensor in step.writes}
    taken.update(tensor for strand in plan.equalized() for tensor in strand.tensors)
    gains = {}
    for tensor, names in scalable_inputs(facts).items():
        value, axis = operand(facts[names[0]].node, 0), _layer(facts[names[0]]).channel_axis
        readers = [steps[name] for name in names if _multiplies(steps[name])]
        wishes = [step.choice.smoothing for step in readers if isinstance(step.choice.smoothing, float | int)]
        borrowed = any(steps[name_of(node)].reads for node in value.consumers() if node.name not in names)
        if not any(wishes) or tensor in taken or borrowed or not is_alone(tensor):
            continue
        maker = makers.get(name_of(_before_relu(value)))
        if maker and not (_layer(facts[maker]).channel_axis == axis and owns_weights(facts[maker])):
            maker = None
        free = len(value.uses()) == len(readers) and not value.is_graph_output()
        free &= name_of(_before_relu(value)) not in taken
        gains[tensor] = Gain(max(wishes), (maker or _normalization(value, axis)) if free else None)
    return gains


def _layer(facts: Facts) -> Layer:
    if facts.layer is None:
        raise LookupError(f"{facts.node.name} is not a layer")
    return facts.layer


def _multiplies(step: Step) -> bool:
    return step.form in (Form.QDQ, Form.DYNAMIC)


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
