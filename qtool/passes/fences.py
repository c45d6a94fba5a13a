"""Keeping onnxruntime's optimizer from undoing the plan, in either direction.

A fence is a Sum of one input. It changes nothing, and is the one such node that the optimizer neither removes nor
looks through.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    behind,
    constant,
    input_at,
    is_constant,
    name_of,
    op_of,
    operand,
    producer,
    rank_of,
    reachable,
    scalar,
    sole_reader,
)
from qtool.numerics.ranges import QuantParams
from qtool.ops.patterns.constants import before_scaling, clamp_bounds
from qtool.ops.table import SPECS

_TRANSPARENT = tuple(op for op, spec in SPECS.items() if spec.passes_qdq)
_PAD_AXES = 3
_CLAMPS = ("Relu", "Clip")
_AFFINE = ("Add", "Mul", "BatchNormalization")
_PRODUCTS = ("Gemm", "MatMul")
_QUANTIZED_AT_LOAD = ("Conv", "ConvTranspose", *_PRODUCTS)
# What the optimizer fuses with the DQs before it and the Q after it, and the inputs that it looks at.
_FUSED = {
    **dict.fromkeys(("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "Resize"), slice(1)),
    **dict.fromkeys(("Add", "Mul", "Concat"), slice(None)),
    **dict.fromkeys(("Conv", *_PRODUCTS), slice(2)),
    "Where": slice(1, 3),
}


def add_fences(editor: Editor, in_int8: Mapping[str, bool], *, has_int8_layers: bool) -> None:
    """Insert fences where they are needed. `in_int8` says which of the planned nodes should run on integers."""
    for node in list(editor.model.graph.all_nodes()):
        # onnxruntime 1.20 fails as it drops such a Clip of a tensor that no node of the same graph makes.
        if op_of(node) == "Clip" and _is_implied(node) and not any(p.graph is node.graph for p in node.predecessors()):
            editor.bypass(node, operand(node, 0))
        elif (position := _input_to_fence(node, in_int8, node.graph is not editor.model.graph)) is not None:
            fence = editor.at(node).op("Sum", [node.inputs[position]], f"{node.name}_fence")
            node.replace_input_with(position, fence)
    if has_int8_layers:
        for node in list(editor.model.graph.all_nodes()):
            if _needs_channels_first(node):
                same = editor.constant(np.zeros(4, np.int64), f"{node.name}_same_shape")
                node.replace_input_with(0, editor.at(node).op("Reshape", [node.inputs[0], same], f"{node.name}_fence"))
            if _names_axes(node):
                _fix_layout(editor.at(node), node)


def _needs_channels_first(node: ir.Node) -> bool:
    """Return whether onnxruntime 1.20 would fail to load after carrying an int8 Conv's layout into this node."""
    return op_of(node) == "Resize" and attribute(node, "mode") == "cubic" and rank_of(node.outputs[0]) == 4


def _names_axes(node: ir.Node) -> bool:
    """Return whether the node has `axes`, which onnxruntime overlooks as it carries an int8 Conv's layout into it."""
    if op_of(node) == "Pad":
        return input_at(node, _PAD_AXES) is not None
    return op_of(node) == "Resize" and "axes" in node.attributes


def _fix_layout(editor: Editor, node: ir.Node) -> None:
    """Put a Flatten and a Reshape, which no layout passes, before the node. A DQ has to stay next to the node."""
    name, dequantize = f"{node.name}_fence", producer(node.inputs[0], "DequantizeLinear")
    if dequantize and scalar(dequantize.inputs[1]) is None:
        dequantize = None
    x = (dequantize or node).inputs[0]
    x = editor.op("Reshape", [editor.op("Flatten", [x], name), editor.op("Shape", [x], name)], name, allowzero=1)
    editor.set_input(node, 0, editor.op("DequantizeLinear", [x, *dequantize.inputs[1:]], name) if dequantize else x)


def _input_to_fence(node: ir.Node, in_int8: Mapping[str, bool], in_subgraph: bool) -> int | None:
    unfuses = _would_unfuse_as_reader(node) or _would_unfuse_as_clamp(node, in_subgraph)
    if unfuses or _would_be_quantized(node) or _would_abort(node):
        return 0
    if in_subgraph and (position := _would_crash_as_choice(node)) is not None:
        return position
    position = _would_unfuse_as_addend(node)
    if position is None and not in_int8.get(name_of(node), True):
        position = _would_be_taken_as_bias(node)
    return _would_be_fused(node, in_int8) if position is None else position


def _would_be_quantized(node: ir.Node) -> bool:
    """Return whether this is a float layer between a DQ and a Q, whose weights the runtime would quantize crudely."""
    if op_of(node) not in _QUANTIZED_AT_LOAD or not is_constant(before_scaling(node.inputs[1]) or node.inputs[1]):
        return False
    pad = producer(node.inputs[0], "Pad")  # which is folded into a Conv
    return _dequantizer((pad or node).inputs[0]) is not None and _reaches_quantize(node)


def _would_be_fused(node: ir.Node, in_int8: Mapping[str, bool]) -> int | None:
    """Return the input to fence, if a node that should stay float stands between its neighbours' DQs and Q."""
    op = op_of(node)
    if in_int8.get(name_of(node), True) or op not in _FUSED:
        return None
    positions = range(len(node.inputs))[_FUSED[op]]
    sources = {i: _dequantizer(node.inputs[i]) for i in positions if op != "Where" or not is_constant(node.inputs[i])}
    if not all(sources.values()) or not (op in _PRODUCTS or _reaches_quantize(node)):
        return None
    # A group that the model came with is meant to fuse.
    if any(source.name in in_int8 for source in sources.values() if source):
        return None
    return next(iter(sources), None)


def _would_unfuse_as_reader(node: ir.Node) -> bool:
    """Return whether this Q is one of several readers of an int8 product, which would then run in float."""
    if op_of(node) != "QuantizeLinear":
        return False
    value, shared = operand(node, 0), False
    while True:
        shared |= len(value.uses()) > 1 or value.is_graph_output()
        if source := producer(value, *_TRANSPARENT, *_CLAMPS):
            value = operand(source, 0)
            continue
        add = producer(value, "Add")
        products = [x for x in add.inputs if producer(x, "MatMul")] if add else [value]
        return shared and any(map(_is_int8_product, products))


def _would_unfuse_as_clamp(node: ir.Node, in_subgraph: bool) -> bool:
    """Return whether this Relu or Clip is all that reads an int8 product, which would then run in float.

    The product stays int8 if a Q follows that clamps as much. In a subgraph, onnxruntime 1.26 then fails to load.
    """
    if op_of(node) not in _CLAMPS:
        return False
    value = operand(node, 0)
    if any(op_of(reader) not in _CLAMPS for reader in value.consumers()):  # equal clamps are merged into one reader
        return False
    add = producer(value, "Add")
    if not _is_int8_product(value) and not (add and _becomes_gemm(add) is not None):
        return False
    if len(value.uses()) > 1 or value.is_graph_output() or in_subgraph:
        return True
    return not _is_implied(node)


def _is_implied(clamp: ir.Node) -> bool:
    """Return whether the one reader of a Relu or Clip is a Q that clamps as much."""
    quantize, bounds = sole_reader(clamp.outputs[0], "QuantizeLinear"), clamp_bounds(clamp)
    scale, zero_point = (constant(input_at(quantize, position)) if quantize else None for position in (1, 2))
    if bounds is None or scale is None or zero_point is None or scale.size != 1:
        return False
    params = QuantParams(scale.item(), zero_point.item(), zero_point.dtype.type)
    return params.dtype in (np.uint8, np.int8) and params.lies_within(*bounds)


def _would_unfuse_as_addend(node: ir.Node) -> int | None:
    """Return the input that is an int8 product which would run in float, once merged with an Add of other values."""
    position = _becomes_gemm(node) if op_of(node) == "Add" else None
    if position is None:
        return None
    bias = producer(node.inputs[1 - position], "DequantizeLinear")
    return None if bias and is_constant(bias.inputs[0]) else position


def _would_be_taken_as_bias(add: ir.Node) -> int | None:
    """Return the input that is a dynamic int8 product whose kernel would take in this Add of a bias."""
    for position, value in enumerate(add.inputs) if op_of(add) == "Add" else ():
        bias = add.inputs[1 - position]
        if producer(before_scaling(value), "MatMulInteger") and is_constant(bias) and rank_of(bias) == 1:
            return position
    return None


def _becomes_gemm(add: ir.Node) -> int | None:
    """Return the input that is an int8 MatMul which may be merged with the Add, as matrices and vectors are."""
    for position, value in enumerate(add.inputs):
        merges = rank_of(value) in (None, 2) or rank_of(add.inputs[1 - position]) == 1
        if value and merges and producer(value, "MatMul") and _is_int8_product(value):
            return position if len(value.uses()) == 1 else None
    return None


def _would_abort(node: ir.Node) -> bool:
    """Return whether a DQ could move down to a tensor that a subgraph reads, which aborts the process."""
    if op_of(node) not in _TRANSPARENT or all(reader.graph is node.graph for reader in node.successors()):
        return False
    return _dequantizer(node.inputs[0]) is not None


def _would_crash_as_choice(node: ir.Node) -> int | None:
    """Return the dequantized input of a Where with a constant. In a subgraph, onnxruntime 1.24 crashes as it loads."""
    for position, other in ((1, 2), (2, 1)) if op_of(node) == "Where" else ():
        if _dequantizer(node.inputs[position]) and is_constant(node.inputs[other]):
            return position
    return None


def _is_int8_product(value: ir.Value | None) -> bool:
    product = producer(value, *_PRODUCTS)
    return product is not None and producer(product.inputs[1], "DequantizeLinear") is not None


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    return producer(behind(value, *_TRANSPARENT), "DequantizeLinear")


def _reaches_quantize(start: ir.Node) -> bool:
    """Return whether a Q follows, past only nodes that the optimizer may remove or fold into a layer."""

    def onward(node: ir.Node) -> Sequence[ir.Node]:
        folds = op_of(start) in _QUANTIZED_AT_LOAD and op_of(node) in _AFFINE and any(map(is_constant, node.inputs))
        adds = op_of(start) == "MatMul" and op_of(node) == "Add" and start in node.predecessors()
        return node.successors() if folds or adds or op_of(node) in (*_TRANSPARENT, *_CLAMPS) else ()

    return any(op_of(node) == "QuantizeLinear" for node in reachable(start.successors(), onward))
