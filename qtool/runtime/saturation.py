"""Running a model that has int8 weights so that its outputs do not depend on the CPU.

x86 CPUs without VNNI add two neighbouring products in 16 bits, and clamp the sum. qtool's own weights leave room for
that. Those of a quantization-aware export or of another tool need not, and such a model can be the reference.
"""

import functools
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qtool.graph.query import input_at, top_graphs
from qtool.runtime.session import Configure, RuntimeRefusal, Session
from qtool.runtime.streamed import open_session

_LARGEST_PAIR = """
<ir_version: 8, opset_import: ["": 13]>
probe (uint8[1, 2] x) => (int32[1, 1] y) <int8[2, 1] w = {127, 127}> { y = MatMulInteger(x, w) }
"""
# The positions of the weights and of their zero point, in the operators that may leave the zero point out.
_OPTIONAL_ZERO_POINTS = {
    "DequantizeLinear": (0, 2),
    "MatMulInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
}


@functools.cache
def can_saturate() -> bool:
    """Return whether onnxruntime's int8 kernels clamp the sum of two products on this CPU."""
    session = Session(ir.from_onnx_text(_LARGEST_PAIR), 1)
    return session.run({"x": np.full((1, 2), 255, np.uint8)})["y"].item() != 2 * 255 * 127


def open_without_saturation(model: ir.Model, threads: int = 0, configure: Configure | None = None) -> Session:
    """Return a session that computes what a CPU with VNNI would. A model without int8 weights runs as by default."""

    def open_with(option: str) -> Session:
        def set_options(options: ort.SessionOptions) -> None:
            options.add_session_config_entry(option, "1")
            if configure:
                configure(options)

        return open_session(model, threads, set_options)

    # This option loads int8 weights as uint8 where they could saturate. onnxruntime refuses it if two layers share a
    # weight or a zero point, and most of its releases abort the process if a weight has no zero point.
    if not any(_lacks_zero_point(node) for graph in top_graphs(model) for node in graph.all_nodes()):
        with suppress(RuntimeRefusal):
            return open_with("session.x64quantprecision")
    # Left unfused, the layers between Q and DQ nodes run in float.
    return open_with("session.disable_quant_qdq") if can_saturate() else open_session(model, threads, configure)


def _lacks_zero_point(node: ir.Node) -> bool:
    if node.op_type not in _OPTIONAL_ZERO_POINTS:
        return False
    weights, zero_point = (input_at(node, position) for position in _OPTIONAL_ZERO_POINTS[node.op_type])
    return zero_point is None and weights is not None and weights.dtype in (ir.DataType.INT8, None)
