"""Opening data: tell its format, and hand it to that format's reader."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from qtool.data.arrays import read_array_files
from qtool.data.assemble import assemble
from qtool.data.audio import read_audio
from qtool.data.formats import find_data
from qtool.data.images import read_images
from qtool.data.items import Items, Request, make_request
from qtool.data.onnx_tensors import read_test_data_sets
from qtool.data.options import DataOptions, flag_of
from qtool.data.python import read_function, read_objects
from qtool.data.synthetic import read_random
from qtool.data.table import read_tables
from qtool.data.text import read_texts
from qtool.errors import InputError
from qtool.feeds import Feeds, InputSpec

Data: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]]
)

_READERS: dict[str, Callable[[Path, Sequence[Path], Request], Items]] = {
    "arrays": read_array_files,
    "ONNX tensors": read_test_data_sets,
    "images": read_images,
    "audio": read_audio,
    "text": read_texts,
    "tables": read_tables,
}
_FOR_ANY_DATA = {"max_feeds", "batch_size", "state", "fill", "shape"}
_FOR_PIXELS = {"mean", "std", "pixel_max", "resize", "crop_fraction", "interpolation", "layout", "bgr"}
_OPTIONS = {
    "arrays": {"file_holds"},
    "ONNX tensors": {"file_holds"},
    "images": {"preprocessor", "image_size", *_FOR_PIXELS},
    "audio": {"preprocessor", "sample_rate", "window", "hop"},
    "text": {"tokenizer", "max_length", "columns"},
    "tables": {"columns", "decimal", "window", "hop"},
    "random numbers": {"image_size", "max_length"},
}
_FUNCTION = re.compile(r"(.+\.py)(?::+([^/\\]*))?", re.IGNORECASE | re.DOTALL)


def open_data(data: Data, inputs: tuple[InputSpec, ...], outputs: Sequence[str], options: DataOptions) -> Feeds:
    """Feeds for a model with these inputs and outputs. Raises InputError for what can be checked cheaply."""
    request = make_request(inputs, outputs, options)
    if not isinstance(data, str | os.PathLike):
        _refuse_idle_options("arrays", "the data", options)
        return assemble(read_objects(data, "data", request), request, "data", ())
    source = os.fspath(data)
    if not source:
        raise InputError("--data", "is empty", "give a file or a folder")
    if data == "random":
        _refuse_idle_options("random numbers", source, options)
        return assemble(read_random(request), request, source, ())
    root = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if (function := _FUNCTION.fullmatch(str(root))) and not os.path.isdir(root):  # noqa: PTH112 (never raises)
        _refuse_idle_options("arrays", source, options)
        script = Path(function[1])
        return assemble(read_function(script, function[2], request), request, source, [script])
    kind, files = find_data(root, request)
    _refuse_idle_options(kind, source, options)
    settings = [Path(path) for path in (options.preprocessor, options.tokenizer) if path]
    return assemble(_READERS[kind](root, files, request), request, source, [*files, *settings])


def _refuse_idle_options(kind: str, source: str, options: DataOptions) -> None:
    """A flag that did nothing would leave the user believing in preprocessing that never happened."""
    for name in options.given():
        if name not in _FOR_ANY_DATA | _OPTIONS[kind]:
            raise InputError(flag_of(name), f"has no effect on {source}, which is read as {kind}", "drop the flag")
