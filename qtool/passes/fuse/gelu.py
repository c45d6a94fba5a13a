"""Fuses the nodes of a Gelu into one. onnxruntime does so itself, but not after a DequantizeLinear."""

import math

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import is_float, op_of, operand, producer, sole_reader
from qtool.passes.pattern import at_each, gated_product, undo

OPSET = 20
_CUBIC = 0.044715


@at_each("Erf", "Tanh")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if op_of(node) == "Erf":
        x, approximate = undo(node.inputs[0], "Mul", math.sqrt(0.5)), "none"
    else:
        x, approximate = _base_of_cubic(undo(node.inputs[0], "Mul", math.sqrt(2 / math.pi))), "tanh"
    plus_one = sole_reader(node.outputs[0], "Add")
    if x is None or not is_float(x) or plus_one is None or undo(plus_one.outputs[0], "Add", 1) is None:
        return
    if result := gated_product(plus_one.outputs[0], x, 0.5):
        editor.replace(result, editor.op("Gelu", [x], f"{node.name}_gelu", approximate=approximate))


def _base_of_cubic(value: ir.Value | None) -> ir.Value | None:
    """Return `x`, if the value is `x + 0.044715 * x ** 3`."""
    if total := producer(value, "Add"):
        for x, term in (total.inputs, total.inputs[::-1]):
            cube = undo(term, "Mul", _CUBIC)
            if cube is not None and (undo(cube, "Pow", 3) is x or _factors(cube, x) == [x, x, x]):
                return x
    return None


def _factors(value: ir.Value, x: ir.Value | None, depth: int = 2) -> list[ir.Value]:
    product = producer(value, "Mul") if depth and value is not x else None
    return [value] if product is None else [f for i in (0, 1) for f in _factors(operand(product, i), x, depth - 1)]
