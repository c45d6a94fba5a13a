"""Where a tensor's channels can be evened out before it is quantized, and what can do the scaling for free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, op_of, operand, producer, rank_of, sole_reader
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Gain, Layer, Step


def scalable_inputs(facts: Mapping[str, Facts]) -> dict[str, list[str]]:
    """Each tensor that layers read, with those layers, if they agree on its channels and own their weights."""
    readers = defaultdict(list)
    for name, known in facts.items():
        if known.layer and known.layer.input:
            readers[known.layer.input].append(name)

    def suits(names: list[str]) -> bool:
        axes = {_layer(facts[name]).channel_axis for name in names}
        return len(axes) == 1 and all(_owns_weight(facts[name]) for name in names)

    return {tensor: names for tensor, names in readers.items() if suits(names)}


def convolution_before(tensor: ir.Value, facts: Mapping[str, Facts]) -> str | None:
    """The convolution whose output is this tensor, if only other convolutions read it."""
    readers = [facts[name_of(node)].layer for node in tensor.consumers()]
    source = _passage(tensor)[-1].producer()
    layer = facts[name_of(source)].layer if source else None
    if source is None or tensor.is_graph_output() or not _owns_weight(facts[name_of(source)]):
        return None
    return name_of(source) if all(found and found.channel_axis == 1 for found in (layer, *readers)) else None


def plan_gains(facts: Mapping[str, Facts], steps: Mapping[str, Step], is_alone: Callable[..., bool]) -> dict[str, Gain]:
    """Smoothing scales a float tensor. Equalization scales one that goes from one convolution to the next."""
    makers = {step.layer.output: name for name, step in steps.items() if step.layer and _multiplies(step)}
    born = {tensor for step in steps.values() for tensor in step.writes}
    gains = {}
    for tensor, names in scalable_inputs(facts).items():
        value, axis = operand(facts[names[0]].node, 0), _layer(facts[names[0]]).channel_axis
        passage = [name_of(step) for step in _passage(value)]
        if not is_alone(*passage) or any(steps[name_of(n)].reads for n in value.consumers() if n.name not in names):
            continue
        maker = makers.get(passage[-1])
        if maker and not (_layer(facts[maker]).channel_axis == axis and _owns_weight(facts[maker])):
            maker = None
        readers = [steps[name] for name in names if _multiplies(steps[name])]
        wishes = [step.choice.smoothing for step in readers if isinstance(step.choice.smoothing, float | int)]
        source = convolution_before(value, facts)
        if source and steps[source].choice.equalize is True:
            if maker and (tensor in born or len(readers) == len(names)):
                gains[tensor] = Gain(None, maker, tuple(passage[1:]))
            elif readers and tensor not in born:
                gains[tensor] = Gain(None)
        elif tensor not in born and any(wishes):
            free = len(value.uses()) == len(readers) and not value.is_graph_output()
            folded_into = (maker or _normalization(value, axis)) if free else None
            gains[tensor] = Gain(max(wishes), folded_into, tuple(passage[1:]) if folded_into else ())
    return gains


def _layer(facts: Facts) -> Layer:
    if facts.layer is None:
        raise LookupError(f"{facts.node.name} is not a layer")
    return facts.layer


def _multiplies(step: Step) -> bool:
    return step.form in (Form.QDQ, Form.DYNAMIC)


def _owns_weight(facts: Facts) -> bool:
    return facts.layer is not None and len(operand(facts.node, facts.layer.weights[0].position).uses()) == 1


def _passage(value: ir.Value) -> list[ir.Value]:
    """The value and those before it, as far back as a positive gain per channel passes unchanged."""
    found = [value]
    while (node := producer(found[-1], "Relu", "MaxPool")) and sole_reader(operand(node, 0)):
        if op_of(node) == "MaxPool" and any(reader.op_type != "Conv" for reader in value.consumers()):
            break
        found.append(operand(node, 0))
    return found


def _normalization(value: ir.Value, axis: int) -> str | None:
    node = value.producer()
    if node is None or op_of(node) != "LayerNormalization" or axis != -1 or attribute(node, "axis", -1) != -1:
        return None
    parameters = [given for position in (1, 2) if (given := input_at(node, position)) is not None]
    return name_of(node) if all(is_constant(given) and rank_of(given) == 1 for given in parameters) else None
