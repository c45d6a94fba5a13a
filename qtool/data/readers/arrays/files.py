""".npy and .npz files as data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from qtool.data.items import Items, Reader
from qtool.data.readers.arrays.npy import open_arrays
from qtool.data.readers.arrays.sets import ArraySet, read_array_sets
from qtool.data.request import Request


def read_array_files(root: Path, files: Sequence[Path], request: Request) -> Items:
    if sets := _one_file_per_input(files, request):
        return read_array_sets(sets, request, "file set", alone=len(sets) == 1)
    sets = [ArraySet(str(path), functools.partial(open_arrays, path), path.parent) for path in files]
    return read_array_sets(sets, request, "file", alone=not root.is_dir(), files=files)


def _one_file_per_input(files: Sequence[Path], request: Request) -> list[ArraySet]:
    """Return a set for each folder, if the model has several inputs and the files are named after them."""
    if len(request.wanted) < 2 or not {spec.name for spec in request.wanted} <= {path.stem for path in files}:
        return []

    @contextmanager
    def open_all(paths: list[Path]) -> Iterator[dict[str, Any]]:
        with ExitStack() as stack:
            yield {path.stem: next(iter(stack.enter_context(open_arrays(path)).values())) for path in paths}

    folders = itertools.groupby(files, lambda path: path.parent)
    return [ArraySet(str(folder), functools.partial(open_all, list(paths))) for folder, paths in folders]


ARRAYS = Reader("arrays", read_array_files, (".npy", ".npz"), ("file_holds",), signatures=(b"\x93NUMPY",))
