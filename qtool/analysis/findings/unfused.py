"""Finds the QDQ groups that onnxruntime runs in float, and the reason for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.analysis.execution.inspected import InspectedModel
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.quantized import (
    conversion_scale,
    dequantizer_of,
    is_per_channel,
    is_quantizer,
    transposer_of,
    weight_codes,
)
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import tally
from qtool.graph.query import attribute, constant, input_at, is_constant, name_of, shape_of, sole_reader
from qtool.ops.kernels import CLAMPS, DEQUANTIZE, QdqFusion, is_layer, kernel_spec
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of

_NOTABLE_SHARE = 0.02
_BIAS_SCALE_TOLERANCE = 0.01


class FusionFault(NamedTuple):
    cause: str
    remedy: str


_SIGNED = FusionFault(
    "Their activations are int8, not uint8, and a tensor has several readers; onnxruntime then fuses neither its "
    "producer nor its readers.",
    "Quantize activations as uint8, as qtool quantize does.",
)
_WIDE = FusionFault(
    "Their tensors are not 8-bit integers, and no kernel takes those.", "Use uint8 activations, int8 weights."
)
_WEIGHT_ONLY = FusionFault(
    "Only some of their inputs are quantized, and an int8 kernel needs both operands.",
    "Quantize the other input too, or store the weight as int8, Cast, Mul, which is folded at load.",
)
_PER_CHANNEL = FusionFault(
    "An activation has a scale for each channel, and the kernels take only one.", "Quantize activations per tensor."
)
_OUTSIDE = FusionFault("A DQ is outside the subgraph that reads it.", "Put each DQ in the same graph as its reader.")
_OVERRIDABLE = FusionFault(
    "Their scales or weights are also listed as graph inputs, so they do not count as constants.",
    "Remove the initializers from the graph's inputs.",
)
_AXIS = FusionFault("Their weight scales do not run along the output channels.", "Use one scale per output channel.")
_BIAS = FusionFault(
    "Their bias is not int32 with a scale of input scale times weight scale.", "Write the bias in that form."
)
_SECOND_READER = FusionFault(
    "Their output is read by something besides its Q, so it has to exist in float.",
    "Attach the other readers, or the graph output, after the DQ.",
)
_NO_OUTPUT_Q = FusionFault(
    "No Q follows them directly, and there is no int8 Conv with a float output.",
    "Fold any BatchNormalization, and put a Q and a DQ straight after the Conv or its Relu.",
)
_CLAMP = FusionFault(
    "A Relu or Clip before their Q cannot be dropped, since the Q's range reaches beyond its bounds.",
    "Give that Q a range within the bounds: after a Relu, uint8 with zero point 0.",
)
_SCALED_GEMM = FusionFault(
    "They have a bias and an alpha or beta other than 1.", "Fold alpha and beta into the constants."
)
_NO_ZERO_POINT = FusionFault(
    "A DQ leaves out its zero point, which the int8 Gemm needs.", "Write it, even where it is 0."
)
_FLOAT_ADDEND = FusionFault(
    "They run as a Gemm with a float addend and no Q after it, for which there is no int8 kernel.",
    "Store the bias as int32 behind a DQ, or quantize the output.",
)
_FLOAT_OPERAND = FusionFault(
    "One operand is float, int8 or per-channel, where the kernel takes uint8 with one scale.",
    "Quantize every operand, constants too, as per-tensor uint8.",
)
_RESCALED = FusionFault(
    "They only move data, but their input and output have different scales.", "Share one scale and zero point."
)
_UNKNOWN = FusionFault(
    "onnxruntime has no int8 kernel for this form.", "Quantize with qtool, or remove their Q and DQ nodes."
)


def find(inspection: Inspection) -> Iterator[Finding]:
    kernels = inspection.inspected.execution.kernels
    alike: dict[FusionFault, list[ir.Node]] = defaultdict(list)
    for node, cause in unfused_groups(inspection).items():
        alike[cause].append(node)
    for why, nodes in alike.items():
        sources = (source for node in nodes for source in map(_source, node.inputs) if source is not None)
        share, words = inspection.weigh([*nodes, *(s for s in sources if kernels[s].op == DEQUANTIZE)])
        severity: Severity = "warning" if share >= _NOTABLE_SHARE else "note"
        title = f"QDQ did not fuse: {tally((node.op_type for node in nodes), 2)} in float{words}"
        yield Finding("unfused", severity, title, why.cause, why.remedy, names(nodes), share)


def unfused_groups(inspection: Inspection) -> dict[ir.Node, FusionFault]:
    inspected = inspection.inspected
    return {
        node: cause
        for node, kernel in inspected.execution.kernels.items()
        if kernel.runs and not kernel.int8 and not kernel_spec(kernel.op).blocked
        if not inspection.float_by_choice(node) and _asks_for_int8(node, inspection)
        if (cause := _diagnose(node, inspected)) is not _UNKNOWN or not _runs_on_codes(node)
    }


def _asks_for_int8(node: ir.Node, inspection: Inspection) -> bool:
    if is_layer(node.op_type):
        return name_of(node) in inspection.decisions or _source(input_at(node, 1)) is not None
    if kernel_spec(node.op_type).qdq is QdqFusion.NONE:
        return False
    activations = [value for value in _operands(node) if not inspection.inspected.is_fixed(value)]
    return bool(activations) and all(map(dequantizer_of, activations)) and any(map(is_quantizer, _after(node)[1]))


def _runs_on_codes(node: ir.Node) -> bool:
    return kernel_spec(node.op_type).qdq is QdqFusion.SAME_SCALE


def _has_addend(node: ir.Node) -> bool:
    reader = sole_reader(node.outputs[0])
    return reader is not None and kernel_spec(reader.op_type).joins_branches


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


def _diagnose(node: ir.Node, inspected: InspectedModel) -> FusionFault:
    spec = spec_of(node)
    if spec.integer_op:
        twin = spec.integer_op.rpartition(".")[2]
        return FusionFault(f"QDQ around an {node.op_type} never fuses.", f"Use {twin}, as qtool quantize does.")
    if is_layer(node.op_type) and spec.layer not in (CONVOLUTION, PRODUCT):
        return FusionFault(f"onnxruntime has no int8 {node.op_type}.", "Remove their Q and DQ nodes.")
    sources = [_source(value) for value in _operands(node)]
    inputs = [source for source in sources if source is not None]
    outputs = [reader for reader in _after(node)[1] if is_quantizer(reader)]
    activations = [source for source in inputs if not inspected.is_fixed(source.outputs[0])]
    scales = [params for params in map(conversion_scale, (*activations, *outputs)) if params]
    if len(inputs) < len(sources):
        return _WEIGHT_ONLY if is_layer(node.op_type) else _FLOAT_OPERAND
    if any(params.dtype.itemsize > 1 for params in scales):
        return _WIDE
    if any(map(is_per_channel, (*activations, *outputs))):
        return _PER_CHANNEL
    if any(source.graph is not node.graph for source in inputs):
        return _OUTSIDE
    makers = (source.inputs[0].producer() for source in activations if source.inputs[0] is not None)
    if any(_is_signed_with_fan_out(maker) for maker in (*makers, *outputs)):
        return _SIGNED
    if any(is_constant(v) and v.is_graph_input() for step in (*inputs, *outputs) for v in step.inputs if v):
        return _OVERRIDABLE
    if is_layer(node.op_type):
        return _layer_fault(node, inputs) or _output_fault(node) or _UNKNOWN
    if fault := _output_fault(node):
        return fault
    if _runs_on_codes(node):
        return _RESCALED if len(set(scales)) > 1 else _UNKNOWN
    return _FLOAT_OPERAND if len(activations) < len(inputs) else _UNKNOWN


def _is_signed_with_fan_out(node: ir.Node | None) -> bool:
    if node is None or not is_quantizer(node) or not (params := conversion_scale(node)) or params.dtype != np.int8:
        return False
    results = [reader.outputs[0] for reader in node.outputs[0].consumers()]
    return sum(len(value.uses()) + value.is_graph_output() for value in results) > 1


def _layer_fault(node: ir.Node, inputs: list[ir.Node]) -> FusionFault | None:
    weight, bias = inputs[1], input_at(node, 2)
    if is_per_channel(weight):
        rank = len(shape_of(input_at(weight, 0)) or (0, 0))
        wanted = 0 if spec_of(node).layer == CONVOLUTION or attribute(node, "transB", 0) else 1
        direct = weight.outputs[0] is input_at(node, 1)
        if attribute(weight, "axis", 1) % rank != wanted or not direct or (spec_of(node).layer == PRODUCT and rank > 2):
            return _AXIS
    if bias is not None and (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)) != (1.0, 1.0):
        return _SCALED_GEMM
    if (
        spec_of(node).layer == PRODUCT
        and spec_of(node).has_bias_input
        and any(input_at(source, 2) is None for source in inputs)
    ):
        return _NO_ZERO_POINT
    if stored := dequantizer_of(bias):
        codes = weight_codes(bias)
        x, w, b = (constant(input_at(step, 1)) for step in (*inputs, stored))
        if codes is not None and codes.dtype != np.int32:
            return _BIAS
        if x is not None and w is not None and b is not None and x.size == 1 and w.size == b.size:
            return None if np.allclose(b.ravel(), x.item() * w.ravel(), _BIAS_SCALE_TOLERANCE, 0) else _BIAS
    elif spec_of(node).layer == PRODUCT and (bias is not None or _has_addend(node)):
        return None if any(map(is_quantizer, _after(node)[1])) else _FLOAT_ADDEND
    return None


def _output_fault(node: ir.Node) -> FusionFault | None:
    clamp, readers = _after(node)
    if not any(map(is_quantizer, readers)):
        return _NO_OUTPUT_Q if spec_of(node).layer == CONVOLUTION else None
    if len(readers) > 1 or (clamp or node).outputs[0].is_graph_output():
        return _SECOND_READER
    return _CLAMP if clamp else None
