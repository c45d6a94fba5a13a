"""The forms in which a program hands over an input, each as a shape and a way to read it.

Most feeds are not kept, and their values are never touched.
"""

from __future__ import annotations

import ctypes
import functools
import re
import zlib
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from .sampling import Traits
from .values import is_valid

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_HAS_NUMPY_TYPE = re.compile(r"(?:optional\()?tensor\((float|float16|double|string|bool|u?int(?:8|16|32|64))\)+")
_SHORT_AXIS_BITS = 4  # lengths below 16 are one class; from there, each doubling is another


class Unrecordable(Exception):
    """A feed that cannot be saved, with the reason in the user's terms."""


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]


class Pointer(NamedTuple):
    """What `IOBinding.bind_input` was given."""

    device: str
    shape: tuple[int, ...]
    address: int


@functools.lru_cache(maxsize=None)
def _dtype_of(name: str, declared: str) -> np.dtype:
    match = _HAS_NUMPY_TYPE.fullmatch(declared)
    if not match:
        raise Unrecordable(f"its input '{name}' is a {declared}, which an .npz file cannot hold")
    return np.dtype(_NUMPY_NAMES.get(match[1], match[1]))


def tensors_of(feed: Mapping[str, Any], declared: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the feed's tensors, in the order of the model's inputs."""
    given = ((name, feed.get(name), kind) for name, kind in declared.items())
    return {name: _tensor(name, value, _dtype_of(name, kind)) for name, value, kind in given if value is not None}


def _tensor(name: str, value: Any, dtype: np.dtype) -> Tensor:
    if isinstance(value, Pointer):
        if value.device.lower() != "cpu":
            raise Unrecordable(f"its input '{name}' is bound to memory on '{value.device}'; run the program on the CPU")
        return Tensor(value.shape, dtype, lambda: _at_address(value.address, value.shape, dtype))
    if type(value).__name__ == "OrtValue":
        return Tensor(tuple(value.shape()), dtype, value.numpy)
    array = value if isinstance(value, np.ndarray) else np.asarray(value, dtype)
    return Tensor(array.shape, dtype, lambda: array)


def _at_address(address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    if not size:
        return np.zeros(shape, dtype)
    if not address or min(shape, default=0) < 0:
        raise Unrecordable("an input is bound to no memory")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


@functools.lru_cache(maxsize=4096)
def _describe(shape: tuple[int, ...], dtype: np.dtype) -> tuple[str, str, int]:
    """Return an input's layout, the size classes of its axes, and its number of elements.

    The layout marks an empty cache and a lone token, for which a decoder takes another branch.
    """
    count = int(np.prod(shape, dtype=np.int64))
    layout = "empty" if not count else "token" if dtype.kind in "iu" and shape[-1:] == (1,) else "full"
    return layout, str([max(length.bit_length(), _SHORT_AXIS_BITS) for length in shape]), count


def traits_of(tensors: Mapping[str, Tensor]) -> tuple[Traits, int]:
    """Return the feed's traits, and its size in bytes."""
    layouts, sizes, scalars, size = [], [], {}, 0
    for name, tensor in tensors.items():
        layout, classes, count = _describe(tensor.shape, tensor.dtype)
        layouts.append(f"{name}:{layout}")
        sizes.append(classes)
        size += count * tensor.dtype.itemsize
        if count == 1 and tensor.dtype.kind != "O":
            scalars[name] = str(tensor.read().item())
    return Traits(" ".join(layouts), scalars, "".join(sizes)), size


def arrays_of(tensors: Mapping[str, Tensor], copy: bool) -> dict[str, np.ndarray]:
    arrays = {}
    for name, tensor in tensors.items():
        array = np.asarray(tensor.read(), order="C")
        if array.dtype.kind in "OS":  # as fixed-width text, which needs no pickle
            texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
            array = np.array(texts, str).reshape(array.shape)
        arrays[name] = array.copy() if copy else array
    return arrays


def check_values(arrays: Mapping[str, np.ndarray]) -> None:
    if not arrays:
        raise Unrecordable("they gave no input at all")
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not is_valid(array, name).all():
            raise Unrecordable(f"its input '{name}' held NaN or infinity, which --data refuses")


def checksums_of(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {
        name: zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(f"{array.dtype.str}{array.shape}".encode()))
        for name, array in arrays.items()
    }
