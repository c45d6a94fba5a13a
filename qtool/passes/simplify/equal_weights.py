"""Merges equal weight matrices, such as those that each branch of a merged decoder holds.

onnx-ir's pass has no lower limit on size, so it would also merge biases and gains, which each layer changes for itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.query import constant, is_float, shape_of
from qtool.passes.pattern import Edit, whole_graph

_LEAST_ENTRIES = 1024
_SAMPLE = 64


@whole_graph
def match(graph: ir.Graph) -> Edit | None:
    alike: dict[tuple[int | None, ...], list[ir.Value]] = defaultdict(list)
    for value in graph.initializers.values():
        shape, exposed = shape_of(value) or (), value.is_graph_input() or value.is_graph_output()
        if is_float(value) and not exposed and len(shape) > 1 and math.prod(n or 0 for n in shape) >= _LEAST_ENTRIES:
            alike[shape].append(value)
    duplicates = [pair for weights in alike.values() if len(weights) > 1 for pair in _duplicates(weights)]

    def edit(_: Editor) -> None:
        for copy, first in duplicates:
            copy.replace_all_uses_with(first)
            prune(copy)

    return edit if duplicates else None


def _duplicates(weights: list[ir.Value]) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield each weight that equals an earlier one, with that one. At most two are in memory at a time."""
    by_sample: dict[bytes, list[ir.Value]] = defaultdict(list)
    for value in weights:
        array = np.asarray(constant(value))
        similar = by_sample[array.flat[:: array.size // _SAMPLE + 1].tobytes()]
        if first := next((known for known in similar if np.array_equal(np.asarray(constant(known)), array)), None):
            yield value, first
        else:
            similar.append(value)
