"""QDQ groups that onnxruntime runs in float, and the reason for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.analysis.findings.evidence import Evidence, names
from qtool.analysis.matching import is_layer
from qtool.analysis.quantized import conversion_grid, dequantizer_of, is_per_channel, quantizer, weight_codes
from qtool.analysis.report import Finding, Severity
from qtool.analysis.subject import Subject
from qtool.analysis.wording import tally
from qtool.graph.query import attribute, constant, input_at, is_constant, name_of, producer, shape_of, sole_reader

_ARITHMETIC = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"}
_MOVEMENT = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Split", "Expand", "Tile"}
_NOTABLE_SHARE = 0.02
_BIAS_SCALE_TOLERANCE = 0.01


class Cause(NamedTuple):
    cause: str
    remedy: str


_SIGNED = Cause(
    "Their activations are int8, not uint8, and a tensor has several readers; onnxruntime then fuses neither its "
    "producer nor its readers.",
    "Quantize activations as uint8, as qtool quantize does.",
)
_WIDE = Cause(
    "Their tensors are not 8-bit integers, and no kernel takes those.", "Use uint8 activations, int8 weights."
)
_WEIGHT_ONLY = Cause(
    "Only some of their inputs are quantized, and an int8 kernel needs both operands.",
    "Quantize the other input too, or store the weight as int8, Cast, Mul, which is folded at load.",
)
_PER_CHANNEL = Cause(
    "An activation has a scale for each channel, and the kernels take only one.", "Quantize activations per tensor."
)
_OUTSIDE = Cause("A DQ is outside the subgraph that reads it.", "Put each DQ in the same graph as its reader.")
_OVERRIDABLE = Cause(
    "Their scales or weights are also listed as graph inputs, so they do not count as constants.",
    "Remove the initializers from the graph's inputs.",
)
_AXIS = Cause("Their weight scales do not run along the output channels.", "Use one scale per output channel.")
_BIAS = Cause("Their bias is not int32 with a scale of input scale times weight scale.", "Write the bias in that form.")
_SECOND_READER = Cause(
    "Their output is read by something besides its Q, so it has to exist in float.",
    "Attach the other readers, or the graph output, after the DQ.",
)
_NO_OUTPUT_Q = Cause(
    "No Q follows them directly, and there is no int8 Conv with a float output.",
    "Fold any BatchNormalization, and put a Q and a DQ straight after the Conv or its Relu.",
)
_CLAMP = Cause(
    "A Relu or Clip before their Q cannot be dropped, since the Q's range reaches beyond its bounds.",
    "Give that Q a range within the bounds: after a Relu, uint8 with zero point 0.",
)
_SCALED_GEMM = Cause("They have a bias and an alpha or beta other than 1.", "Fold alpha and beta into the constants.")
_NO_ZERO_POINT = Cause("A DQ leaves out its zero point, which the int8 Gemm needs.", "Write it, even where it is 0.")
_FLOAT_ADDEND = Cause(
    "They run as a Gemm with a float addend and no Q after it, for which there is no int8 kernel.",
    "Store the bias as int32 behind a DQ, or quantize the output.",
)
_FLOAT_OPERAND = Cause(
    "One operand is float, int8 or per-channel, where the kernel takes uint8 with one scale.",
    "Quantize every operand, constants too, as per-tensor uint8.",
)
_RESCALED = Cause(
    "They only move data, but their input and output have different scales.", "Share one scale and zero point."
)
_UNKNOWN = Cause(
    "onnxruntime has no int8 kernel for this form.", "Quantize with qtool, or remove their Q and DQ nodes."
)
_NO_FUSION = {
    "ConvTranspose": Cause("onnxruntime has no int8 ConvTranspose.", "Remove their Q and DQ nodes."),
    "LSTM": Cause("QDQ around an LSTM never fuses.", "Use DynamicQuantizeLSTM, as qtool quantize does."),
    "GRU": Cause("onnxruntime has no int8 GRU.", "Remove their Q and DQ nodes."),
    "RNN": Cause("onnxruntime has no int8 RNN.", "Remove their Q and DQ nodes."),
}


def find(evidence: Evidence) -> Iterator[Finding]:
    kernels = evidence.subject.execution.kernels
    alike: dict[Cause, list[ir.Node]] = defaultdict(list)
    for node, cause in unfused_groups(evidence).items():
        alike[cause].append(node)
    for why, nodes in alike.items():
        sources = (source for node in nodes for source in map(_source, node.inputs) if source is not None)
        share, words = evidence.weigh([*nodes, *(s for s in sources if kernels[s].op == "DequantizeLinear")])
        severity: Severity = "warning" if share >= _NOTABLE_SHARE else "note"
        title = f"QDQ did not fuse: {tally((node.op_type for node in nodes), 2)} in float{words}"
        yield Finding("unfused", severity, title, why.cause, why.remedy, names(nodes), share)


def unfused_groups(evidence: Evidence) -> dict[ir.Node, Cause]:
    subject = evidence.subject
    return {
        node: cause
        for node, kernel in subject.execution.kernels.items()
        if kernel.runs and not kernel.int8 and kernel.op != "MatMulNBits"
        if not evidence.float_by_choice(node) and _asks_for_int8(node, evidence)
        if (cause := _diagnose(node, subject)) is not _UNKNOWN or node.op_type not in _MOVEMENT
    }


def _asks_for_int8(node: ir.Node, evidence: Evidence) -> bool:
    if is_layer(node.op_type):
        return name_of(node) in evidence.decisions or _source(input_at(node, 1)) is not None
    if node.op_type not in _ARITHMETIC and node.op_type not in _MOVEMENT:
        return False
    activations = [value for value in _operands(node) if not evidence.subject.is_fixed(value)]
    return bool(activations) and all(map(dequantizer_of, activations)) and any(map(quantizer, _after(node)[1]))


def _source(value: ir.Value | None) -> ir.Node | None:
    """The DQ behind an operand, which a weight may reach through a Transpose."""
    turn = producer(value, "Transpose")
    return dequantizer_of(input_at(turn, 0) if turn and weight_codes(value) is not None else value)


def _operands(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs[: 1 if node.op_type in _MOVEMENT else 2 if is_layer(node.op_type) else None])


def _after(node: ir.Node) -> tuple[ir.Node | None, list[ir.Node]]:
    """The Relu or Clip that follows a node, if any, and the readers after that."""
    clamp = sole_reader(node.outputs[0], "Relu", "Clip")
    return clamp, list((clamp or node).outputs[0].consumers())


def _diagnose(node: ir.Node, subject: Subject) -> Cause:
    if node.op_type in _NO_FUSION:
        return _NO_FUSION[node.op_type]
    sources = [_source(value) for value in _operands(node)]
    inputs = [source for source in sources if source is not None]
    outputs = [reader for reader in _after(node)[1] if quantizer(reader)]
    activations = [source for source in inputs if not subject.is_fixed(source.outputs[0])]
    grids = [grid for grid in map(conversion_grid, (*activations, *outputs)) if grid]
    if len(inputs) < len(sources):
        return _WEIGHT_ONLY if is_layer(node.op_type) else _FLOAT_OPERAND
    if any(grid.dtype.itemsize > 1 for grid in grids):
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
    if node.op_type in _MOVEMENT:
        return _RESCALED if len(set(grids)) > 1 else _UNKNOWN
    return _FLOAT_OPERAND if len(activations) < len(inputs) else _UNKNOWN


def _is_signed_with_fan_out(node: ir.Node | None) -> bool:
    if node is None or not quantizer(node) or not (grid := conversion_grid(node)) or grid.dtype != np.int8:
        return False
    results = [reader.outputs[0] for reader in node.outputs[0].consumers()]
    return sum(len(value.uses()) + value.is_graph_output() for value in results) > 1


def _layer_fault(node: ir.Node, inputs: list[ir.Node]) -> Cause | None:
    weight, bias = inputs[1], input_at(node, 2)
    if is_per_channel(weight):
        rank = len(shape_of(input_at(weight, 0)) or (0, 0))
        wanted = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
        direct = weight.outputs[0] is input_at(node, 1)
        if attribute(weight, "axis", 1) % rank != wanted or not direct or (node.op_type != "Conv" and rank > 2):
            return _AXIS
    if bias is not None and (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)) != (1.0, 1.0):
        return _SCALED_GEMM
    if node.op_type == "Gemm" and any(input_at(source, 2) is None for source in inputs):
        return _NO_ZERO_POINT
    if stored := dequantizer_of(bias):
        codes = weight_codes(bias)
        x, w, b = (constant(input_at(step, 1)) for step in (*inputs, stored))
        if codes is not None and codes.dtype != np.int32:
            return _BIAS
        if x is not None and w is not None and b is not None and x.size == 1 and w.size == b.size:
            return None if np.allclose(b.ravel(), x.item() * w.ravel(), _BIAS_SCALE_TOLERANCE, 0) else _BIAS
    elif node.op_type != "Conv" and (bias is not None or sole_reader(node.outputs[0], "Add")):
        return None if any(map(quantizer, _after(node)[1])) else _FLOAT_ADDEND
    return None


def _output_fault(node: ir.Node) -> Cause | None:
    clamp, readers = _after(node)
    if not any(map(quantizer, readers)):
        return _NO_OUTPUT_Q if node.op_type == "Conv" else None
    if len(readers) > 1 or (clamp or node).outputs[0].is_graph_output():
        return _SECOND_READER
    return _CLAMP if clamp else None
