"""Declares that both sides of a residual Add have one shape.

onnxruntime adds inside the float convolution before it only if it can tell that. With dynamic image sizes it cannot.
"""

import onnx_ir as ir

from qtool.graph.query import attribute, op_of, producer, scalar, shape_of
from qtool.ops.table import spec_of


def residual_shapes(model: ir.Model) -> dict[ir.Value, ir.Shape]:
    """Return the shapes to declare. The model's shapes must be inferred."""
    like: dict[ir.Value, ir.Value] = {}  # the first tensor with the same batch, height and width
    batch: dict[ir.Value, ir.Value] = {}
    declared: dict[ir.Value, ir.Shape] = {}
    numbers: dict[ir.Value, int] = {}
    for node in model.graph:
        tensors = [
            value for value in node.inputs[: 1 if op_of(node) == "Conv" else 2] if value and scalar(value) is None
        ]
        keeps_batch = spec_of(node).channel_wise or op_of(node) == "Conv"
        if not keeps_batch or any(len(shape_of(value) or ()) != 4 for value in tensors):
            continue
        if len(batches := {batch.get(value, value) for value in tensors}) != 1:
            continue
        output = node.outputs[0]
        batch[output] = batches.pop()
        extents = {like.get(value, value) for value in tensors if (shape_of(value) or ())[2:] != (1, 1)}
        if len(extents) != 1 or not _keeps_extent(node):
            continue
        like[output] = extents.pop()
        shapes = {shape_of(value) for value in tensors}
        if (
            op_of(node) == "Add"
            and len(tensors) == 2
            and len(shapes) == 1
            and any(producer(v, "Conv") for v in tensors)
        ):
            number, shape = numbers.setdefault(like[output], len(numbers)), shapes.pop() or ()
            if None in shape and shape[1] and not any(v.is_graph_input() or v.is_graph_output() for v in tensors):
                axes = [f"extent{number}_{axis}" if size is None else size for axis, size in enumerate(shape)]
                declared |= dict.fromkeys(tensors, ir.Shape(axes))
    return declared


def _keeps_extent(node: ir.Node) -> bool:
    if op_of(node) != "Conv":
        return "Pool" not in node.op_type
    kernel = (shape_of(node.inputs[1]) or ())[2:]
    if len(kernel) != 2 or set(attribute(node, "strides", [1])) != {1}:
        return False
    pads, dilations = attribute(node, "pads", [0] * 4), attribute(node, "dilations", [1, 1])
    reach = [((size or 0) - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    return attribute(node, "auto_pad", "").startswith("SAME") or reach == [pads[0] + pads[2], pads[1] + pads[3]]
