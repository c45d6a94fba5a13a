"""Keeps onnxruntime from taking input axes of one name to have one length.

It lets tensors of one declared shape share a buffer, and so fails if an input has one row and is broadcast, as
`position_ids` often is. Which tensors share one changes with every node, so the float model may get away with it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from qtool.feeds import Cache, Feed
from qtool.graph.edit import Editor
from qtool.graph.query import input_specs, is_constant, is_float, name_of
from qtool.ops.table import spec_of

_END = 2**62  # onnxruntime removes a Slice that ends at the largest int64
_SUFFIX = "_unnamed"


def hide_shared_names(editor: Editor) -> None:
    """Pass inputs through a Slice that takes everything, after which their shared axes have no name."""
    graph = editor.model.graph
    for value, axes in _later_holders(editor.model).items():
        readers = [use for use in value.uses() if not spec_of(use.node).reads_shape]
        if all(_SUFFIX in name_of(node) for node, _ in readers):
            continue
        bounds = (editor.integers(*numbers) for numbers in ([0] * len(axes), [_END] * len(axes), axes))
        unnamed = editor.at(graph[0]).op("Slice", [value, *bounds], f"{value.name}{_SUFFIX}")
        for node, index in readers:
            node.replace_input_with(index, unnamed)


def contradicts_names(model: ir.Model, feed: Feed) -> bool:
    """Return whether the feed gives two lengths to axes of one name."""
    lengths = {
        (label, length)
        for value in model.graph.inputs
        if value.name in feed
        for axis, label in _named_axes(value)
        for length in feed[name_of(value)].shape[axis : axis + 1]
    }
    return len(lengths) > len(dict(lengths))


def _later_holders(model: ir.Model) -> dict[ir.Value, list[int]]:
    """Return the axes whose name another input keeps. Large inputs keep theirs, since a Slice is a copy."""
    cache = Cache.of(input_specs(model)).inputs  # which is joined to the new keys, and never broadcast
    inputs = [v for v in model.graph.inputs if isinstance(v.type, ir.TensorType) and not is_constant(v)]
    keepers: dict[str, ir.Value] = {}
    found: dict[ir.Value, list[int]] = {}
    for value in sorted((value for value in inputs if value.name not in cache), key=_is_small):
        for axis, label in _named_axes(value):
            if keepers.setdefault(label, value) is not value and _is_small(value):
                found.setdefault(value, []).append(axis)
    return found


def _is_small(value: ir.Value) -> bool:
    return not is_float(value) or len(value.shape or ()) <= 2


def _named_axes(value: ir.Value) -> Iterator[tuple[int, str]]:
    for axis, size in enumerate(value.shape or ()):
        if isinstance(size, ir.SymbolicDim) and size.value:
            yield axis, size.value
