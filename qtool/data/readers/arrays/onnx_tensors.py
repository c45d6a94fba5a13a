"""ONNX test data: folders such as test_data_set_0, with one input_N.pb for each input."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qtool.data.items import Items, Reader
from qtool.data.readers.arrays.sets import ArraySet, read_array_sets
from qtool.data.request import Request
from qtool.data.shapes import check_size
from qtool.errors import InputError
from qtool.files import opened


def read_test_data_sets(root: Path, files: Sequence[Path], request: Request) -> Items:
    sets = [
        ArraySet(str(folder if root.is_dir() else root), functools.partial(_open_set, list(paths), request))
        for folder, paths in itertools.groupby(files, lambda path: path.parent)
    ]
    return read_array_sets(sets, request, "test data set", alone=False)


@contextmanager
def _open_set(paths: Sequence[Path], request: Request) -> Iterator[dict[str, np.ndarray]]:
    names, arrays = zip(*map(_load, paths), strict=True)
    # Many published sets have tensors with no names or stale ones; onnx's own test runner goes by position.
    if not {spec.name for spec in request.wanted} <= set(names):
        names = tuple(f"arr_{index}" for index in range(len(paths)))
    yield dict(zip(names, arrays, strict=True))


def _load(path: Path) -> tuple[str, np.ndarray]:
    remedy = "write it with onnx.save_tensor(onnx.numpy_helper.from_array(array), file)"
    with opened(path) as file:
        check_size([path.stat().st_size], 1, path)
        content = file.read()
    try:
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(path, "keeps its values in another file", remedy)
        return str(tensor.name), onnx.numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(path, "is damaged or is not an ONNX tensor", remedy) from error


ONNX_TENSORS = Reader(
    "ONNX tensors",
    read_test_data_sets,
    (".pb",),
    ("file_holds",),
    is_data=lambda path: bool(re.fullmatch("input_[0-9]+", path.stem, re.IGNORECASE)),
)
