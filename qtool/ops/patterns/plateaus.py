"""Where the function that reads a tensor is flat. Codes spent on values out there are wasted."""

import math

import onnx_ir as ir

from qtool.graph.query import attribute, op_of, sole_reader
from qtool.ops.table import spec_of

WHOLE_LINE = -math.inf, math.inf
# Below this an 8-bit Sigmoid gives 0, and a float SiLU is within 0.01 of it: less than the rounding of its input.
_SILU_FLAT_BELOW = -6.5


def useful_range(value: ir.Value) -> tuple[float, float]:
    readers = value.consumers()
    gate = next((node for node in readers if spec_of(node).flat_outside or spec_of(node).is_ramp), None)
    if gate is None or value.is_graph_output():
        return WHOLE_LINE
    low, high = _bounds(gate)
    if len(readers) == 1:
        return low, high
    # x * gate(x), as in SiLU and hard-swish, is flat only where the gate is shut.
    gated = len(readers) == 2 and "Sigmoid" in op_of(gate) and sole_reader(gate.outputs[0], "Mul") in readers
    return (max(low, _SILU_FLAT_BELOW) if op_of(gate) == "Sigmoid" else low, math.inf) if gated else WHOLE_LINE


def _bounds(gate: ir.Node) -> tuple[float, float]:
    if bounds := spec_of(gate).flat_outside:
        return bounds
    slope, middle = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
    return (-middle / slope, (1 - middle) / slope) if slope > 0 and 0 < middle < 1 else WHOLE_LINE
