"""Replaces a decoder's shape arithmetic with constants, or with sizes that are computed once from its inputs.

Exporters measure the same batch and lengths again in every block, with several times as many nodes as do the work.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_constant, is_float, op_of, operand, producer, rank_of
from qtool.graph.sizes import Axis, Size, from_inputs, identical, same, same_shape
from qtool.passes.decoder.heads import keeps_cache
from qtool.passes.shapes.symbolic import SymbolicShapes
from qtool.passes.simplify.constants import fold_constants
from qtool.passes.simplify.repeats import merge_repeats

_SLICED_AXES = 3


def rewrite(editor: Editor) -> None:
    if not keeps_cache((model := editor.model).graph):
        return
    shapes = SymbolicShapes(model.graph)
    _remove_idle(editor, shapes)
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and node.outputs and not _known_from_inputs(node.outputs[0], shapes):
            _simplify_inputs(editor.at(node), node, shapes)
    editor.changed |= fold_constants(model)
    merge_repeats(editor)


def vector_of(editor: Editor, sizes: Sequence[Size]) -> ir.Value:
    """Add nodes that compute the sizes, and return them as a 1-D tensor."""
    if all(isinstance(size, int) for size in sizes):
        return editor.constant(np.array(sizes, np.int64), "sizes")
    entries = [_entry(editor, size) for size in sizes]
    return entries[0] if len(entries) == 1 else editor.op("Concat", entries, "sizes", axis=0)


def _entry(editor: Editor, size: Size) -> ir.Value:
    if isinstance(size, int):
        return editor.integers(size)
    terms = [editor.integers(size.offset)] if size.offset else []
    for axis, count in size.terms:
        length = _length(editor, axis)
        terms.append(length if count == 1 else editor.op("Mul", [length, editor.integers(count)], "size"))
    return functools.reduce(lambda a, b: editor.op("Add", [a, b], "size"), terms)


def _length(editor: Editor, axis: Axis) -> ir.Value:
    shape = editor.op("Shape", [axis.value], f"{axis.value.name}_shape")
    length = editor.op("Gather", [shape, editor.integers(axis.index)], f"{axis.value.name}_length")
    # Each block's cache is a partner, but has the rows of the keys that it is joined to.
    for other in (other for other in axis.partners if not is_float(other.value) or rank_of(other.value) != 4):
        single = editor.op("Equal", [length, editor.integers(1)], "size_is_one")
        length = editor.op("Where", [single, _length(editor, replace(other, partners=())), length], "size")
    return length


def _remove_idle(editor: Editor, shapes: SymbolicShapes) -> None:
    """Remove the nodes that leave a shape as it is.

    Where only the axes' names say so, one Expand or Slice stays: it serves an input of one row, or a longer mask.
    """
    kept: dict[Hashable, ir.Value] = {}
    for node in list(editor.model.graph.all_nodes()):
        if node.graph is None or op_of(node) not in ("Reshape", "Slice", "Expand"):
            continue
        source, output = operand(node, 0), node.outputs[0]
        before, after = shapes.shape(source), shapes.shape(output)
        if before is None or after is None or not same_shape(before, after) or output.is_graph_output():
            continue
        idle = op_of(node) == "Reshape" or all(map(identical, before, after))
        job = node.graph, node.op_type, source, shapes.content(input_at(node, _SLICED_AXES))
        if (first := kept.setdefault(job, source if idle else output)) is not output:
            editor.merge(output, first)


def _known_from_inputs(value: ir.Value | None, shapes: SymbolicShapes) -> bool:
    content = shapes.content(value)
    return content is not None and all(map(from_inputs, content)) and not producer(value, "Equal")


def _simplify_inputs(editor: Editor, node: ir.Node, shapes: SymbolicShapes) -> None:
    if op_of(node) == "Reshape" and not is_constant(node.inputs[1]) and (target := _fixed_target(node, shapes)):
        editor.set_input(node, 1, editor.integers(*target))
        editor.set_attributes(node, allowzero=None)
    for index, value in enumerate(node.inputs):
        if value and value.dtype == ir.DataType.INT64 and not is_constant(value) and _known_from_inputs(value, shapes):
            sizes = [size for size in shapes.content(value) or () if size is not None]
            if shapes.shape(value):
                rebuilt = vector_of(editor, sizes)
            elif isinstance(sizes[0], int):
                rebuilt = editor.constant(np.int64(sizes[0]), "size")
            else:
                rebuilt = editor.op("Squeeze", [vector_of(editor, sizes), editor.integers(0)], "size")
            editor.set_input(node, index, rebuilt)


def _fixed_target(node: ir.Node, shapes: SymbolicShapes) -> list[int] | None:
    """Return a constant target for the Reshape, in which 0 keeps an axis and -1 takes the rest, if there is one."""
    before, after = shapes.shape(node.inputs[0]), shapes.shape(node.outputs[0])
    if not before or not after or 0 in after:
        return None
    kept = [index < len(before) and same(size, before[index]) for index, size in enumerate(after)]
    target = [size if isinstance(size, int) else 0 if keep else -1 for size, keep in zip(after, kept, strict=True)]
    # A -1 is an error beside an empty axis. So the model's own stays, and none is added beside a kept axis.
    given = () if attribute(node, "allowzero", 0) else shapes.content(node.inputs[1]) or ()
    if -1 in given:
        target[given.index(-1)] = -1
    return target if target.count(-1) <= (-1 in given or 0 not in target) else None
