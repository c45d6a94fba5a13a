"""Finds a product with a stack of constant matrices, whether it is written as a MatMul or as an Einsum."""

import string
from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.query import attribute, op_of, operand, producer, rank_of, sole_reader, weight_shape
from qtool.passes.standard.einsum import einsum_labels

_FIRST_ROWS, _SUMMED, _LAST_COLUMNS = "#", "$", "%"  # labels for the axes of a MatMul's matrices


@dataclass(frozen=True)
class StackedProduct:
    """A product of `x` with the matrices of `stack`, or with those that `picks` numbers.

    Axes have labels, as in an Einsum. The weight's are `experts`, then the two of `matrix`. With `picks`, `experts`
    are the axes of that tensor.
    """

    x: ir.Value
    stack: ir.Value
    picks: ir.Value | None
    given: str
    experts: str
    matrix: str
    wanted: str

    @property
    def is_transposed(self) -> bool:
        """Return whether the matrices are stored as [output, input]."""
        return self.matrix[1] in self.given

    @property
    def summed(self) -> str:
        return self.matrix[self.is_transposed]

    @property
    def column(self) -> str:
        return self.matrix[not self.is_transposed]

    @property
    def rows(self) -> str:
        """Return the axes along which there are vectors to multiply: those of the result first, in its order."""
        labels = dict.fromkeys(self.wanted + self.given + self.experts)
        return "".join(label for label in labels if label not in self.matrix)


def stacked_product(node: ir.Node) -> StackedProduct | None:
    return _with_weight_at(node, 1) or _with_weight_at(node, 0) if len(node.inputs) == 2 else None


def _with_weight_at(node: ir.Node, side: int) -> StackedProduct | None:
    x, weight = operand(node, 1 - side), operand(node, side)
    if weight_shape(x) or rank_of(x) is None or rank_of(weight) is None:
        return None
    if not (labels := einsum_labels(node, side) if op_of(node) == "Einsum" else _matmul_labels(node, side)):
        return None
    given, weighted, wanted = labels
    while (transpose := producer(weight, "Transpose")) and sole_reader(weight):
        order = list(attribute(transpose, "perm", range(len(weighted))[::-1]))
        weight, weighted = operand(transpose, 0), "".join(weighted[order.index(axis)] for axis in range(len(order)))
    picks = None
    if (gather := producer(weight, "Gather")) and sole_reader(weight) and attribute(gather, "axis", 0) == 0:
        weight, picks = operand(gather, 0), operand(gather, 1)
    shape = weight_shape(weight)
    if len(shape) < 3 or not all(shape) or (picks and len(shape) > 3) or weight.is_graph_input():
        return None
    summed = [label for label in weighted if label in given and label not in wanted]
    columns = [label for label in weighted if label not in given and label in wanted]
    matrix = weighted[-2:]
    if not set(matrix) & set(summed) or not set(matrix) & set(columns):
        return None
    return StackedProduct(x, weight, picks, given, weighted[:-2], matrix, wanted)


def _matmul_labels(node: ir.Node, side: int) -> tuple[str, str, str] | None:
    """Return the labels of the data, the weight and the result. The leading axes are aligned from the right."""
    ranks = [rank_of(value) or 0 for value in node.inputs]
    if not all(ranks):
        return None
    leading = [string.ascii_letters[: max(rank - 2, 0)][::-1] for rank in ranks]
    rows, columns = _FIRST_ROWS * (ranks[0] > 1), _LAST_COLUMNS * (ranks[1] > 1)
    operands = leading[0] + rows + _SUMMED, leading[1] + _SUMMED + columns
    return operands[1 - side], operands[side], max(leading, key=len) + rows + columns
