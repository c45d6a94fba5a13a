"""Adds the nodes that work out, from the mask, which tokens are computed and where each one's result is found."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.passes.padding.masks import Mask

KEPT_TOKENS = "kept_tokens"


@dataclass(frozen=True)
class TokenIndex:
    size: ir.Value  # the batch size and the length
    is_padding: ir.Value  # [batch, token]
    kept: ir.Value  # [1, kept]: the place of each computed token among all of the batch
    slots: ir.Value  # [batch, token]: the place of each token among the computed ones


def index_tokens(editor: Editor, mask: Mask, like: ir.Value) -> TokenIndex:
    """Add the nodes that index the tokens of `like`, which is a tensor of [batch, token, feature].

    A row is computed whole, and so exactly as before, unless the mask is sure to hide its padding. That takes only
    zeros and ones, and real tokens wherever the model picks one: attention that has nothing real to look at looks
    at the padding.
    """
    op, one = editor.builder(mask.name), editor.integers(1)

    # Only sums are taken, since ReduceMax and Reshape fail on some empty tensors.
    def count(flags: ir.Value) -> ir.Value:
        return editor.reduce("ReduceSum", flags, 1, f"{mask.name}_count")

    def is_all(flags: ir.Value) -> ir.Value:
        missing = count(op("Sub", one, flags))
        return op("Sub", one, op("Min", missing, one))

    def count_before(counts: ir.Value, axis: int) -> ir.Value:
        return op("CumSum", counts, editor.constant(np.int64(axis), "axis"), exclusive=1)

    given = mask.input_of(editor.model.graph)
    size = op("Slice", op("Shape", like), editor.integers(0), editor.integers(2))
    values = op("Expand", op("Cast", given, to=ir.DataType.FLOAT), size)
    is_padding, is_real = (
        op("Equal", values, editor.constant(np.float32(number), "mask_value"))
        for number in (mask.padded, 1 - mask.padded)
    )
    padding, real = (op("Cast", flags, to=ir.DataType.INT64) for flags in (is_padding, is_real))
    binary = is_all(op("Add", padding, real))
    if mask.picked:
        grounded = is_all(op("Gather", real, editor.integers(*mask.picked), axis=1))
    else:
        grounded = op("Min", count(real), one)
    keep = op("Sub", one, op("Mul", padding, op("Mul", binary, grounded)))
    flat = op("Reshape", keep, editor.integers(-1))
    kept = count(keep)
    # A skipped token borrows from its own row, since another row may be all NaN, and NaN survives a weight of zero.
    slots = op("Add", count_before(kept, 0), op("Min", count_before(keep, 1), op("Sub", kept, one)))
    return TokenIndex(size, is_padding, editor.op("NonZero", [flat], KEPT_TOKENS), slots)


def head_slots(editor: Editor, index: TokenIndex, heads: int) -> ir.Value:
    """Return, as [batch, head, token], the place of each token's heads among the heads of the computed tokens."""
    slots = editor.op("Unsqueeze", [index.slots, editor.integers(1)], "head_slots")
    first = editor.op("Mul", [slots, editor.integers(heads)], "head_slots")
    return editor.op("Add", [first, editor.constant(np.arange(heads, dtype=np.int64)[:, None], "heads")], "head_slots")


def kept_heads(editor: Editor, index: TokenIndex, heads: int) -> ir.Value:
    """Return, as [kept, head], the place of each computed token's heads in [batch, head, token]."""
    op = editor.builder("kept_heads", numbered=True)
    kept, length = op("Reshape", index.kept, editor.integers(-1, 1)), op("Gather", index.size, editor.integers(1))
    row = op("Div", kept, op("Max", length, editor.integers(1)))  # a length of 0 fails even with nothing to divide
    other_heads_before = op("Mul", row, editor.integers(heads - 1))
    return op("Add", kept, op("Mul", op("Add", other_heads_before, editor.integers(*range(heads))), length))
