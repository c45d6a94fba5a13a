"""Outputs that are joined from several tensors, such as a detector's boxes and scores."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, constant, is_constant, is_float, name_of, op_of, operand, producer, reachable
from qtool.ops.table import spec_of

_SCALING = ("Mul", "Div", "Add", "Sub")  # with a constant, each element stays where it is


def joined_from(output: ir.Value) -> list[ir.Value]:
    """Return the output and the tensors that are only rearranged or scaled to make it, if a Concat joins them."""
    found = reachable([output], _sources, depth=12)
    numeric = is_float(output) or output.dtype == ir.DataType.FLOAT16
    return found if numeric and any(producer(value, "Concat") for value in found) else []


def origins(value: ir.Value, known: list[ir.Value], shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
    """Return for each element of the value the index in `known` of the tensor that it came from."""
    shape = shapes[name_of(value)] if (array := constant(value)) is None else array.shape
    sources, node = _sources(value), value.producer()
    if node is None or not sources or not all(source in known for source in sources):
        return np.full(shape, known.index(value), np.uint16)
    parts = [origins(source, known, shapes) for source in sources]
    if node.op_type == "Concat":
        return np.concatenate([part for part in parts if part.size] or parts[:1], attribute(node, "axis")).reshape(
            shape
        )
    if op_of(node) in _SCALING:
        return np.broadcast_to(parts[0], shape)
    return parts[0].transpose(attribute(node, "perm")) if node.op_type == "Transpose" else parts[0].reshape(shape)


def _sources(value: ir.Value) -> list[ir.Value]:
    if node := producer(value, "Concat"):
        return [source for source in node.inputs if source is not None]
    if node := producer(value, *_SCALING):
        varying = [
            source for source in node.inputs if source and not (is_constant(source) or producer(source, "Constant"))
        ]
        return varying if len(varying) == 1 else []
    node = value.producer()
    return [operand(node, 0)] if node and (spec_of(node).moves_data or op_of(node) == "Cast") else []
