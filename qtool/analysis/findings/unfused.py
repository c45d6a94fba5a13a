"""Finds the QDQ groups that onnxruntime runs in float, and the reason for each."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qtool.analysis.execution.runs import Execution
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.quantized import (
    conversion_scale,
    dequantizer_of,
    is_per_channel,
    is_quantizer,
    transposer_of,
    weight_codes,
)
from qtool.analysis.report import Finding, Severity, grouped
from qtool.analysis.wording import tally
from qtool.graph.query import attribute, constant, input_at, is_constant, name_of, shape_of, sole_reader
from qtool.ops.kernels import CLAMPS, DEQUANTIZE, QdqFusion, is_layer, kernel_spec
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of

_NOTABLE_SHARE = 0.02
_BIAS_SCALE_TOLERANCE = 0.01

Fault = tuple[str, str]  # the cause and the remedy
_UNKNOWN = "onnxruntime has no int8 kernel for this form.", "Quantize with qtool, or remove their Q and DQ nodes."
_FLOAT_OPERAND = (
    "One operand is float, int8 or per-channel, where the kernel takes uint8 with one scale.",
    "Quantize every operand, constants too, as per-tensor uint8.",
)


def find(inspection: Inspection) -> Iterator[Finding]:
    kernels, faults = inspection.execution.kernels, unfused_groups(inspection)
    for (cause, remedy), nodes in grouped(faults, faults.__getitem__).items():
        sources = (source for node in nodes for source in map(_source, node.inputs) if source is not None)
        share, words = inspection.weigh([*nodes, *(s for s in sources if kernels[s].op == DEQUANTIZE)])
        severity: Severity = "warning" if share >= _NOTABLE_SHARE else "note"
        title = f"QDQ did not fuse: {tally((node.op_type for node in nodes), 2)} in float{words}"
        yield Finding("unfused", severity, title, cause, remedy, names(nodes), share)


def unfused_groups(inspection: Inspection) -> dict[ir.Node, Fault]:
    return {
        node: fault
        for node, kernel in inspection.execution.kernels.items()
        if kernel.runs and not kernel.int8 and not kernel_spec(kernel.op).blocked
        if not inspection.float_by_choice(node) and _asks_for_int8(node, inspection)
        if (fault := next(_faults(node, inspection.execution), _UNKNOWN)) is not _UNKNOWN or not _runs_on_codes(node)
    }


def _asks_for_int8(node: ir.Node, inspection: Inspection) -> bool:
    if is_layer(node.op_type):
        return name_of(node) in inspection.decisions.nodes or _source(input_at(node, 1)) is not None
    if kernel_spec(node.op_type).qdq is QdqFusion.NONE:
        return False
    activations = [value for value in _operands(node) if not inspection.execution.is_fixed(value)]
    return bool(activations) and all(map(dequantizer_of, activations)) and any(map(is_quantizer, _after(node)[1]))


def _runs_on_codes(node: ir.Node) -> bool:
    return kernel_spec(node.op_type).qdq is QdqFusion.SAME_SCALE


def _source(value: ir.Value | None) -> ir.Node | None:
    """Return the DQ behind an operand, which a weight may reach through a Transpose."""
    turn = transposer_of(value)
    return dequantizer_of(input_at(turn, 0) if turn and weight_codes(value) is not None else value)


def _operands(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[: 1 if _runs_on_codes(node) else 2 if is_layer(node.op_type) else None])


def _after(node: ir.Node) -> tuple[ir.Node | None, list[ir.Node]]:
    """Return the Relu or Clip that follows a node, if any, and the readers after that."""
    clamp = sole_reader(node.outputs[0], *CLAMPS)
    return clamp, list((clamp or node).outputs[0].consumers())


def _faults(node: ir.Node, execution: Execution) -> Iterator[Fault]:
    """Yield what keeps a group from fusing. Each check presumes that those before it passed, so take only the first."""
    spec, layer = spec_of(node), is_layer(node.op_type)
    if spec.integer_op:
        twin = spec.integer_op.rpartition(".")[2]
        yield f"QDQ around an {node.op_type} never fuses.", f"Use {twin}, as qtool quantize does."
    if layer and spec.layer not in (CONVOLUTION, PRODUCT):
        yield f"onnxruntime has no int8 {node.op_type}.", "Remove their Q and DQ nodes."
    sources, (clamp, readers) = [_source(value) for value in _operands(node)], _after(node)
    inputs = [source for source in sources if source is not None]
    outputs = [reader for reader in readers if is_quantizer(reader)]
    activations = [source for source in inputs if not execution.is_fixed(source.outputs[0])]
    scales = [params for params in map(conversion_scale, (*activations, *outputs)) if params]
    if len(inputs) < len(sources):
        remedy = "Quantize the other input too, or store the weight as int8, Cast, Mul, which is folded at load."
        cause = "Only some of their inputs are quantized, and an int8 kernel needs both operands."
        yield (cause, remedy) if layer else _FLOAT_OPERAND
    if any(params.dtype not in (np.uint8, np.int8) for params in scales):
        yield "Their tensors are not 8-bit integers, and no kernel takes those.", "Use uint8 activations, int8 weights."
    if any(map(is_per_channel, (*activations, *outputs))):
        cause = "An activation has a scale for each channel, and the kernels take only one."
        yield cause, "Quantize activations per tensor."
    if any(source.graph is not node.graph for source in inputs):
        yield "A DQ is outside the subgraph that reads it.", "Put each DQ in the same graph as its reader."
    makers = (source.inputs[0].producer() for source in activations if source.inputs[0] is not None)
    if any(_is_signed_with_fan_out(maker) for maker in (*makers, *outputs)):
        cause = "Their activations are int8, not uint8, and onnxruntime fuses nothing around one with several readers."
        yield cause, "Quantize activations as uint8, as qtool quantize does."
    if any(is_constant(v) and v.is_graph_input() for step in (*inputs, *outputs) for v in step.inputs if v):
        cause = "Their scales or weights are also listed as graph inputs, so they do not count as constants."
        yield cause, "Remove the initializers from the graph's inputs."
    if layer:
        yield from _layer_faults(node, inputs, has_output_q=bool(outputs))
    if not outputs and spec.layer == CONVOLUTION:
        cause = "No Q follows them directly, and there is no int8 Conv with a float output."
        yield cause, "Fold any BatchNormalization, and put a Q and a DQ straight after the Conv or its Relu."
    if outputs and (len(readers) > 1 or (clamp or node).outputs[0].is_graph_output()):
        cause = "Their output is read by something besides its Q, so it has to exist in float."
        yield cause, "Attach the other readers, or the graph output, after the DQ."
    if outputs and clamp:
        cause = "A Relu or Clip before their Q cannot be dropped, since the Q's range reaches beyond its bounds."
        yield cause, "Give that Q a range within the bounds: after a Relu, uint8 with zero point 0."
    if _runs_on_codes(node) and len(set(scales)) > 1:
        cause = "They only move data, but their input and output have different scales."
        yield cause, "Share one scale and zero point."
    if not layer and not _runs_on_codes(node) and len(activations) < len(inputs):
        yield _FLOAT_OPERAND


def _is_signed_with_fan_out(node: ir.Node | None) -> bool:
    if node is None or not is_quantizer(node) or not (params := conversion_scale(node)) or params.dtype != np.int8:
        return False
    results = [reader.outputs[0] for reader in node.outputs[0].consumers()]
    return sum(len(value.uses()) + value.is_graph_output() for value in results) > 1


def _layer_faults(node: ir.Node, inputs: list[ir.Node], *, has_output_q: bool) -> Iterator[Fault]:
    weight, bias, is_product = inputs[1], input_at(node, 2), spec_of(node).layer == PRODUCT
    if is_per_channel(weight):
        rank = len(shape_of(input_at(weight, 0)) or (0, 0))
        wanted = 1 if is_product and not attribute(node, "transB", 0) else 0
        direct = weight.outputs[0] is input_at(node, 1)
        if attribute(weight, "axis", 1) % rank != wanted or not direct or (is_product and rank > 2):
            yield "Their weight scales do not run along the output channels.", "Use one scale per output channel."
    if bias is not None and (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)) != (1.0, 1.0):
        yield "They have a bias and an alpha or beta other than 1.", "Fold alpha and beta into the constants."
    if is_product and spec_of(node).has_bias_input and any(input_at(source, 2) is None for source in inputs):
        yield "A DQ leaves out its zero point, which the int8 Gemm needs.", "Write it, even where it is 0."
    stored, reader = dequantizer_of(bias), sole_reader(node.outputs[0])
    if stored and _is_unfit_bias(stored, inputs):
        yield "Their bias is not int32 with a scale of input scale times weight scale.", "Write the bias in that form."
    has_addend = bias is not None or (reader is not None and kernel_spec(reader.op_type).joins_branches)
    if is_product and has_addend and not stored and not has_output_q:
        cause = "They run as a Gemm with a float addend and no Q after it, for which there is no int8 kernel."
        yield cause, "Store the bias as int32 behind a DQ, or quantize the output."


def _is_unfit_bias(stored: ir.Node, inputs: list[ir.Node]) -> bool:
    if (codes := weight_codes(stored.outputs[0])) is not None and codes.dtype != np.int32:
        return True
    x, w, b = (constant(input_at(step, 1)) for step in (*inputs, stored))
    if x is None or w is None or b is None or x.size != 1 or w.size != b.size:
        return False
    return not np.allclose(b.ravel(), x.item() * w.ravel(), _BIAS_SCALE_TOLERANCE, 0)
