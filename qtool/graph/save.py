"""Serializing a model, with its large tensors embedded or in files beside it."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qtool.files import atomic_write
from qtool.graph.protos import reveal_maps
from qtool.graph.query import array_of, initializers, name_of

# Shape inference reads small constants, and only embedded ones.
SMALL_TENSOR_BYTES = 16 << 10
# protobuf stops at 2 GB, and takes three times the size in memory to get there.
MAX_EMBEDDED_BYTES = 1 << 30

Place = Callable[[ir.TensorProtocol], tuple[str, int]]


def serialize(model: ir.Model, place: Place | None = None) -> onnx.ModelProto:
    """Return the model as a protobuf. With `place`, large tensors are external, at the file and offset it gives."""
    originals = list(initializers(model))
    try:
        for value, tensor in originals:
            if place and is_large(tensor):
                location, offset = place(tensor)
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name_of(value)
                )
            elif isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(array_of(tensor), tensor.dtype)
        return reveal_maps(ir.serde.serialize_model(model))
    finally:
        for value, tensor in originals:
            value.const_value = tensor


def raw_bytes(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(array_of(tensor)).reshape(-1).view(np.uint8).data


def save_model(model: ir.Model, path: Path) -> int:
    """Write the model atomically, and return its size in bytes.

    An external data file is named after its content and written first, so the model at `path` and the data that
    it names belong together at every instant.
    """
    tensors = [tensor for _, tensor in initializers(model)]
    earlier, data, size = _data_files(path), None, 0
    if sum(tensor.nbytes for tensor in tensors) <= MAX_EMBEDDED_BYTES:
        proto = serialize(model)
    else:
        data, offsets = _write_data([tensor for tensor in tensors if is_large(tensor)], path)
        location, size = data.name, data.stat().st_size
        proto = serialize(model, lambda tensor: (location, offsets[id(tensor)]))
    before = _inode(path)
    try:
        with atomic_write(path) as file:
            size += file.write(proto.SerializeToString(deterministic=True))
    except BaseException:
        # A signal may come just after the new model took its place.
        if data and data not in earlier and _inode(path) == before:
            data.unlink(missing_ok=True)
        raise
    for stale in earlier - {data}:
        with suppress(OSError):
            stale.unlink()
    return size


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _data_stem(path: Path) -> str:
    """Return how the names of the model's data files begin. It is ASCII, so that every locale reads it alike."""
    name = os.fsencode(path.name)
    return name.decode() if name.isascii() else re.sub(rb"[^ -~]+", b"_", name).decode() + f"-{zlib.crc32(name):08x}"


def _data_files(path: Path) -> set[Path]:
    """Return the external data files that earlier runs wrote for this path."""
    pattern = re.compile(re.escape(_data_stem(path)) + r"\.[0-9a-f]{16}\.data")
    try:
        return {sibling for sibling in path.parent.iterdir() if pattern.fullmatch(sibling.name)}
    except OSError:
        return set()


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_TENSOR_BYTES


def _write_data(tensors: list[ir.TensorProtocol], path: Path) -> tuple[Path, dict[int, int]]:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(raw_bytes(tensor))
    data = path.with_name(f"{_data_stem(path)}.{digest.hexdigest()[:16]}.data")
    offsets = {}
    with atomic_write(data) as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % 64))
            offsets[id(tensor)] = file.tell()
            file.write(raw_bytes(tensor))
    return data, offsets
