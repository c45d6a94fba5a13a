"""Planning the nodes with weights, which ask for quantized inputs."""

from collections import defaultdict

from qtool.config.schema import (
    FLOAT,
    LSTM_FAMILY,
    NO_OBSERVER,
    OBSERVE,
)
from qtool.decisions import BIAS_OF_PRODUCT
from qtool.formats.format import NodePlan
from qtool.formats.operators import OPERAND
from qtool.formats.registry import chosen_format
from qtool.formats.stored import STORED
from qtool.graph.query import name_of, op_of
from qtool.plan.builder import PlanBuilder
from qtool.plan.node_info import NodeInfo


def plan_layer(builder: PlanBuilder, info: NodeInfo) -> NodePlan:
    layer, rule, choice = info.layer, info.rule, builder.choices.of(name_of(info.node))
    assert layer
    own = builder.choices.nodes.get(name_of(info.node))
    # Fewer bits can ruin a table, so a format for all layers leaves it out. The search names it, and measures it.
    is_named = not layer.holds_table or bool(own and own.format)
    form = chosen_format(tuple(form for form in info.formats if is_named or form.bits == STORED.bits), choice)
    in_lstm = info.family == LSTM_FAMILY or choice.path == NO_OBSERVER
    path = NO_OBSERVER if in_lstm or rule.path == NO_OBSERVER else OBSERVE

    def stays_float(path: str, reason: str, store: bool) -> NodePlan:
        planned = builder.in_float(info, path, reason)
        if store and layer.worth_storing:
            stored = form if form and not form.own_kernel and form.bits == STORED.bits else STORED
            return planned._replace(format=stored, reason=f"{planned.reason}; its weights are stored in 8 bits")
        return planned

    # A layer that the user or the search sent to float keeps its weights as they are, unless told otherwise.
    store = not own or own.store is not False
    if choice.path == FLOAT:
        return stays_float(FLOAT, "", bool(own and own.store is True))
    if info.obstacle:
        return stays_float(FLOAT, info.obstacle, store)
    if form and not form.own_kernel:
        if not layer.worth_storing:
            return builder.in_float(info, FLOAT, "its table is too small to gain from 8 bits")
        return builder.planned(info, form, OBSERVE, form.description)
    if not rule.kernels:
        return stays_float(path, f"there is no int8 kernel for {op_of(info.node)} in this rule table", store)
    if not form:
        return stays_float(path, f"onnxruntime has no int8 kernel for {op_of(info.node)}", store)
    if not layer.input:
        return builder.planned(info, form, path, form.description)

    tensors = [layer.input] if rule.float_output else [layer.input, builder.written(info)]
    if obstacle := builder.range_obstacle(tensors):
        return stays_float(path, obstacle, choice.store is True)
    what = "a gate product of an LSTM" if in_lstm else "a layer with weights"
    if not form.observes:
        return builder.planned(info, form, path, f"{what}; {form.description}")
    if not isinstance(choice.smoothing, float | int) or not choice.smoothing:
        builder.layer_inputs.add(layer.input)
    if rule.float_output:
        return builder.planned(info, form, path, f"{what}: its input is observed, its output is float", reads=(0,))
    reason = f"{what}: its input and output are observed"
    return builder.planned(info, form, path, reason, reads=(0,), writes=info.outputs)


def observe_layer(builder: PlanBuilder, name: str, info: NodeInfo) -> None:
    planned, layer = builder.nodes[name], info.layer
    assert layer
    if planned.reads:
        builder.groups.observe(layer.input, planned.choice)
    if planned.writes:
        builder.write(info, planned)
    if planned.int8 and layer.bias and layer.bias[0] != name:
        add = builder.info[layer.bias[0]]
        builder.nodes[layer.bias[0]] = builder.planned(add, OPERAND, planned.rule, BIAS_OF_PRODUCT)


def share_between_steps(builder: PlanBuilder) -> None:
    """Give the steps of an unrolled LSTM one observer, since they are calls of one layer."""
    inputs = defaultdict(list)
    for planned in builder.nodes.values():
        if planned.family == LSTM_FAMILY and planned.layer and planned.reads:
            inputs[planned.layer.weights[0].name].append(planned)
    for first, *others in inputs.values():
        for planned in others:
            assert first.layer and planned.layer
            if builder.groups.can_share(pair := [first.layer.input, planned.layer.input]):
                builder.groups.share(pair, first.choice)
