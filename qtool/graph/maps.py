"""Carrying map types, such as a scikit-learn classifier's output, through onnx-ir, which has no class for them."""

from __future__ import annotations

import onnx

_HIDDEN = "qtool.type"


def hide_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """Move each map type among the inputs and outputs into that value's metadata, and drop the others."""
    for value in (*model.graph.input, *model.graph.output):
        if holds_map(value.type):
            value.metadata_props.add(key=_HIDDEN, value=value.type.SerializeToString().hex())
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if holds_map(value.type):
            value.ClearField("type")
    return model


def reveal_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    for value in (*model.graph.input, *model.graph.output):
        for entry in [entry for entry in value.metadata_props if entry.key == _HIDDEN]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return model


def holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return holds_map(getattr(kind, field).elem_type)
    return field == "map_type"
