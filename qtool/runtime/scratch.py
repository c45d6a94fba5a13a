"""Handing a model in memory to onnxruntime without copying its weights each time.

A search opens many sessions on models that share most weights. Each large tensor is written to a scratch
folder once, and its file goes when the tensor does.
"""

import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qtool.errors import InputError
from qtool.files import cause_of
from qtool.graph.load import load_model
from qtool.graph.query import RANDOM_OPS, initializers, name_of, top_graphs
from qtool.graph.save import is_large, raw_bytes, serialize

_SPILLED = "qtool.spilled"
_HELD_BYTES = 64 << 20
_numbers = itertools.count()


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    if not _is_utf8_path(tempfile.gettempdir()):
        raise InputError(tempfile.gettempdir(), "is not a UTF-8 name, which onnxruntime needs", "set TMPDIR to another")
    return tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True)


def no_room(cause: object) -> InputError:
    fact = f"scratch files cannot be written ({cause})"
    return InputError(tempfile.tempdir or "TMPDIR", fact, "free some space or set TMPDIR")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder for files that onnxruntime writes."""
    try:
        folder = tempfile.TemporaryDirectory(dir=_folder().name, ignore_cleanup_errors=True)
    except OSError as error:
        raise no_room(cause_of(error)) from error
    with folder as name:
        yield Path(name)


def _is_utf8_path(path: Path | str) -> bool:
    """Return whether onnxruntime can open the path. It takes paths as UTF-8, whatever the locale."""
    return os.name == "nt" or str(path).encode(errors="replace") == os.fsencode(path)


class _ScratchFile:
    def __init__(self, suffix: str, content: bytes | memoryview) -> None:
        try:
            self.path = Path(_folder().name, f"{next(_numbers)}{suffix}")
            self.remove = weakref.finalize(self, _remove, self.path)
            self.path.write_bytes(content)
        except OSError as error:
            raise no_room(cause_of(error)) from error


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows refuses while it is mapped; it then goes with the folder
        path.unlink()


_mapped: dict[tuple[int, int], _ScratchFile] = {}  # by the address and the length of the array that maps it


def kept_on_disk(array: np.ndarray) -> np.ndarray:
    """Return the array from a scratch file. It takes no memory until it is read, and sessions load it from there."""
    if hasattr(os, "sysconf") and 2 * len(_mapped) > os.sysconf("SC_OPEN_MAX") > 0:  # each holds an open file
        return array
    file = _ScratchFile(".data", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    found = np.memmap(file.path, array.dtype, "r", shape=array.shape)
    _mapped[key := (found.ctypes.data, found.nbytes)] = file
    weakref.finalize(found, _mapped.pop, key)
    return np.asarray(found)


def _spill(tensor: ir.TensorProtocol) -> tuple[str, int]:
    """Write a tensor to a scratch file unless it has one, and return the file's name and the offset."""
    if _SPILLED not in tensor.meta:
        content = raw_bytes(tensor)
        known = _mapped.get((np.frombuffer(content, np.uint8).ctypes.data, len(content)))
        tensor.meta[_SPILLED] = known or _ScratchFile(".data", content)
    return tensor.meta[_SPILLED].path.name, 0


def move_weights_to_disk(model: ir.Model) -> None:
    """Free a large model's weights from memory, and leave them in the scratch files that its sessions need anyway."""
    held = [(value, tensor) for value, tensor in initializers(model) if type(tensor) is ir.Tensor and is_large(tensor)]
    if sum(tensor.nbytes for _, tensor in held) < _HELD_BYTES:
        return
    while held:
        value, tensor = held.pop()
        value.const_value = moved_to_disk(tensor, name_of(value))


def moved_to_disk(tensor: ir.TensorProtocol, name: str) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    moved = ir.ExternalTensor(
        *_spill(tensor), tensor.nbytes, tensor.dtype, shape=shape, name=name, base_dir=_folder().name
    )
    moved.meta[_SPILLED] = tensor.meta[_SPILLED]
    return moved


@contextmanager
def on_disk(model: ir.Model | Path) -> Iterator[Path]:
    """Yield a path from which the model can be loaded while the context lasts.

    Random operators get a seed, so that two models in memory draw the same numbers and can be compared.
    """
    if isinstance(model, Path):
        if _is_utf8_path(model):
            yield model
            return
        model = load_model(model).model
    graphs = top_graphs(model)
    unseeded = [n for g in graphs for n in g.all_nodes() if n.op_type in RANDOM_OPS and "seed" not in n.attributes]
    try:
        for node in unseeded:
            node.attributes["seed"] = ir.AttrFloat32("seed", 1.0)
        file = _ScratchFile(".onnx", serialize(model, _spill).SerializeToString())
    finally:
        for node in unseeded:
            node.attributes.pop("seed", None)
    try:
        yield file.path
    finally:
        file.remove()
