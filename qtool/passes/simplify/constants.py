"""Folds constants: computes ahead whatever does not depend on the inputs' values."""

import math

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    RANDOM_OPS,
    attribute,
    bodies,
    constant,
    constant_at,
    is_constant,
    name_of,
    op_of,
    operand,
    opset_of,
    producer,
    shape_of,
)
from qtool.graph.shapes import infer_node
from qtool.limits import MAX_FOLDED_BYTES
from qtool.passes.standard.default_inputs import reads_default
from qtool.passes.standard.normalize import replace_with_constant
from qtool.runtime.session import RuntimeRefusal, Session, unoptimized

_NEVER = RANDOM_OPS | {"Dropout"}
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear"}  # folding them undoes a quantization that the model has
# A result may be this much larger than its inputs; beyond that, the file is smaller with the node in it.
_GROWTH, _SLACK_BYTES = 4, 16 << 10


class ConstantTooLarge(Exception):
    """onnxruntime would compute this constant while loading the model, and exhaust the memory."""


def fold_constants(model: ir.Model, *, conversions_too: bool = False) -> bool:
    """Fold in one sweep, in which each new constant refines the shapes after it. Return whether anything changed."""
    editor, never = Editor(model), _NEVER if conversions_too else _NEVER | _CONVERSIONS
    refined: set[ir.Value | None] = set()
    unfolded: set[ir.Value | None] = set()
    cache: dict[str, list[np.ndarray] | None] = {}
    for node in model.graph.all_nodes():
        if node.graph is None or node.domain or node.op_type in never or any(True for _ in bodies(node)):
            continue
        if reads_default(node):
            continue
        inputs = [value for value in node.inputs if value is not None]
        fixed = all(is_constant(value) or value in unfolded for value in inputs)
        if fixed or refined.intersection(inputs):
            before = [shape_of(value) for value in node.outputs]
            infer_node(node, opset_of(model))
            refined.update(v for v, old in zip(node.outputs, before, strict=True) if shape_of(v) != old)
        results = _known_shape(node)
        if results is None and fixed:
            if _stays_small(node) and all(map(is_constant, inputs)):
                results = _evaluate(node, model, cache)
            if results is None:
                unfolded.update(node.outputs)
        if results is not None and not (node.op_type == "Identity" and node.outputs[0].is_graph_output()):
            for value, array in zip(node.outputs, results, strict=True):
                readers = value.uses()
                if node.graph is not None and (readers or value.is_graph_output()):
                    replace_with_constant(editor, value, ir.Tensor(array))
                    refined.update(reader.inputs[index] for reader, index in readers)
    return bool(refined)


def _known_shape(node: ir.Node) -> list[np.ndarray] | None:
    """Return the result of a Shape, or of a Gather from one, if the axes in question are static."""
    source = node if op_of(node) == "Shape" else producer(node.inputs[0], "Shape") if op_of(node) == "Gather" else None
    if source is None or (shape := shape_of(source.inputs[0])) is None:
        return None
    sizes = np.array([-1 if size is None else size for size in shape], np.int64)
    sizes = sizes[attribute(source, "start", 0) : attribute(source, "end")]
    if source is not node:
        indices = constant(node.inputs[1])
        if indices is None or not ((-len(sizes) <= indices) & (indices < len(sizes))).all():
            return None
        sizes = np.asarray(sizes[indices])
    return [sizes] if (sizes >= 0).all() else None


def _stays_small(node: ir.Node) -> bool:
    read = sum(value.const_value.nbytes for value in node.inputs if value is not None and value.const_value is not None)
    written = 0.0
    for value in node.outputs:
        shape = shape_of(value)
        if shape is None or value.dtype is None or not isinstance(value.type, ir.TensorType):
            return False
        if value.dtype == ir.DataType.STRING:
            return False
        written += math.prod(size or 0 for size in shape) * value.dtype.itemsize
    if written > max(MAX_FOLDED_BYTES, _GROWTH * read):
        raise ConstantTooLarge(
            f"node '{node.name}' builds a constant of {written / 2**30:,.1f} GB, "
            f"over the limit of {MAX_FOLDED_BYTES >> 30} GB"
        )
    return written <= _GROWTH * read + _SLACK_BYTES


def _evaluate(node: ir.Node, model: ir.Model, cache: dict[str, list[np.ndarray] | None]) -> list[np.ndarray] | None:
    if node.op_type == "Identity":
        return [constant_at(node, 0)]
    arrays = [constant(value) for value in node.inputs]
    # Exporters repeat the same few index computations thousands of times.
    small = all(array is None or array.size <= 16 for array in arrays) and node.op_type != "ConstantOfShape"
    contents = [None if a is None else (a.dtype, a.shape, a.tobytes()) for a in arrays] if small else None
    key = repr((node.op_type, list(node.attributes.values()), len(node.outputs), contents))
    if not small:
        return _run_alone(node, arrays, model)
    if key not in cache:
        cache[key] = _run_alone(node, arrays, model)
    return cache[key]


def _run_alone(node: ir.Node, arrays: list[np.ndarray | None], model: ir.Model) -> list[np.ndarray] | None:
    feed = {f"in{index}": array for index, array in enumerate(arrays) if array is not None}
    inputs = [None if a is None else ir.val(f"in{i}", operand(node, i).dtype) for i, a in enumerate(arrays)]
    outputs = [ir.Value(name=f"out{index}") for index in range(len(node.outputs))]
    alone = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs)
    graph = ir.Graph(
        [value for value in inputs if value is not None], outputs, nodes=[alone], opset_imports={"": opset_of(model)}
    )
    try:
        results = Session(ir.Model(graph, ir_version=model.ir_version), 1, unoptimized).run(feed)
    except RuntimeRefusal:
        return None
    # Results that come back in another type, such as 8-bit floats, are left to the runtime.
    found = [results[name_of(value)] for value in outputs]
    same = all(v.dtype is not None and a.dtype == v.dtype.numpy() for v, a in zip(node.outputs, found, strict=True))
    return found if same else None
