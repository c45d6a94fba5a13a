"""Where the function that reads a tensor is flat. Codes spent on values out there are wasted."""

from __future__ import annotations

import math

import onnx_ir as ir

from qtool.graph.query import attribute, op_of, sole_reader

WHOLE_LINE = -math.inf, math.inf
# Beyond these bounds the function is within about 1e-4 of its limit.
_BOUNDS = {"Gelu": (-4.0, math.inf), "HardSwish": (-3.0, math.inf), "Tanh": (-5.0, 5.0), "Sigmoid": (-11.0, 11.0)}
# Below this an 8-bit Sigmoid gives 0, and a float SiLU is within 0.01 of it: less than the rounding of its input.
_SILU_SHUT = -6.5


def useful_range(value: ir.Value) -> tuple[float, float]:
    readers = value.consumers()
    gate = next((node for node in readers if op_of(node) in (*_BOUNDS, "HardSigmoid")), None)
    if gate is None or value.is_graph_output():
        return WHOLE_LINE
    low, high = _bounds(gate)
    if len(readers) == 1:
        return low, high
    # x * gate(x), as in SiLU and hard-swish, is flat only where the gate is shut.
    gated = len(readers) == 2 and "Sigmoid" in op_of(gate) and sole_reader(gate.outputs[0], "Mul") in readers
    return (max(low, _SILU_SHUT) if op_of(gate) == "Sigmoid" else low, math.inf) if gated else WHOLE_LINE


def _bounds(gate: ir.Node) -> tuple[float, float]:
    if op_of(gate) != "HardSigmoid":
        return _BOUNDS[op_of(gate)]
    slope, middle = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
    return (-middle / slope, (1 - middle) / slope) if slope > 0 and 0 < middle < 1 else WHOLE_LINE
