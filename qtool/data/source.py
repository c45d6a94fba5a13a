"""Opening data: the four steps, in their order."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from qtool.data.batch import Batcher, batch_of
from qtool.data.conform import conform
from qtool.data.find import find_data
from qtool.data.items import Items, log
from qtool.data.options import DataOptions, flag_of
from qtool.data.readers.arrays.files import ARRAYS
from qtool.data.readers.arrays.python import read_function, read_objects
from qtool.data.readers.synthetic import RANDOM_OPTIONS, read_random
from qtool.data.request import Request, make_request
from qtool.errors import InputError, listed
from qtool.feeds import Cache, Feed, Feeds, InputSpec

Data: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]]
)

_FOR_ANY_DATA = ("max_feeds", "batch_size", "state", "fill", "shape")
_FUNCTION = re.compile(r"(.+\.py)(?::+([^/\\]*))?", re.IGNORECASE | re.DOTALL)


def open_data(
    data: Data,
    inputs: tuple[InputSpec, ...],
    outputs: Sequence[str],
    options: DataOptions,
    models: Sequence[Path] = (),
    accepts: Callable[[Feed], bool] = lambda feed: True,
) -> Feeds:
    """Return the feeds for a model with these inputs and outputs. Faults that are cheap to find are raised now.

    A tokenizer or a preprocessor that the data needs, and the options do not give, is looked for beside `models`.
    `accepts` says whether the model runs on a feed, by which a reader can find a limit that the model does not declare.
    """
    plain = make_request(inputs, outputs, options, models)
    request = replace(plain, runs=lambda sample: accepts(conform(batch_of(sample, plain), plain)))
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else "data"
    items, files = _decode(data, source, request)
    batcher = Batcher(items, request, source)
    if items.check:
        items.check(batcher.positions)

    def read() -> Iterator[Feed]:
        decoded = items.read(batcher.positions)
        return (conform(batch, request) for batch in batcher.group(decoded))

    first = next(read())  # most faults show in the first feed
    description = batcher.describe() + "".join(f"; found {path} beside the model" for path in items.found)
    log.info("data: %s", description)
    given = {*first, *items.given, *Cache.of(inputs, outputs).fed_back.values()}
    if absent := [spec.name for spec in request.optional if spec.name not in given]:
        names = f"input {listed(absent)}" if len(absent) == 1 else f"inputs {listed(absent)}"
        log.warning("no feed gives the optional %s, so calls that do are neither calibrated nor judged", names)
    return Feeds(
        read,
        batcher.count,
        source,
        state=dict(options.state),
        files=(*files, *items.found),
        sample_count=sum(items.sizes) if items.sizes else items.count,
        sample_order=batcher.sample_order(),
        sample_files=items.sample_files,
    )


def _decode(data: Data, source: str, request: Request) -> tuple[Items, Sequence[Path]]:
    """Return the items of any kind of data, and every file that they depend on."""
    options = request.options
    if not isinstance(data, str | os.PathLike):
        _refuse_unused_flags(options, ARRAYS.options, "the data", ARRAYS.name)
        return read_objects(data, source, request), ()
    if not source:
        raise InputError("--data", "is empty", "give a file or a folder")
    if data == "random":
        _refuse_unused_flags(options, RANDOM_OPTIONS, source, "random numbers")
        return read_random(request), ()
    root = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if (function := _FUNCTION.fullmatch(str(root))) and not os.path.isdir(root):  # noqa: PTH112 (never raises)
        _refuse_unused_flags(options, ARRAYS.options, source, ARRAYS.name)
        return read_function(Path(function[1]), function[2], request), [Path(function[1])]
    reader, files = find_data(root, request)
    _refuse_unused_flags(options, reader.options, source, reader.name)
    settings = [Path(path) for path in (options.preprocessor, options.tokenizer) if path]
    return reader.read(root, files, request), [*files, *settings]


def _refuse_unused_flags(options: DataOptions, used: Sequence[str], source: str, kind: str) -> None:
    """Refuse a flag that the reader ignores, or the user would believe in preprocessing that never happened."""
    for name in options.given():
        if name not in (*_FOR_ANY_DATA, *used):
            raise InputError(flag_of(name), f"has no effect on {source}, which is read as {kind}", "drop the flag")
