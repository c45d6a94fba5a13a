"""Data from Python: a user's function in a file, or the objects that a caller passes."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.items import Items, log
from qtool.data.readers.arrays.bundles import Bundle, match_names, read_bundles
from qtool.data.readers.arrays.npy import StoredArray
from qtool.data.request import Request
from qtool.data.scripts import load_function, running
from qtool.errors import InputError
from qtool.files import cause_of
from qtool.limits import MAX_GENERATED_FEEDS, MAX_UNPACKED_BYTES
from qtool.progress import track

_PURPOSE = "function that takes no arguments and yields dicts of input name to array"
_YIELD_FEEDS = "give dicts of input name to array"


def read_function(script: Path, name: str | None, request: Request) -> Items:
    function = load_function(script, name, _PURPOSE)
    with running(script, _PURPOSE):
        return read_objects(function, f"{script}:{name}", request)


def read_objects(data: Any, source: str, request: Request) -> Items:
    """Arrays with samples on the first axis, feeds in any iterable, or a function that gives either."""
    if callable(data):
        data = data()
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        arrays = _arrays_of(data, source, request)
        return read_bundles([Bundle(source, lambda: nullcontext(arrays))], request, "set", alone=True)
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(source, f"gives {type(data).__name__}, not feeds", _YIELD_FEEDS)
    bundles = _in_memory(data, source, request) if isinstance(data, Sequence) else _spooled(data, source, request)
    if not bundles:
        raise InputError(source, "gives no feeds", _YIELD_FEEDS)
    return read_bundles(bundles, request, "item", alone=False)


def _in_memory(feeds: Sequence[Any], source: str, request: Request) -> list[Bundle]:
    def bundle(index: int) -> Bundle:
        where = f"{source}, feed {index}"
        return Bundle(where, lambda: nullcontext(_arrays_of(feeds[index], where, request)))

    return [bundle(index) for index in range(len(feeds))]


def _spooled(feeds: Iterable[Any], source: str, request: Request) -> list[Bundle]:
    """Run a generator once into a scratch file, so that every pass sees the same feeds even if it shuffles."""
    wanted = request.options.max_feeds
    horizon = max(10 * wanted, 1000) if wanted else None
    spool, bundles = _Spool(), list[Bundle]()
    for feed in track(itertools.islice(feeds, horizon), "Reading data"):
        where = f"{source}, feed {len(bundles)}"
        arrays = _arrays_of(feed, where, request)
        match_names(list(arrays), request, where)  # now, not after a slow generator has run to its end
        bundles.append(Bundle(where, spool.add(arrays)))
        if len(bundles) > MAX_GENERATED_FEEDS or spool.size > MAX_UNPACKED_BYTES:
            fact = f"gives more than the limit of {MAX_GENERATED_FEEDS:,} feeds or {MAX_UNPACKED_BYTES >> 30} GB"
            raise InputError(source, fact, "make it stop, or pass --max-feeds")
    if len(bundles) == horizon:
        log.info("data: --max-feeds chooses among the first %d that %s gives", horizon, source)
    return bundles


class _Spool:
    """Arrays in a file without a name, which vanishes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the feeds)
        weakref.finalize(self, self._file.close)
        self.size = 0

    def add(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], Any]:
        offsets = {}
        try:
            for name, array in arrays.items():
                offsets[name] = self._file.seek(0, os.SEEK_END)
                np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            fact = f"cannot hold a copy of the feeds ({cause_of(error)})"
            raise InputError(tempfile.gettempdir(), fact, "set TMPDIR to a larger disk, or pass --max-feeds") from error
        self.size = self._file.tell()
        return functools.partial(self._open, offsets)

    @contextmanager
    def _open(self, offsets: Mapping[str, int]) -> Iterator[dict[str, StoredArray]]:
        arrays = {}
        for name, offset in offsets.items():
            self._file.seek(offset)
            arrays[name] = StoredArray(self._file, self.size, Path(tempfile.gettempdir()))
        yield arrays


def _arrays_of(feed: Any, where: str, request: Request) -> dict[str, np.ndarray]:
    if isinstance(feed, Mapping):
        used = {spec.name for spec in request.inputs} & set(feed)
        # What the model does not take may be anything, such as a caption; it is named, but never converted.
        return {str(key): _array(feed[key], key, where) if key in used else np.empty(0) for key in feed}
    if isinstance(feed, tuple | list) and feed and hasattr(feed[0], "shape") and feed[0].shape:
        # A data loader's (inputs, labels): what follows the model's inputs is dropped.
        return {f"arr_{index}": _array(feed[index], index, where) for index in range(len(feed))[: len(request.wanted)]}
    return {"arr_0": _array(feed, request.wanted[0].name, where)}


def _array(value: Any, name: object, where: str) -> np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise InputError(where, f"'{name}' is not an array ({str(error)[:80]})", _YIELD_FEEDS) from error
    if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
        raise InputError(where, f"'{name}' is {type(value).__name__}, not an array of numbers or text", _YIELD_FEEDS)
    return array.astype(str) if array.dtype.hasobject else array
