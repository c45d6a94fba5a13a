"""What the rule table says of each node, before any choice or range has a say. Found once, used for many plans."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.config.schema import FLOAT, OBSERVE, Choices, Config, Rule
from qtool.formats.dynamic import OWN_ROWS, PER_ROW
from qtool.formats.format import LayerFormat
from qtool.formats.registry import LAYER_FORMATS
from qtool.formats.six_bits import PRODUCT6
from qtool.formats.static import STATIC, UNTRANSPOSED
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_constant,
    is_float,
    is_read,
    mapped,
    name_of,
    op_of,
    operand,
    shape_of,
    sole_reader,
)
from qtool.numerics.ranges import CodeType
from qtool.ops.find import find_layer
from qtool.ops.layer import BIAS, Layer
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.layers.attention import ATTENTION
from qtool.ops.layers.convolution import has_one_position
from qtool.ops.patterns.constants import clamp_bounds, fill_of, is_quantized_already
from qtool.ops.patterns.routing import routing_of
from qtool.ops.table import spec_of
from qtool.plan.families import find_families
from qtool.runtime.probe import lacks_kernel

_FINITE = "qtool.finite"
_ROUTES = "it picks experts, and rounding it would send some tokens to others"


@dataclass(frozen=True)
class ConstantOperand:
    """A constant that a node reads as data, and its extremes."""

    position: int
    low: float
    high: float
    scalar: bool


@dataclass(frozen=True)
class NodeInfo:
    node: ir.Node
    rule: Rule
    family: str
    layer: Layer | None
    activations: Mapping[int, str]
    constants: tuple[ConstantOperand, ...]
    outputs: tuple[str, ...]  # the float ones that something reads
    direct: bool
    clamp: ir.Node | None  # the Relu or Clip that alone reads the output
    obstacle: str  # why no choice can put the node on an int8 kernel, if so
    formats: tuple[LayerFormat, ...]  # those that suit its layer, and that the runtime takes
    activation_type: CodeType

    @property
    def has_row_ranges(self) -> bool:
        return PER_ROW in self.formats or OWN_ROWS in self.formats


def describe_nodes(model: ir.Model, config: Config) -> dict[str, NodeInfo]:
    families = find_families(model, config.classes)
    nodes = model.graph.all_nodes()
    info = {name_of(node): _describe(node, config, families.get(name_of(node), "")) for node in nodes}
    return info | {name: replace(info[name], layer=None, formats=(), obstacle=_ROUTES) for name in _routers(info)}


def _routers(info: Mapping[str, NodeInfo]) -> Iterator[str]:
    """Yield the products that give a score for each of some experts. Few feeds would show what rounding them does."""
    for routing in filter(None, (routing_of(known.node, known.layer) for known in info.values() if known.layer)):
        for name in map(name_of, routing.scorers()):
            if (layer := info[name].layer) and layer.weights[0].layout.channels == routing.count:
                yield name


def without_excluded_biases(info: Mapping[str, NodeInfo], choices: Choices) -> dict[str, NodeInfo]:
    """Detach from its product each bias Add that is kept in float alone, so that it is an ordinary Add."""
    apart = {}
    for name, known in info.items():
        layer = known.layer
        if layer and layer.bias and choices.of(layer.bias[0]).path == FLOAT != choices.of(name).path:
            apart[name] = replace(known, layer=replace(layer, bias=None, output=name_of(known.node.outputs[0])))
    return {**info, **apart}


def _describe(node: ir.Node, config: Config, family: str) -> NodeInfo:
    rule, profile = config.rules.get(op_of(node), Rule()), config.profile
    layer = find_layer(node, rule.layout, rule.weights, saturates=not profile.full_range_weights)
    positions = range(len(node.inputs)) if isinstance(rule.inputs, str) else rule.inputs
    activations, constants = {}, []
    for position in positions if op_of(node) in config.rules else ():
        value = input_at(node, position)
        if value is None or (layer and position in rule.weights) or not is_float(value):
            continue
        if (array := constant(value)) is not None:
            low, high = (float(array.min()), float(array.max())) if array.size else (0.0, 0.0)
            constants.append(ConstantOperand(position, low, high, array.size == 1))
        elif (fill := fill_of(value)) is not None and len(positions) > 1 and rule.path != OBSERVE:
            constants.append(ConstantOperand(position, fill, fill, False))
        else:
            activations[position] = name_of(value)
    outputs = tuple(name_of(value) for value in node.outputs if is_read(value) and is_float(value))
    # The runtime drops Q and DQ around a node only if all of its outputs go through a Q.
    direct = len(outputs) < len(node.outputs) or (rule.direct is not False and _has(node, rule.direct))
    reader = sole_reader(node.outputs[0]) if len(node.outputs) == 1 else None
    clamp = reader if reader and reader.inputs[0] is node.outputs[0] and _is_absorbable(reader, config) else None
    obstacle = _obstacle(node, config, layer, outputs)
    if layer and not all(_is_finite(operand(node, weight.position)) for weight in layer.weights):
        layer, obstacle = None, "its weights hold infinity or NaN"
    if layer and op_of(node) in profile.plain_weights:
        layer, obstacle = replace(layer, stays_plain=True), "the target's runtime wants its weights as plain constants"
    suitable = [form for form in LAYER_FORMATS if layer and form.suits(layer, spec_of(node), rule)]
    formats = tuple(form for form in suitable if form.name not in profile.skip_formats)
    formats = tuple(form for form in formats if form is not PRODUCT6 or PER_ROW in formats)  # it runs as that does
    if suitable and not formats:
        obstacle = obstacle or f"the target's runtime does not take the format '{suitable[0].name}'"
    if profile.untransposed_weights:
        formats = tuple(UNTRANSPOSED if form is STATIC else form for form in formats)
    if config.batch_invariant:
        formats = tuple(OWN_ROWS if form is PER_ROW else form for form in formats)
        formats = tuple(form for form in formats if not form.shares_range)
        if (suitable and not formats) or op_of(node) == ATTENTION:
            obstacle = (
                obstacle or "its int8 kernel finds one range for a whole batch, which --batch-invariant rules out"
            )
    operands = activations, tuple(constants), outputs
    return NodeInfo(node, rule, family, layer, *operands, direct, clamp, obstacle, formats, profile.activation_type)


def _is_finite(weight: ir.Value) -> bool:
    """The answer is kept with the tensor, since reading a large model's weights takes seconds."""
    tensor = weight.const_value
    assert tensor is not None
    if _FINITE not in tensor.meta:
        tensor.meta[_FINITE] = bool(np.isfinite(mapped(tensor)).all())
    return tensor.meta[_FINITE]


def _is_absorbable(node: ir.Node, config: Config) -> bool:
    rule = config.rules.get(op_of(node), Rule())
    return rule.clamps and not _obstacle(node, config, None, (name_of(node.outputs[0]),))


def _obstacle(node: ir.Node, config: Config, layer: Layer | None, outputs: tuple[str, ...]) -> str:
    op = op_of(node)
    rule, has_row = config.rules.get(op, Rule()), op in config.rules
    if is_quantized_already(node):
        return "it was quantized already, and is left as it is"
    if not outputs:
        types = {value.dtype for value in node.outputs}
        if None in types and has_row:
            return "the type of its output is unknown"
        if has_row or not types & {None, ir.DataType.FLOAT}:
            return "only float32 is quantized" if ir.DataType.DOUBLE in types else "integer or shape arithmetic"
    if not has_row:
        return f"the rule table has no row for {op}"
    if rule.path == FLOAT:
        return f"the rule table leaves {op} in float"
    if op in config.profile.float_operators:
        return f"the target's runtime has no 8-bit {op}"
    if config.profile.pairs_within_taps and layer and layer.weights[0].layout.has_pairs_across_taps:
        return "with an odd number of input channels, the target's int8 kernel could saturate"
    if config.profile.float_at_one_position and has_one_position(node, shape_of(input_at(node, 0))):
        return "the target's runtime is slow to convert a map of one position"
    if lacks_kernel(op, config.profile.activation_type.__name__):
        return f"this onnxruntime has no 8-bit {op}"
    for refused in rule.unless:
        if _has(node, refused):
            return f"the int8 kernel cannot run it with this {' and '.join(refused)}"
    if rule.clamps and clamp_bounds(node) is None:
        return "its bounds are not constant"
    if rule.weights and not layer and LAYER_KINDS[rule.layout].needs_weights:
        return "its weights or its bias are not constant"
    if (
        not layer
        and spec_of(node).has_bias_input
        and (input_at(node, BIAS) is not None or any(map(is_constant, node.inputs)))
    ):
        return "the int8 kernel needs constant weights on the right, and a constant bias"
    return ""


def _has(node: ir.Node, attributes: bool | Mapping[str, Any]) -> bool:
    """Return whether the node has these attribute values; "*" stands for any."""
    if isinstance(attributes, bool):
        return attributes
    return all(
        name in node.attributes and wanted in ("*", attribute(node, name)) for name, wanted in attributes.items()
    )


def weight_count(info: Mapping[str, NodeInfo]) -> int:
    return sum(known.layer.size for known in info.values() if known.layer)
