"""Merges equal weight matrices, such as those that each branch of a merged decoder holds.

onnx-ir's pass has no lower limit on size, so it would also merge biases and gains, which each layer changes for itself.
"""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import constant, mapped, weight_shape

_LEAST_ENTRIES = 1024
_SAMPLE = 64


def rewrite(editor: Editor) -> None:
    alike: dict[tuple[int, ...], list[ir.Value]] = defaultdict(list)
    for value in editor.model.graph.initializers.values():
        shape, exposed = weight_shape(value), value.is_graph_input() or value.is_graph_output()
        if not exposed and len(shape) > 1 and math.prod(shape) >= _LEAST_ENTRIES:
            alike[shape].append(value)
    for weights in (weights for weights in alike.values() if len(weights) > 1):
        by_sample: dict[bytes, list[ir.Value]] = defaultdict(list)
        for value, tensor in ((value, value.const_value) for value in weights if value.const_value is not None):
            array = mapped(tensor)  # most of it is never read
            similar = by_sample[array.flat[:: array.size // _SAMPLE + 1].tobytes()]
            if first := next((known for known in similar if np.array_equal(np.asarray(constant(known)), array)), None):
                editor.merge(value, first)
            else:
                similar.append(value)
