"""Where a tensor's channels can be evened out before it is quantized, and what can do the scaling for free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, op_of, operand, producer, rank_of, sole_reader
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Gain, Step


def scalable_inputs(facts: Mapping[str, Facts]) -> dict[str, list[str]]:
    """Each tensor that layers read, with those layers, if they agree on its channels and own their weights."""
    readers = defaultdict(list)
    for name, known in facts.items():
        if known.layer and known.layer.input:
            readers[known.layer.input].append(name)

    def suits(names: list[str]) -> bool:
        layers = [layer for name in names if (layer := facts[name].layer)]
        owned = all(len(operand(facts[name].node, 1).uses()) == 1 for name in names)
        return owned and len({layer.channel_axis for layer in layers}) == 1

    return {tensor: names for tensor, names in readers.items() if suits(names)}


def plan_gains(
    facts: Mapping[str, Facts], steps: Mapping[str, Step], is_alone: Callable[[str], bool]
) -> dict[str, Gain]:
    """Smoothing scales a float tensor. Equalization scales one that goes from layer to layer in 8 bits."""
    makers = {step.layer.output: name for name, step in steps.items() if step.layer and _multiplies(step)}
    born = {tensor for step in steps.values() for tensor in step.writes}
    gains = {}
    for tensor, names in scalable_inputs(facts).items():
        value = operand(facts[names[0]].node, 0)
        readers = [steps[name] for name in names if _multiplies(steps[name])]
        if not is_alone(tensor) or any(steps[name_of(n)].reads for n in value.consumers() if name_of(n) not in names):
            continue
        only_layers = len(value.uses()) == len(names) and not value.is_graph_output()
        maker = makers.get(name_of(_before_relu(value)))
        axis = facts[names[0]].layer.channel_axis  # type: ignore[union-attr]
        if maker and (made := steps[maker].layer) and (made.channel_axis != axis or _shares_weight(facts[maker])):
            maker = None
        strengths = [step.choice.smoothing for step in readers if isinstance(step.choice.smoothing, float | int)]
        equalized = only_layers and _between_convolutions(value, facts, axis)
        if equalized and any(step.choice.equalize is True for step in (*readers, *([steps[maker]] if maker else []))):
            if maker or tensor not in born:
                gains[tensor] = Gain(None, maker)
        elif tensor not in born and any(strengths):
            free = only_layers and len(readers) == len(names)
            gains[tensor] = Gain(max(strengths), (maker or _normalization(value, axis)) if free else None)
    return gains


def _multiplies(step: Step) -> bool:
    return step.form in (Form.QDQ, Form.DYNAMIC)


def _shares_weight(facts: Facts) -> bool:
    return len(operand(facts.node, 1).uses()) > 1


def _before_relu(value: ir.Value) -> ir.Value:
    """A positive gain passes through a Relu unchanged."""
    relu = producer(value, "Relu")
    return operand(relu, 0) if relu and sole_reader(operand(relu, 0)) else value


def _between_convolutions(value: ir.Value, facts: Mapping[str, Facts], axis: int) -> bool:
    source = _before_relu(value).producer()
    layer = facts[name_of(source)].layer if source else None
    return layer is not None and bool(layer.input) and layer.channel_axis == axis == 1


def _normalization(value: ir.Value, axis: int) -> str | None:
    node = value.producer()
    if node is None or op_of(node) != "LayerNormalization" or axis != -1 or attribute(node, "axis", -1) != -1:
        return None
    parameters = [given for position in (1, 2) if (given := input_at(node, position)) is not None]
    return name_of(node) if all(is_constant(given) and rank_of(given) == 1 for given in parameters) else None
