"""Recognizes `softmax(scale * Q K' + mask) V`, and in a decoder its KV cache and its grouped heads."""

from dataclasses import dataclass
from itertools import permutations

import onnx_ir as ir

from qtool.graph.query import attribute, is_float, op_of, operand, producer, scalar, sole_reader
from qtool.graph.sizes import Size, same, same_shape
from qtool.passes.decoder.heads import HEADS_THEN_LAST, SWAP_HEADS, SWAP_LAST, transposed
from qtool.passes.pattern import unscaled
from qtool.passes.shapes.symbolic import SymbolicShapes


@dataclass(frozen=True)
class Attention:
    """`query` and `result` are [batch, head, token, size]; `keys` and `values` are [batch, kv head, position, size]."""

    query: ir.Value
    keys: ir.Value
    values: ir.Value
    mask: ir.Value | None
    scale: float
    zeroes_hidden: bool  # a token that may see nothing gets zeros, not NaN
    result: ir.Value
    tokens: Size
    positions: Size
    kv_heads: int
    group: int  # the query heads for each kv head
    size: int


def softmax_before(mix: ir.Node) -> ir.Node | None:
    """Return the Softmax whose weights only this product applies, at once or after `Where(IsNaN(x), 0, x)`."""
    if op_of(mix) != "MatMul" or not is_float(mix.outputs[0]) or not sole_reader(weights := operand(mix, 0)):
        return None
    choice = producer(weights, "Where")
    test = producer(choice.inputs[0], "IsNaN") if choice else None
    if choice and test and scalar(choice.inputs[1]) == 0 and test.inputs[0] is choice.inputs[2]:
        weights = operand(choice, 2)
    softmax = producer(weights, "Softmax")
    return softmax if softmax and attribute(softmax, "axis", -1) in (-1, 3) else None


def scaled_product(scores: ir.Value) -> tuple[ir.Value, ir.Value, float] | None:
    """Return `a`, `b` and `c` such that the scores are `c * (a @ b)`, wherever the scalar factors stand."""
    scores, scale = unscaled(scores)
    if (product := producer(scores, "MatMul")) is None:
        return None
    (left, left_scale), (right, right_scale) = unscaled(operand(product, 0)), unscaled(operand(product, 1))
    return left, right, scale * left_scale * right_scale


def find_attention(mix: ir.Node, shapes: SymbolicShapes) -> Attention | None:
    """Return the attention that ends in `mix`, the product of its weights and its values, if there is one."""
    if (softmax := softmax_before(mix)) is None:
        return None
    scores, mask = _unmasked(operand(softmax, 0))
    if (product := scaled_product(scores)) is None:
        return None
    query, flipped, scale = product
    if (upright := untransposed_keys(flipped, shapes)) is None:
        return None
    keys, more_scale = unscaled(upright)
    scale *= more_scale
    q, k, v = (shapes.shape(value) or () for value in (query, keys, mix.inputs[1]))
    if len(q) != 4 or len(k) != 4 or not same_shape(k, v) or not same_shape((*q[:2], q[3]), (*k[:2], k[3])):
        return None
    keys, values = _unrepeated(keys, shapes), _unrepeated(operand(mix, 1), shapes)
    kv_heads, heads, size = (shapes.shape(keys) or k)[1], q[1], q[3]
    if not same_shape(shapes.shape(keys), shapes.shape(values)) or scale == 0:  # the kernel reads 0 as its default
        return None
    if not (isinstance(kv_heads, int) and isinstance(heads, int) and isinstance(size, int)):
        return None
    guard, group = softmax.outputs[0] is not mix.inputs[0] and mask is not None, heads // kv_heads
    return Attention(query, keys, values, mask, scale, guard, mix.outputs[0], q[2], k[2], kv_heads, group, size)


def _unmasked(scores: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    if total := producer(scores, "Add"):
        for product, mask in permutations(total.inputs):
            if product is not None and producer(unscaled(product)[0], "MatMul"):
                return product, mask
    return scores, None


def untransposed_keys(flipped: ir.Value, shapes: SymbolicShapes) -> ir.Value | None:
    """Return the keys, if `flipped` is the keys with their last two axes swapped."""
    if split := transposed(flipped, HEADS_THEN_LAST):
        heads = (reader.outputs[0] for reader in split.consumers() if reader.graph is flipped.graph)
        return next((value for value in heads if transposed(value, SWAP_HEADS) is split), None)
    # PyTorch's dynamo exporter swaps them with batch and heads as one axis.
    outer = producer(flipped, "Reshape")
    if outer and (inner := producer(transposed(outer.inputs[0], (0, 2, 1)), "Reshape")):
        k, flat = shapes.shape(inner.inputs[0]) or (), shapes.shape(inner.outputs[0]) or ()
        swapped = len(k) == 4 and same_shape(shapes.shape(flipped), tuple(k[i] for i in SWAP_LAST))
        return inner.inputs[0] if swapped and same_shape(flat[1:], k[2:]) else None
    return transposed(flipped, SWAP_LAST)


def _unrepeated(heads: ir.Value, shapes: SymbolicShapes) -> ir.Value:
    """Return the kv heads, if each was repeated for its group of query heads, and otherwise `heads`."""
    merge = producer(heads, "Reshape")
    repeat = producer(merge.inputs[0], "Expand") if merge else None
    spread = producer(repeat.inputs[0], "Unsqueeze", "Reshape") if repeat else None
    if repeat is None or spread is None or len(few := shapes.shape(spread.inputs[0]) or ()) != 4:
        return heads
    wide, many = shapes.shape(repeat.outputs[0]) or (), shapes.shape(heads) or ()
    fits = same_shape(shapes.shape(spread.outputs[0]), (*few[:2], 1, *few[2:]))
    fits = fits and same_shape((*wide[:2], *wide[3:]), few) and same(many[0], few[0]) and same_shape(many[2:], few[2:])
    return operand(spread, 0) if fits else heads
