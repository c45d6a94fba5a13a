"""Makes a decoder compute the logits of its last position alone.

A Slice starts at the output and moves up through every node that works row by row. It is applied to the quantized
model, so that calibration and the search still see every position.
"""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from qtool.feeds import Cache
from qtool.graph.edit import Editor
from qtool.graph.query import bodies, input_specs, is_constant, name_of, op_of, operand, output_names, rank_of, shape_of
from qtool.graph.sizes import same_shape
from qtool.ops.patterns.rows import Ranks, between_reshapes, infer_ranks, row_inputs
from qtool.passes.pattern import OPEN_END
from qtool.passes.shapes.symbolic import SymbolicShapes

_RANK, _POSITIONS = 3, -2  # of [batch, position, vocabulary]


def logits_of(model: ir.Model) -> ir.Value | None:
    """Return the one output that can be a language model's [batch, position, vocabulary], if there is such."""
    inputs = input_specs(model)
    cache = Cache.of(inputs, output_names(model))
    outputs = [value for value in model.graph.outputs if value.name not in cache.outputs | cache.fed_back.keys()]
    named = [value for value in outputs if "logits" in name_of(value).lower()]
    has_cache, takes_tokens = cache.inputs or cache.outputs, any(spec.dtype.kind in "iu" for spec in inputs)
    found = [value for value in (named or outputs if has_cache else named * takes_tokens) if rank_of(value) == _RANK]
    return found[0] if len(found) == 1 and found[0].dtype and found[0].dtype.is_floating_point() else None


def with_last_row(model: ir.Model, output: str, floats: ir.Model | None) -> tuple[ir.Model, list[ir.Node]]:
    """Return a copy whose output has only its last position, and the nodes that now compute no other.

    `floats` is the float model, whose tensors have known ranks. Without it, the Slice stays at the output.
    """
    copy = model.clone()
    editor, value = Editor(copy), copy.graph.outputs[output_names(copy).index(output)]
    if floats is None:
        _slice_output(editor, value)
        return copy, []
    known = {value.name: rank_of(value) for node in floats.graph.all_nodes() for value in node.outputs}
    return copy, _narrow(editor, value, infer_ranks(copy.graph, known), _restored_widths(floats))


def _restored_widths(floats: ir.Model) -> dict[str, int]:
    """Return the Reshapes that give a matrix of rows back the leading axes that it had, each with its last size."""
    shapes, ranks, widths = SymbolicShapes(floats.graph), infer_ranks(floats.graph, {}), {}
    for node in floats.graph.all_nodes():
        if op_of(node) == "Reshape" and (inner := between_reshapes(node, ranks)):
            before, after = shapes.shape(inner[0].inputs[0]), shapes.shape(node.outputs[0])
            if before and after and isinstance(after[-1], int) and same_shape(before[:-1], after[:-1]):
                widths[name_of(node)] = after[-1]
    return widths


def _narrow(editor: Editor, output: ir.Value, ranks: Ranks, widths: Mapping[str, int]) -> list[ir.Node]:
    """Leave only the last row in an output of a graph. Return the nodes that compute fewer rows."""
    graph = output.graph
    assert graph is not None
    narrowed: dict[ir.Node, list[int]] = {}  # with the positions of the inputs that have rows
    within: list[ir.Node] = []  # in branches and between Reshapes, where they need no change
    short: set[ir.Value] = set()
    served: dict[ir.Value, int] = defaultdict(int, {output: 1})  # how many of a value's uses need only its last row

    def needs_one_row(value: ir.Value) -> bool:
        return served[value] == len(value.uses()) + list(graph.outputs).count(value)

    for node in reversed(list(graph)):
        results = [value for value in node.outputs if ranks.get(value) not in (0, 1)]
        if not (wanted := [value for value in results if served[value] and needs_one_row(value)]):
            continue
        if op_of(node) == "If":
            ends = [body.outputs[value.index() or 0] for body in bodies(node) for value in wanted]
            if all(end.producer() and end.graph and list(end.graph.outputs).count(end) == 1 for end in ends):
                within += [inner for end in ends for inner in _narrow(editor, end, ranks, widths)]
                short.update(wanted)
            continue
        if node.name in widths and (inner := between_reshapes(node, ranks)):
            measuring = _reshape_like(editor, node, inner[0], widths[name_of(node)])
            narrowed |= {inner[0]: [0], measuring: [0]}
            served[operand(inner[0], 0)] += 2
            within += inner[1:]
            short.update(results)
            for value in (value for each in inner for value in each.outputs):
                value.shape = None
            continue
        positions = row_inputs(node, ranks)
        known = all(ranks.get(node.inputs[at]) is not None for at in positions)
        if positions and known and all(map(needs_one_row, results)):
            narrowed[node] = [at for at in positions if _has_rows(operand(node, at), ranks)]
            short.update(results)
            for at in narrowed[node]:
                served[operand(node, at)] += 1

    rows: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in narrowed]:
        for at in narrowed[node]:
            if (value := operand(node, at)) not in short:
                rows[value] = rows.get(value) or _last_row(editor.at(node), value)
                node.replace_input_with(at, rows[value])
    for value in short:
        value.shape = _with_one_row(value.shape) if value is output else None
    if output not in short:
        _slice_output(editor, output)
    return [*narrowed, *within]


def _reshape_like(editor: Editor, closing: ir.Node, opening: ir.Node, width: int) -> ir.Node:
    """Let `closing` take its leading axes from what `opening` reads. Return the node that measures that."""
    op = editor.at(opening).builder(f"{closing.name}_last")
    shape = op("Shape", operand(opening, 0))
    leading = op("Slice", shape, editor.integers(0), editor.integers(-1))
    editor.set_input(closing, 1, op("Concat", leading, editor.integers(width), axis=0))
    measuring = shape.producer()
    assert measuring is not None
    return measuring


def _has_rows(value: ir.Value, ranks: Ranks) -> bool:
    return (ranks[value] or 0) >= 2 and not (is_constant(value) and (shape_of(value) or ())[_POSITIONS] == 1)


def _last_row(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.op("Slice", [value, *map(editor.integers, (-1, OPEN_END, _POSITIONS))], f"{value.name}_last")


def _slice_output(editor: Editor, output: ir.Value) -> None:
    assert output.graph is not None
    last = _last_row(editor.after(output.graph[-1]), output)
    editor.replace_output(output, last, f"{output.name}_all")
    last.shape = _with_one_row(last.shape)


def _with_one_row(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None or len(shape) != _RANK else ir.Shape([shape[0], 1, shape[2]])
