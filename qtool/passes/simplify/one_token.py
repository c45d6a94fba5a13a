"""Moves a Gather that picks one token ahead of the layers that treat each token alone.

A classifier reads one token of its last block. The block's feed-forward part need not run on the others.
"""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, is_constant, is_float, name_of, op_of, operand, rank_of, scalar, weight_shape
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import at_each

_ELEMENTWISE = {"Gelu", "Relu", "Tanh", "Sigmoid", "Add", "Mul"}
_ATTENTION = f"{RUNTIME_DOMAIN}.MultiHeadAttention"


@at_each("Gather")
def rewrite(editor: Editor, gather: ir.Node) -> None:
    if attribute(gather, "axis", 0) != 1 or not is_float(gather.inputs[0]):
        return
    # The first and the last token are the right ones even where an operand has just one, which is broadcast.
    if rank_of(gather.inputs[1]) != 0 or scalar(gather.inputs[1]) not in (0, -1):
        return
    region = _only_read_by(gather)
    if not any(op_of(node) == "MatMul" for node in region):
        return
    index = editor.integers(int(scalar(gather.inputs[1]) or 0))
    for node in reversed(region):
        for position, value in enumerate(_token_inputs(node)):
            if value is not None and not is_constant(value) and value.producer() not in region:
                pick = partial(editor.at(node).op, "Gather", [value, index], f"{value.name}_token", axis=1)
                node.replace_input_with(position, editor.once(value, pick))
        output = node.outputs[0]
        output.name, output.shape = editor.values.claim(f"{name_of(output)}_token"), None


def _only_read_by(gather: ir.Node) -> dict[ir.Node, None]:
    """Return the token-wise nodes whose results go nowhere but into the Gather, last first."""
    region: dict[ir.Node, None] = {}
    wanted = {operand(gather, 0).producer()}
    for node in reversed(gather.graph or []):
        if node in wanted:
            wanted.remove(node)
            output = node.outputs[0]
            private = all(
                reader is gather or (reader in region and position < len(_token_inputs(reader)))
                for reader, position in output.uses()
            )
            if private and not output.is_graph_output() and len(node.outputs) == 1 and _is_token_wise(node):
                region[node] = None
                wanted.update(value.producer() for value in _token_inputs(node) if value and value.producer())
        if not wanted:
            break
    return region


def _token_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs that can be cut to one token. An attention still needs all its keys and values."""
    return node.inputs[:1] if op_of(node) == _ATTENTION else node.inputs


def _is_token_wise(node: ir.Node) -> bool:
    """Return whether the node maps [batch, token, feature] to the same, with no token seeing another."""
    op, inputs = op_of(node), [value for value in node.inputs if value is not None]
    if any(rank_of(value) not in (3, None) for value in inputs if not is_constant(value)):
        return False
    if op == _ATTENTION:
        unmasked = len(node.inputs) == len(inputs) == 3 and not attribute(node, "unidirectional", 0)
        return unmasked and not is_constant(inputs[0])
    if op == "MatMul":
        return not is_constant(inputs[0]) and len(weight_shape(inputs[1])) == 2
    if op == "LayerNormalization" and (
        attribute(node, "axis", -1) not in (-1, 2) or not all(map(is_constant, inputs[1:]))
    ):
        return False
    per_feature = all(rank_of(value) in (0, 1) for value in inputs if is_constant(value))
    return per_feature and (op in _ELEMENTWISE or op == "LayerNormalization")
