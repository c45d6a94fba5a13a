"""Both products of an unmasked attention on integers, with ranges found at run time.

A Scan takes one head at a time, and its queries in blocks, so that the scores stay in the cache between the passes.
"""

import math

import numpy as np
import onnx_ir as ir

from qtool.formats.format import Format, NodePlan
from qtool.formats.writer import GraphWriter
from qtool.graph.edit import Editor
from qtool.graph.query import attribute, name_of, operand, shape_of
from qtool.ops.spec import RUNTIME_DOMAIN

_KERNEL = "MatMulIntegerToFloat"
_PRODUCT = f"{RUNTIME_DOMAIN}.{_KERNEL}"
_SAFE_CODE = 64  # no pair of such codes saturates AVX2's 16-bit sums
_SCORES_PER_BLOCK, _MAX_BLOCKS = 400_000, 16
_LEAST_PEAK = 1e-20  # for a tensor of zeros


class Int8Attention(Format):
    approximates = shares_range = True
    kernel_names = _KERNEL, "DynamicQuantizeMatMul"

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        editor, heads = writer.editor.at(node), attribute(node, "num_heads")
        op = editor.builder(name_of(node))
        split = (op("Reshape", operand(node, index), editor.integers(0, 0, heads, -1)) for index in range(3))
        by_head = [op("Transpose", value, perm=[2, 0, 1, 3]) for value in split]
        body, product = _one_head(editor, node)
        editor.at(node)
        stacked = op("Transpose", op("Scan", *by_head, body=body, num_scan_inputs=3), perm=[1, 2, 0, 3])
        editor.replace_node(node, op("Reshape", stacked, editor.integers(0, 0, -1)), product)


def _one_head(editor: Editor, attention: ir.Node) -> tuple[ir.Graph, ir.Value]:
    """Return the Scan's body, which works on [batch, token, size], and the output of its first product."""
    name = name_of(attention)
    parts = ("q", "k", "v", "head")
    q, k, v, result = (ir.val(editor.values.claim(f"{name}_{part}"), ir.DataType.FLOAT) for part in parts)
    last = ir.node("Mul", [None, None], outputs=[result], name=editor.nodes.claim(f"{name}_head"))
    last.meta.update(attention.meta)
    body = ir.Graph([q, k, v], [result], nodes=[last], name=f"{name}_one_head")
    op = editor.at(last).builder(name)

    def signed_codes(x: ir.Value, peak: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return int8 codes and their scale. The quick kernels take signed codes on the right."""
        scale = op("Mul", op("Max", peak, _LEAST_PEAK), 1 / _SAFE_CODE)
        return op("QuantizeLinear", op("Div", x, scale), 1.0, editor.constant(np.int8(0), "zero_point")), scale

    keys, key_scale = signed_codes(k, op("ReduceMax", op("Abs", k), keepdims=0))
    keys, key_scale = op("Transpose", keys, perm=[0, 2, 1]), op("Mul", key_scale, attribute(attention, "scale"))
    values, channel_scales = signed_codes(v, editor.reduce("ReduceMax", op("Abs", v), 1, f"{name}_ReduceMax"))
    products, results = [], []
    for block in _blocks(editor, q, attention):
        codes, scale, zero_point = editor.node("DynamicQuantizeLinear", [block], f"{name}_queries", 3).outputs
        products.append(scores := op(_PRODUCT, codes, keys, scale, key_scale, zero_point))
        # A Softmax, with the division left until after the product: each query's weights then use all 8 bits.
        weights = op("Exp", op("Sub", scores, editor.reduce("ReduceMax", scores, 2, f"{name}_ReduceMax")))
        mixed = op(_PRODUCT, op("QuantizeLinear", weights, 1 / 255), values, 1 / 255, 1.0)
        results.append(op("Div", mixed, op("ReduceSum", weights, editor.integers(2))))
    last.replace_input_with(0, op("Concat", *results, axis=1))
    last.replace_input_with(1, channel_scales)
    return body, products[0]


def _blocks(editor: Editor, queries: ir.Value, attention: ir.Node) -> list[ir.Value]:
    """Split the queries into blocks whose scores fit the cache. An unknown number of queries makes one block."""
    tokens, keys = ((shape_of(operand(attention, index)) or (None,) * 3)[1] or 0 for index in range(2))
    if (count := min(math.ceil(tokens * keys / _SCORES_PER_BLOCK), _MAX_BLOCKS, tokens)) <= 1:
        return [queries]
    sizes = editor.integers(*map(len, np.array_split(range(tokens), count)))
    return list(editor.node("Split", [queries, sizes], f"{attention.name}_blocks", count, axis=1).outputs)


INT8_ATTENTION = Int8Attention()
