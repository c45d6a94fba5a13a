"""Turning sparse weights into dense ones, as onnxruntime does when it loads them. onnx-ir would drop them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from qtool.errors import InputError
from qtool.limits import MAX_FOLDED_BYTES


def densify(model: onnx.ModelProto, path: Path) -> None:
    holders = [holder for top in (model.graph, *model.functions) for holder in _with_subgraphs(top)]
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


def _with_subgraphs(holder: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    yield holder
    for node in holder.node:
        for found in node.attribute:
            if found.HasField("g"):
                yield from _with_subgraphs(found.g)
