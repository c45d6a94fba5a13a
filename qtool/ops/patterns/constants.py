"""What is fixed about a node in advance: the bounds of a clamp, the value of a fill, a quantization of its own."""

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, constant, input_at, is_constant, op_of, producer


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the bounds of a Relu or Clip, if they are constant."""
    if op_of(node) == "Relu":
        return 0.0, np.inf
    given = [input_at(node, position) for position in (1, 2)]
    if not all(value is None or is_constant(value) for value in given):
        return None
    low, high = (constant(value) for value in given)
    return -np.inf if low is None else float(low.item()), np.inf if high is None else float(high.item())


def fill_of(value: ir.Value | None) -> float | None:
    """Return the one value in a tensor that a ConstantOfShape makes."""
    if (node := producer(value, "ConstantOfShape")) is None:
        return None
    fill = attribute(node, "value")
    return 0.0 if fill is None else float(fill.numpy().item())


def is_quantized_already(node: ir.Node) -> bool:
    """Return whether the node is a Q or a DQ that the model came with, or takes its weight from one."""
    return op_of(node) in ("QuantizeLinear", "DequantizeLinear") or bool(
        producer(input_at(node, 1), "DequantizeLinear")
    )


def before_scaling(value: ir.Value | None) -> ir.Value | None:
    """Return the integers from which a Cast and a Mul make the value, if they do."""
    cast = producer(scaled.inputs[0], "Cast") if (scaled := producer(value, "Mul")) else None
    return cast.inputs[0] if cast else None
