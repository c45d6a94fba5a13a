"""Opening data: tell its format, and hand it to that format's reader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from qtool.data.arrays import read_array_files
from qtool.data.assemble import assemble
from qtool.data.discover import files_under
from qtool.data.items import make_request
from qtool.data.options import DataOptions
from qtool.errors import InputError
from qtool.feeds import Feeds, InputSpec

Data: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]]
)


def open_data(data: Data, inputs: tuple[InputSpec, ...], outputs: Sequence[str], options: DataOptions) -> Feeds:
    """Feeds for a model with these inputs and outputs. Raises InputError for what can be checked cheaply."""
    request = make_request(inputs, outputs, options)
    if not isinstance(data, str | os.PathLike):
        raise InputError("data", "is not a path", "give a .npy or .npz file, or a folder of them")
    root = Path(data)
    files = [path for path in files_under(root) if path.suffix in (".npy", ".npz")] if root.is_dir() else [root]
    if not files:
        raise InputError(root, "holds no data", "give a folder of .npy or .npz files")
    return assemble(read_array_files(root, files, request), request, str(root), files)
