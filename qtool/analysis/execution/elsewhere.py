"""Reads from a model's own nodes how another runtime will run its layers, without asking onnxruntime."""

import onnx_ir as ir

from qtool.analysis.execution.kernels import constant_nodes
from qtool.analysis.execution.runs import FOLDED, Execution, Kernel
from qtool.config.schema import Profile
from qtool.formats.dynamic import DYNAMIC
from qtool.formats.recurrent import LSTM
from qtool.formats.static import STATIC
from qtool.formats.stored import STORED
from qtool.graph.query import attribute, behind, input_at, is_constant, op_of, producer, reachable
from qtool.ops.kernels import DEQUANTIZE, DYNAMIC_QUANTIZE, kernel_spec
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.table import SPECS, spec_of
from qtool.targets.target import FLOAT_PRICES

_MOVING = tuple(op for op, spec in SPECS.items() if spec.passes_qdq)
_CODES = (ir.DataType.INT8, ir.DataType.UINT8)


def written_format(node: ir.Node, constants: set[ir.Node]) -> str:
    """Return the name of the format that a layer is written in, or "float". `constants` depend on no input."""
    spec, kernel = spec_of(node), kernel_spec(node.op_type)
    if kernel.blocked:
        return f"blocks{attribute(node, 'bits', 4)}"
    if kernel.integer and spec.layer == RECURRENT:
        return LSTM.name
    if kernel.integer:
        finds_range = node.op_type.startswith("Dynamic") or producer(behind(node.inputs[0], *_MOVING), DYNAMIC_QUANTIZE)
        return DYNAMIC.name if finds_range else STATIC.name
    weight = input_at(node, spec.weight)
    if all(producer(behind(value, *_MOVING), DEQUANTIZE) for value in (input_at(node, 0), weight)):
        return STORED.name if spec.layer == RECURRENT else STATIC.name
    source = weight.producer() if weight else None
    sources = reachable([source], ir.Node.predecessors) if source in constants else ()
    has_codes = any(x and is_constant(x) and x.dtype in _CODES for maker in sources for x in maker.inputs)
    return STORED.name if has_codes else FLOAT_PRICES


def is_taken(node: ir.Node, format_name: str, profile: Profile) -> bool:
    """Return whether the runtime has a kernel worth using for the layer in this format."""
    operators = {op_of(node), kernel_spec(node.op_type).computes}
    if format_name != FLOAT_PRICES and not operators.isdisjoint(profile.plain_weights):
        return False
    in_float = format_name in (FLOAT_PRICES, STORED.name)
    return in_float or (format_name not in profile.skip_formats and operators.isdisjoint(profile.float_operators))


def execution_under(model: ir.Model, profile: Profile) -> Execution:
    """Return which layers a runtime with this profile runs on integers. Nothing is known of what it fuses."""
    constants, kernels = constant_nodes(model), {}
    for node in model.graph.all_nodes():
        form = written_format(node, constants) if spec_of(node).layer else FLOAT_PRICES
        int8 = form not in (FLOAT_PRICES, STORED.name) and is_taken(node, form, profile)
        kernels[node] = FOLDED if node in constants else Kernel(node.op_type, int8)
    return Execution([], {}, kernels, constants)
