"""Reads scales, ranges and weight codes from a quantized graph, in any of the forms that quantizers write."""

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, constant, input_at, is_constant, producer, scalar, shape_of, top_graphs
from qtool.numerics.ranges import QuantParams
from qtool.ops.kernels import DEQUANTIZE, QUANTIZE, kernel_spec
from qtool.ops.spec import RUNTIME_DOMAIN, Movement
from qtool.ops.table import spec_of, spec_of_kernel


def is_quantized(model: ir.Model) -> bool:
    ops = {node.op_type for graph in top_graphs(model) for node in graph.all_nodes()}
    return any(spec_of_kernel(op).converts or kernel_spec(op).integer or kernel_spec(op).blocked for op in ops)


def is_quantizer(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == QUANTIZE


def dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    return producer(value, DEQUANTIZE, f"{RUNTIME_DOMAIN}.{DEQUANTIZE}")


def transposer_of(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if spec_of(node).movement is Movement.PERMUTES else None


def output_scale(node: ir.Node) -> QuantParams | None:
    """Return the scale and zero point of a node that writes integer codes with one constant scale."""
    position = kernel_spec(node.op_type).output_scale
    return None if position is None else _scale_at(node, position)


def conversion_scale(node: ir.Node) -> QuantParams | None:
    """Return the scale and zero point of a Q or a DQ with one constant scale."""
    return _scale_at(node, 1)


def _scale_at(node: ir.Node, position: int) -> QuantParams | None:
    scale, zero = scalar(_past_no_ops(input_at(node, position))), constant(_past_no_ops(input_at(node, position + 1)))
    if zero is None:
        zero = np.zeros((), ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8).numpy())
    if scale is None or zero.size != 1 or zero.dtype.kind not in "iu":
        return None
    return QuantParams(scale, int(zero.item()), zero.dtype.type)


def _past_no_ops(value: ir.Value | None) -> ir.Value | None:
    """Return the value behind any Identities and Casts that change nothing, which PyTorch puts after constants."""
    while value is not None and (step := value.producer()):
        spec, source = kernel_spec(step.op_type), input_at(step, 0)
        if not (spec.vanishes or (spec.casts and source is not None and source.dtype in (None, attribute(step, "to")))):
            break
        value = source
    return value


def weight_codes(value: ir.Value | None) -> np.ndarray | None:
    """Return the integer codes of a weight, whether they are stored or made by a Q on a float constant."""
    value = _past_no_ops(value)
    if turn := transposer_of(value):
        codes = weight_codes(input_at(turn, 0))
        return None if codes is None else codes.transpose(attribute(turn, "perm"))
    if dequantizer := dequantizer_of(value):
        return weight_codes(input_at(dequantizer, 0))
    if step := producer(value, QUANTIZE):
        return _quantize_constant(step)
    array = constant(value)
    return array if array is not None and array.dtype.kind in "iu" else None


def _quantize_constant(node: ir.Node) -> np.ndarray | None:
    weight, scale, zero = (constant(_past_no_ops(input_at(node, index))) for index in range(3))
    if weight is None or scale is None or zero is None or zero.dtype.kind not in "iu" or scale.ndim > 1:
        return None
    shape = [1] * weight.ndim
    if scale.size > 1:
        shape[attribute(node, "axis", 1)] = -1
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        codes = np.nan_to_num(np.rint(weight / scale.reshape(shape))) + zero.reshape(shape)
    return np.clip(codes, limits.min, limits.max).astype(zero.dtype)


def is_per_channel(conversion: ir.Node) -> bool:
    scale = _past_no_ops(input_at(conversion, 1))
    return is_constant(scale) and any(size != 1 for size in shape_of(scale) or ())
