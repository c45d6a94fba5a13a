"""Both products of an unmasked attention on integers, with ranges found at run time.

A Scan takes one head at a time, and its queries in blocks, so that the scores stay in the cache between the passes.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.format import Format, NodePlan
from qtool.formats.writer import GraphWriter
from qtool.graph.edit import Editor, inherit_name
from qtool.graph.query import attribute, name_of, operand, opset_of, shape_of
from qtool.ops.spec import RUNTIME_DOMAIN

_KERNEL = "MatMulIntegerToFloat"
_PRODUCT = f"{RUNTIME_DOMAIN}.{_KERNEL}"
_SAFE_CODE = 64  # no pair of such codes saturates AVX2's 16-bit sums
_SCORES_PER_BLOCK, _MAX_BLOCKS = 400_000, 16
_LEAST_PEAK = 1e-20  # for a tensor of zeros


class Int8Attention(Format):
    approximates = True

    def kernels(self, rule: Rule, op_type: str) -> tuple[str, ...]:
        return _KERNEL, "DynamicQuantizeMatMul"

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        editor, name, heads = writer.editor, name_of(node), attribute(node, "num_heads")
        nodes = _Nodes(editor.at(node), name)
        split = (nodes.op("Reshape", operand(node, index), editor.integers(0, 0, heads, -1)) for index in range(3))
        by_head = [nodes.op("Transpose", value, perm=[2, 0, 1, 3]) for value in split]
        body, product = _one_head(nodes, node)
        editor.at(node)
        stacked = nodes.op("Transpose", nodes.op("Scan", *by_head, body=body, num_scan_inputs=3), perm=[1, 2, 0, 3])
        editor.replace(node.outputs[0], nodes.op("Reshape", stacked, editor.integers(0, 0, -1)))
        inherit_name(product, name)


class _Nodes:
    def __init__(self, editor: Editor, name: str) -> None:
        self.editor, self.name = editor, name

    def op(self, op: str, *inputs: ir.Value | float, **attributes: object) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.editor.constant(np.float32(x), "number") for x in inputs]
        return self.editor.op(op, values, f"{self.name}_{op.rpartition('.')[2]}", **attributes)

    def reduce(self, op: str, x: ir.Value, axis: int) -> ir.Value:
        # The axes moved from an attribute to an input at opset 18, and for a sum at 13.
        if op == "ReduceSum" or opset_of(self.editor.model) >= 18:
            return self.op(op, x, self.editor.integers(axis))
        return self.op(op, x, axes=[axis])

    def signed_codes(self, x: ir.Value, peak: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return int8 codes and their scale. The quick kernels take signed codes on the right."""
        scale = self.op("Mul", self.op("Max", peak, _LEAST_PEAK), 1 / _SAFE_CODE)
        zero_point = self.editor.constant(np.int8(0), "zero_point")
        return self.op("QuantizeLinear", self.op("Div", x, scale), 1.0, zero_point), scale


def _one_head(nodes: _Nodes, attention: ir.Node) -> tuple[ir.Graph, ir.Value]:
    """Return the Scan's body, which works on [batch, token, size], and the output of its first product."""
    editor, op = nodes.editor, nodes.op
    q, k, v = (ir.val(editor.values.claim(f"{nodes.name}_{part}"), ir.DataType.FLOAT) for part in "qkv")
    result = ir.val(editor.values.claim(f"{nodes.name}_head"), ir.DataType.FLOAT)
    last = ir.node("Mul", [None, None], outputs=[result], name=editor.nodes.claim(f"{nodes.name}_head"))
    last.meta.update(attention.meta)
    body = ir.Graph([q, k, v], [result], nodes=[last], name=f"{nodes.name}_one_head")
    editor.at(last)

    keys, key_scale = nodes.signed_codes(k, op("ReduceMax", op("Abs", k), keepdims=0))
    keys, key_scale = op("Transpose", keys, perm=[0, 2, 1]), op("Mul", key_scale, attribute(attention, "scale"))
    values, channel_scales = nodes.signed_codes(v, nodes.reduce("ReduceMax", op("Abs", v), 1))
    products, results = [], []
    for block in _blocks(nodes, q, attention):
        codes, scale, zero_point = editor.node("DynamicQuantizeLinear", [block], f"{nodes.name}_queries", 3).outputs
        products.append(scores := op(_PRODUCT, codes, keys, scale, key_scale, zero_point))
        # A Softmax, with the division left until after the product: each query's weights then use all 8 bits.
        weights = op("Exp", op("Sub", scores, nodes.reduce("ReduceMax", scores, 2)))
        mixed = op(_PRODUCT, op("QuantizeLinear", weights, 1 / 255), values, 1 / 255, 1.0)
        results.append(op("Div", mixed, nodes.reduce("ReduceSum", weights, 2)))
    last.replace_input_with(0, op("Concat", *results, axis=1))
    last.replace_input_with(1, channel_scales)
    return body, products[0]


def _blocks(nodes: _Nodes, queries: ir.Value, attention: ir.Node) -> list[ir.Value]:
    """Split the queries into blocks whose scores fit the cache. An unknown number of queries makes one block."""
    tokens, keys = ((shape_of(operand(attention, index)) or (None,) * 3)[1] or 0 for index in range(2))
    if (count := min(math.ceil(tokens * keys / _SCORES_PER_BLOCK), _MAX_BLOCKS, tokens)) <= 1:
        return [queries]
    sizes = nodes.editor.integers(*map(len, np.array_split(range(tokens), count)))
    return list(nodes.editor.node("Split", [queries, sizes], f"{nodes.name}_blocks", count, axis=1).outputs)


INT8_ATTENTION = Int8Attention()
