"""Infers every tensor's shape in terms of the inputs' axes, and the contents of the small integer tensors.

onnx's inference loses track at a computed shape, cannot add two axes, and sees little inside a branch.
onnx-shape-inference takes axes of one name to be one axis, which is wrong for some exports.
"""

import onnx_ir as ir

from qtool.graph.query import constant, is_constant, is_optional, op_of, shape_of
from qtool.graph.sizes import Size, length_of
from qtool.passes.shapes.symbolic_contents import CONTENT_RULES, LONGEST_CONTENT
from qtool.passes.shapes.symbolic_rules import SHAPE_RULES, Operands, Partial


class SymbolicShapes:
    """The shapes in a graph and its subgraphs. Later edits of the graph do not update them."""

    def __init__(self, graph: ir.Graph) -> None:
        self._shapes: dict[ir.Value | None, tuple[Size, ...]] = {}
        self._contents: dict[ir.Value | None, Partial] = {}
        for value in graph.inputs:
            if is_optional(value):
                continue  # no size can be taken from an input that may be absent
            if value.shape is not None and not is_constant(value) and (static := shape_of(value)) is not None:
                labels = ["" if isinstance(axis, int) else (axis.value or "").strip("?") for axis in value.shape]
                sizes = (length_of(value, i, labels[i]) if size is None else size for i, size in enumerate(static))
                self._shapes[value] = tuple(sizes)
        for node in graph.all_nodes():
            self._learn(node)

    def shape(self, value: ir.Value | None) -> tuple[Size, ...] | None:
        if value is not None and value.const_value is not None and not value.is_graph_input():
            return tuple(value.const_value.shape.numpy())
        return self._shapes.get(value)

    def content(self, value: ir.Value | None) -> Partial | None:
        """Return the entries of an integer scalar or short vector, with None for an unknown one."""
        if value is None or (tensor := value.const_value) is None or value.is_graph_input():  # a default may be fed
            return self._contents.get(value)
        if tensor.dtype != ir.DataType.INT64 or len(tensor.shape) > 1 or tensor.size > LONGEST_CONTENT:
            return None
        array = constant(value)
        return None if array is None else tuple(array.ravel().tolist())

    def _learn(self, node: ir.Node) -> None:
        op = op_of(node)
        operands = Operands(node, [*map(self.shape, node.inputs)], [*map(self.content, node.inputs)])
        known = op in SHAPE_RULES and (operands.shapes[0] is not None or op == "Reshape")
        for value in node.outputs:
            operands.output = value
            shape = SHAPE_RULES[op](operands) if known else None
            # Exporters get the declarations of outputs wrong.
            inferred = None if value.is_graph_output() else shape_of(value)
            if shape is None:
                shape = inferred
            if shape is not None:
                self._shapes[value] = tuple(
                    length_of(value, i) if size is None else size for i, size in enumerate(shape)
                )
                content = CONTENT_RULES[op](operands) if known and len(shape) <= 1 and op in CONTENT_RULES else None
                if content is not None:
                    self._contents[value] = content
