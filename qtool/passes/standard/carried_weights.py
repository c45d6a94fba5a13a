"""Lets the body of a Loop or Scan read directly the constants that it carries unchanged from step to step.

tf2onnx passes the weights of a recurrent layer that way, and only a constant can be quantized ahead.
"""

import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.query import attribute, is_constant, name_of, op_of, operand, producer
from qtool.passes.pattern import at_each


@at_each("Loop", "Scan", exact=True)
def rewrite(editor: Editor, node: ir.Node) -> None:
    first, count = _state(node)
    slots = [slot for slot in range(count) if is_constant(node.inputs[first + slot]) and _is_unchanged(node, slot)]
    if not slots or len(slots) == len(node.outputs):
        return
    name, body = name_of(node), attribute(node, "body")
    inputs, outputs = list(node.inputs), list(node.outputs)
    for slot in reversed(slots):
        weight = operand(node, first + slot)
        del inputs[first + slot]
        prune(body.outputs.pop(first // 2 + slot))
        _read_instead(editor.at(body[0]) if len(body) else editor, body.inputs[first + slot], weight)
        body.inputs.pop(first + slot)
        _read_instead(editor.at(node), outputs.pop(slot), weight)
    new = editor.at(node).node(node.op_type, inputs, f"{name}_steps", len(outputs), **node.attributes)
    for old, value in zip(outputs, new.outputs, strict=True):
        editor.take_over(old, value)
    assert node.graph is not None
    node.attributes.pop("body")
    node.graph.remove(node, safe=True)
    new.name = name


def _state(node: ir.Node) -> tuple[int, int]:
    """Return `first` and `count` of the carried inputs. Among the body's outputs, they start at `first // 2`."""
    if op_of(node) == "Loop":
        return 2, len(node.inputs) - 2
    return 0, len(node.inputs) - attribute(node, "num_scan_inputs")


def _is_unchanged(node: ir.Node, slot: int) -> bool:
    first, body = _state(node)[0], attribute(node, "body")
    value = body.outputs[first // 2 + slot]
    while source := producer(value, "Identity", "Loop", "Scan"):
        inner = source.outputs.index(value)
        if op_of(source) == "Identity":
            value = source.inputs[0]
        elif inner < _state(source)[1] and _is_unchanged(source, inner):
            value = source.inputs[_state(source)[0] + inner]
        else:
            return False
    return value is body.inputs[first + slot]


def _read_instead(editor: Editor, value: ir.Value, weight: ir.Value) -> None:
    if value.is_graph_output():  # which needs a node to make it
        editor.take_over(value, editor.op("Identity", [weight], f"{value.name}_copy"))
    else:
        value.replace_all_uses_with(weight)
