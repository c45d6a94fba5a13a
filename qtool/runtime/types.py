"""The element types that only onnxruntime knows."""

from __future__ import annotations

import onnx_ir as ir

from qtool.graph.query import defined_in
from qtool.runtime.session import RuntimeRefusal, Session, unoptimized


def ask_runtime_for_types(model: ir.Model) -> None:
    """Fill in the types that onnx cannot infer, such as those after onnxruntime's own operators."""
    if all(value.type is not None for value in defined_in(model.graph) if value.name):
        return
    copy = model.clone()
    copy.graph.outputs.extend(value for value in defined_in(copy.graph) if value.name and value.type is None)
    try:
        reported = {output.name: output.type for output in Session(copy, 1, unoptimized).runtime.get_outputs()}
    except RuntimeRefusal:
        return
    for value in defined_in(model.graph):
        if value.type is None and reported.get(value.name) == "tensor(float)":
            value.type = ir.TensorType(ir.DataType.FLOAT)
