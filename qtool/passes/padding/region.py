"""Finds the nodes that treat each token alone. Shape inference loses the token axis, so shapes come from runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.query import attribute, is_constant, name_of, op_of, rank_of, shape_of
from qtool.ops.patterns.attention import computed_from
from qtool.passes.padding.masks import Mask
from qtool.passes.pattern import axes_of

Shape = tuple[int, ...]

_ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Erf", "Cast",
    "Identity", "Clip", "Relu", "LeakyRelu", "Elu", "Gelu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus",
    "Mish", "Swish", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu",
    "com.microsoft.QuickGelu",
}  # fmt: skip
_NORMALIZATIONS = {
    "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
}  # fmt: skip
_LAST_AXIS = (-1, 2)


@dataclass(frozen=True)
class TokenShapes:
    """The shape of each tensor in each of a few runs. `mask` is the name of the mask."""

    runs: Sequence[Mapping[str, Shape]]
    mask: str

    def of(self, value: ir.Value | None, batch: int = 0, token: int = 1) -> Shape | None:
        """Return the sizes of the other axes, if they are fixed and `batch` and `token` have the mask's sizes."""
        others = set()
        for shapes in self.runs:
            shape = () if value is None else shapes.get(name_of(value), ())
            if len(shape) <= max(batch, token) or (shape[batch], shape[token]) != shapes[self.mask]:
                return None
            others.add(tuple(size for axis, size in enumerate(shape) if axis not in (batch, token)))
        return others.pop() if len(others) == 1 else None

    def may_span_tokens(self, value: ir.Value) -> bool:
        """Return False for a tensor with one fixed shape for each row, in which no axis is a multiple of the length."""
        shapes = [run.get(name_of(value)) for run in self.runs]
        if None in shapes or len({shape[1:] for shape in shapes if shape}) > 1:
            return True
        lengths = [max(run[self.mask][1], 1) for run in self.runs]
        return all(any(size % n == 0 for size in shape or ()) for shape, n in zip(shapes, lengths, strict=True))

    def width(self, value: ir.Value | None) -> int:
        """Return the number of features of [batch, token, feature], and 0 for any other shape."""
        others = self.of(value) or ()
        return others[0] if len(others) == 1 else 0


def token_wise_nodes(graph: ir.Graph, mask: Mask, shapes: TokenShapes) -> list[ir.Node]:
    """Return the products with weights over tokens, the normalizations before them and token-wise nodes after them.

    A node that applies the mask stays outside: its zeros are what makes padding harmless to its readers.
    """
    from_data = computed_from(graph, (value for value in graph.inputs if value.name != mask.name))
    masking = computed_from(graph, [mask.input_of(graph)]).keys() - from_data.keys()
    able = [node for node in graph if _is_token_wise(node, shapes) and masking.isdisjoint(node.inputs)]
    products = {node for node in able if op_of(node) == "MatMul"}
    region: dict[ir.Node, None] = {}
    for node in able:
        leads = op_of(node) in _NORMALIZATIONS and not products.isdisjoint(node.successors())
        if node in products or leads or any(earlier in region for earlier in node.predecessors()):
            region[node] = None
    return list(region)


def _is_token_wise(node: ir.Node, shapes: TokenShapes) -> bool:
    op, inputs = op_of(node), [value for value in node.inputs if value is not None]
    computed = [value for value in (*inputs, *node.outputs) if value.name and not is_constant(value)]
    if not all(map(shapes.width, computed)):
        return False
    if op == "MatMul":
        return is_constant(inputs[1]) and rank_of(inputs[1]) == 2
    if any(size != 1 for value in inputs if is_constant(value) for size in (shape_of(value) or ())[:-1]):
        return False
    if op in ("Split", "Concat"):
        return attribute(node, "axis", 0) in _LAST_AXIS
    if op == "ReduceMean":
        return axes_of(node) in ([-1], [2])
    return op in _ELEMENTWISE or (op in _NORMALIZATIONS and attribute(node, "axis", -1) in _LAST_AXIS)
