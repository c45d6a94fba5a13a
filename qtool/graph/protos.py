"""Edits of a protobuf for what onnx-ir cannot hold: sparse weights, and map types such as a classifier's output."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qtool.errors import InputError
from qtool.limits import MAX_FOLDED_BYTES

_HIDDEN = "qtool.type"


def graphs_in(top: Any) -> list[Any]:
    """Return a GraphProto or a FunctionProto, and all its subgraphs."""
    return [top, *(g for node in top.node for a in node.attribute if a.HasField("g") for g in graphs_in(a.g))]


def densify(model: onnx.ModelProto, path: Path) -> None:
    """Turn sparse weights into dense ones, as onnxruntime does when it loads them."""
    holders = [holder for top in (model.graph, *model.functions) for holder in graphs_in(top)]
    room = MAX_FOLDED_BYTES

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
            raise InputError(path, "keeps sparse weights in external data", "export it with dense weights")
        values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
        if (room := room - math.prod(sparse.dims) * values.itemsize) < 0:
            fact = f"its sparse weights unpack to more than the limit of {MAX_FOLDED_BYTES >> 30} GB"
            raise InputError(path, fact, "export it with dense weights")
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for holder in holders:
        if isinstance(holder, onnx.GraphProto):
            holder.initializer.extend([dense(sparse) for sparse in holder.sparse_initializer])
            del holder.sparse_initializer[:]
        for node in holder.node:
            for found in node.attribute:
                if node.op_type == "Constant" and found.name == "sparse_value" and not found.ref_attr_name:
                    found.CopyFrom(onnx.helper.make_attribute("value", dense(found.sparse_tensor)))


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
