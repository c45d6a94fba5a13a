"""Eliminates common subexpressions, such as the mask that each block of a decoder computes again.

onnx-ir's pass leaves subgraphs out, and renames a tensor that equals an output. Calibration files go by name.
"""

from collections.abc import Hashable

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import RANDOM_OPS, array_of, bodies

_SMALL = 8  # constants of up to so many entries are told apart by content


def merge_repeats(editor: Editor) -> None:
    for graph in list(editor.model.graphs()):
        first: dict[Hashable, ir.Value] = {}
        for node in graph:
            if len(node.outputs) != 1 or node.op_type in (*RANDOM_OPS, "Dropout") or any(True for _ in bodies(node)):
                continue
            output = node.outputs[0]
            key = (
                node.op_identifier(),
                tuple(map(_identity, node.inputs)),
                tuple(map(_setting, node.attributes.values())),
            )
            if first.setdefault(key, output) is not output and not output.is_graph_output():
                editor.merge(output, first[key])


def _identity(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else value.const_value
    return value if tensor is None or tensor.size > _SMALL else _content(tensor)


def _setting(setting: ir.Attr) -> Hashable:
    return setting.name, _content(setting.value) if setting.type == ir.AttributeType.TENSOR else repr(setting.value)


def _content(tensor: ir.TensorProtocol) -> Hashable:
    array = array_of(tensor)
    return tensor.dtype, array.shape, array.tobytes()
