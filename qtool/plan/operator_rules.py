"""Planning the nodes without weights, which propagate, share or fill if their inputs are quantized."""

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
    Choice,
)
from qtool.formats.attention import INT8_ATTENTION
from qtool.formats.format import Format, NodePlan
from qtool.formats.operators import CLAMP, FUSED, ON_CODES, OPERAND
from qtool.formats.ramp import RAMP, slope_of
from qtool.graph.query import name_of
from qtool.ops.layers.attention import ATTENTION, is_plain_attention
from qtool.ops.patterns.attention import in_attention
from qtool.ops.patterns.constants import fill_of
from qtool.ops.patterns.wrappers import can_be_wrapped
from qtool.ops.table import spec_of
from qtool.plan.builder import MASKED, UNMEASURED, PlanBuilder
from qtool.plan.node_info import NodeInfo
from qtool.plan.sharing import MIN_JOINED_CODES, MIN_SHARED_CODES, ValueRange, codes_left, is_mask


def plan_operator(builder: PlanBuilder, info: NodeInfo) -> NodePlan:
    rule, inputs = info.rule, list(info.activations.values())
    choice = builder.choices.of(name_of(info.node))
    if rule.clamps and inputs and inputs[0] in builder.unclamped:
        builder.int8_only.update(info.outputs)
        reason = "observed together with the node before it"
        return builder.planned(info, CLAMP, SHARE, reason, reads=(0,), writes=info.outputs)
    in_lstm = choice.path == NO_OBSERVER or (info.family == LSTM_FAMILY and not choice.path)
    # Inside an LSTM, only a layer or integer arithmetic has a better reason to give.
    if choice.path == FLOAT or (info.obstacle and not (in_lstm and info.outputs and not rule.weights)):
        return builder.in_float(info, FLOAT, info.obstacle)
    if in_lstm:
        return builder.in_float(info, NO_OBSERVER, "an LSTM adds no observer: its gates and its state stay float")
    if spec_of(info.node).layer == ATTENTION:
        return _attention(builder, info, choice)
    path = choice.path or rule.path
    with_scalar = len(inputs) == 1 and len(info.constants) == 1 and info.constants[0].scalar
    if path == PROPAGATE and with_scalar:
        path = rule.with_scalar
    wrapped = info.family == WRAPPER_FAMILY and can_be_wrapped(info.node) and not with_scalar
    requested = choice.path == OBSERVE or (wrapped and not choice.path)
    if path == OBSERVE and not requested and (choice.ranges == "dynamic" or in_attention(info.node)):
        return builder.in_float(info, OBSERVE, "has no weights, and loses more in 8 bits than it gains")
    if not inputs:
        return builder.in_float(info, path, "it has no activation among its inputs")
    requested |= path == OBSERVE
    if requested and builder.choices.common.ranges == "dynamic" and not choice.path:
        return builder.in_float(info, path, "ranges are found at run time, which only products and LSTMs can do")
    if not requested and not (builder.int8_only.intersection(inputs) and all(map(builder.is_quantized, inputs))):
        reason = "its input is float" if len(inputs) == 1 else "not all of its inputs are quantized"
        return builder.in_float(info, path, reason)
    if obstacle := builder.range_obstacle(inputs):
        return builder.in_float(info, path, obstacle)
    if path in (OBSERVE, PROPAGATE):  # an operator that only moves codes cannot give them another range
        path = rule.path if rule.path in (SHARE, FILL) else PROPAGATE
    planned = _shared(builder, info, path) if path in (SHARE, FILL) else _own_range(builder, info)
    if planned.int8 and requested:
        reason = "the operation of a functional wrapper, observed once" if wrapped else "its inputs are observed"
        planned = planned._replace(rule=NO_OBSERVER if wrapped else OBSERVE, reason=choice.reason or reason)
    return planned


def _attention(builder: PlanBuilder, info: NodeInfo, choice: Choice) -> NodePlan:
    if not is_plain_attention(info.node) or not info.rule.kernels:
        return builder.in_float(info, OBSERVE, "only an attention without a mask or a cache has an int8 form")
    if choice.attention is not True and choice.path != OBSERVE:
        return builder.in_float(info, OBSERVE, "this config keeps attention in float")
    return builder.planned(info, INT8_ATTENTION, OBSERVE, "both its products find their ranges at run time")


def _quantized(
    builder: PlanBuilder, info: NodeInfo, form: Format, path: str, reason: str, float_output: bool = False
) -> NodePlan:
    constants = tuple(operand.position for operand in info.constants)
    writes = () if float_output else info.outputs
    planned = builder.planned(
        info, form, path, reason, reads=tuple(info.activations), constants=constants, writes=writes
    )
    for tensor in info.activations.values():
        builder.groups.observe(tensor, planned.choice)
    builder.int8_only.update(writes)
    return planned


def _own_range(
    builder: PlanBuilder, info: NodeInfo, reason: str = "all its inputs are quantized; it has its own range"
) -> NodePlan:
    spans = [builder.groups.span(tensor) for tensor in info.activations.values()]
    if any(is_mask(value, spans[0]) for c in info.constants for value in (c.low, c.high) if spans[0].width):
        return builder.in_float(info, PROPAGATE, MASKED)
    if info.rule.float_output:
        return _quantized(builder, info, FUSED, PROPAGATE, "all its inputs are quantized", float_output=True)
    if obstacle := builder.range_obstacle([builder.written(info)]):
        return builder.in_float(info, PROPAGATE, obstacle)
    output = builder.groups.span(builder.written(info))
    if info.rule.joins and len(spans) == 1 and info.constants and all(c.low == c.high for c in info.constants):
        return _shared(builder, info, FILL)
    parts = [*spans, *(ValueRange(c.low, c.high) for c in info.constants if c.low != c.high)]
    if info.rule.joins and any(codes_left(part.width, output) < MIN_JOINED_CODES for part in parts):
        return builder.in_float(info, PROPAGATE, "one range for all its inputs would leave one of them a few codes")
    if info.constants and codes_left(output.high - output.low, output) < MIN_SHARED_CODES:
        return builder.in_float(info, PROPAGATE, "its output lies far from zero, and would be left a few codes")
    if info.rule.max_narrowing and spans[0].width > info.rule.max_narrowing * output.width:
        return builder.in_float(info, PROPAGATE, "its output is too small beside its input for the int8 kernel")
    if (is_ramp := spec_of(info.node).is_ramp) and not slope_of(info.node) > 0:
        return builder.in_float(info, PROPAGATE, "only a rising one has an int8 form")
    planned = _quantized(builder, info, RAMP if is_ramp else FUSED, PROPAGATE, reason)
    builder.write(info, planned)
    return planned


def _shared(builder: PlanBuilder, info: NodeInfo, path: str) -> NodePlan:
    inputs, rule = list(info.activations.values()), info.rule
    choice = builder.choices.of(name_of(info.node))
    if rule.path in (OBSERVE, PROPAGATE) and not rule.joins:  # computes new values, as an Add with a scalar does
        tensors = [*inputs, builder.written(info)]
        if builder.range_obstacle(tensors) or not builder.groups.can_share(tensors):
            return _own_range(
                builder, info, "sharing would leave its input or output a few codes; it has its own range"
            )
        builder.groups.share(tensors, choice)
        planned = _quantized(builder, info, FUSED, path, "shares its input's observer, over a range that covers both")
        builder.write(info, planned)
        return planned
    if not builder.is_measured(info.outputs):
        return builder.in_float(info, path, UNMEASURED)
    span = builder.groups.span(inputs[0])
    values = [value for operand in info.constants for value in (operand.low, operand.high)]
    masks = [value for value in values if is_mask(value, span)]
    if not all(_is_discarded(builder, info.node, value) for value in masks):
        return builder.in_float(info, path, MASKED)
    fills = [value for value in values if not is_mask(value, span)]
    if (len(inputs) > 1 or fills) and not builder.groups.can_share(inputs, fills):
        return builder.in_float(info, path, "one range for its values and its fill would leave the values a few codes")
    builder.groups.share(inputs, choice, fills)
    for output in info.outputs:
        builder.groups.include(output, inputs[0])
    if masks:
        builder.groups.saturate(info.outputs)
    form = CLAMP if rule.clamps else ON_CODES if info.direct else FUSED
    reason = "fills the codes, on its input's scale and zero point" if path == FILL else "shares its input's observer"
    return _quantized(builder, info, form, path, reason + ("; the mask value saturates" if masks else ""))


def _is_discarded(builder: PlanBuilder, node: ir.Node, mask: float) -> bool:
    """Return whether a mask may saturate: it may if every reader drops the values at that end of the range."""
    end = "low" if mask < 0 else "high"
    output = node.outputs[0]
    readers = [builder.info[name_of(reader)] for reader in output.consumers()]
    if output.is_graph_output() or any(reader.rule.discards != end for reader in readers):
        return False
    # A window or a row that is masked throughout has nothing else to give.
    return not any(builder.groups.span(tensor).masked for reader in readers for tensor in reader.outputs)


def note_fills(builder: PlanBuilder) -> None:
    for name, info in builder.info.items():
        if info.outputs and fill_of(output := info.node.outputs[0]) is not None and not output.is_graph_output():
            nodes = [(builder.nodes[name_of(reader)], index) for reader, index in output.uses()]
            if all(index in planned.constants for planned, index in nodes):
                reason = "makes codes, on the scale and zero point of the node that reads it"
                builder.nodes[name] = builder.planned(info, OPERAND, FILL, reason)
