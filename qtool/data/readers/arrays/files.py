"""Files of arrays as data: .npy, .npz, and ONNX test data, which has folders with one input_N.pb for each input."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qtool.data.items import Items, Reader
from qtool.data.readers.arrays.npy import open_arrays
from qtool.data.readers.arrays.sets import ArraySet, read_array_sets
from qtool.data.request import Request
from qtool.data.shapes import check_size
from qtool.errors import InputError
from qtool.files import opened, refusing


def read_array_files(root: Path, files: Sequence[Path], request: Request) -> Items:
    stems = {path.stem for path in files}
    named = [spec for spec in request.usable if spec.name in stems]
    if len(named) > 1 and all(spec in named for spec in request.wanted):
        sets = [ArraySet(str(folder), partial(_open_by_stem, paths)) for folder, paths in _by_folder(files)]
        return read_array_sets(sets, request, "file set", alone=len(sets) == 1)
    sets = [ArraySet(str(path), partial(open_arrays, path), path.parent) for path in files]
    return read_array_sets(sets, request, "file", alone=not root.is_dir(), files=files)


def read_test_data(root: Path, files: Sequence[Path], request: Request) -> Items:
    sets = [
        ArraySet(str(folder if root.is_dir() else root), partial(_open_tensors, paths, request))
        for folder, paths in _by_folder(files)
    ]
    return read_array_sets(sets, request, "test data set", alone=False)


def _by_folder(files: Sequence[Path]) -> list[tuple[Path, list[Path]]]:
    return [(folder, list(paths)) for folder, paths in itertools.groupby(files, lambda path: path.parent)]


@contextmanager
def _open_by_stem(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Yield the arrays of files that are each named after an input."""
    with ExitStack() as stack:
        yield {path.stem: next(iter(stack.enter_context(open_arrays(path)).values())) for path in paths}


@contextmanager
def _open_tensors(paths: Sequence[Path], request: Request) -> Iterator[dict[str, np.ndarray]]:
    declared = [spec for spec in request.inputs if not spec.has_default]
    names, arrays = zip(*(_load_tensor(path, bool(request.optional)) for path in paths), strict=True)
    # Many published sets have tensors with no names or stale ones; onnx's own test runner goes by position.
    if not {spec.name for spec in request.by_position()[0]} <= set(names):
        is_complete = request.optional and len(paths) == len(declared)
        names = tuple(declared[index].name if is_complete else f"arr_{index}" for index in range(len(paths)))
    yield {name: array for name, array in zip(names, arrays, strict=True) if array is not None}


def _load_tensor(path: Path, may_be_optional: bool) -> tuple[str, np.ndarray | None]:
    """Return the file's name for its tensor, and the values, or None for an optional value that is empty."""
    remedy = "write it with onnx.save_tensor(onnx.numpy_helper.from_array(array), file)"
    with opened(path) as file, refusing(path, "is damaged or is not an ONNX tensor", remedy):
        check_size([path.stat().st_size], 1, path)
        content = file.read()
        optional = _as_optional(content) if may_be_optional else None
        if optional is not None and not optional.HasField("tensor_value"):
            return str(optional.name), None
        tensor = onnx.TensorProto.FromString(content) if optional is None else optional.tensor_value
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(path, "keeps its values in another file", remedy)
        return str((optional or tensor).name), onnx.numpy_helper.to_array(tensor)


def _as_optional(content: bytes) -> onnx.OptionalProto | None:
    """A file does not say which message it holds. A plain tensor has fields that an optional value lacks."""
    with suppress(DecodeError):
        optional = onnx.OptionalProto.FromString(content)
        optional.DiscardUnknownFields()
        if optional.ByteSize() == len(content):
            return optional
    return None


def _is_test_input(path: Path) -> bool:
    return bool(re.fullmatch("input_[0-9]+", path.stem, re.IGNORECASE))


ARRAYS = Reader("arrays", read_array_files, (".npy", ".npz"), ("file_holds",), signatures=(b"\x93NUMPY",))
ONNX_TENSORS = Reader("ONNX tensors", read_test_data, (".pb",), ("file_holds",), is_data=_is_test_input)
