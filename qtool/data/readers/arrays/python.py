"""Data from Python: a user's function in a file, or the objects that a caller passes."""

import functools
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.items import Items, log
from qtool.data.readers.arrays.sets import ArraySet, match_names, read_array_sets
from qtool.data.request import Request
from qtool.data.scripts import load_function, running
from qtool.data.shapes import fits
from qtool.errors import InputError
from qtool.feeds import InputSpec
from qtool.files import refusing
from qtool.limits import MAX_GENERATED_FEEDS, MAX_UNPACKED_BYTES
from qtool.progress import track

_PURPOSE = "function that takes no arguments and yields dicts of input name to array"
_YIELD_FEEDS = "give dicts of input name to array"
_MAKE_ROOM = "set TMPDIR to a larger disk, or pass --max-feeds"


def read_function(script: Path, name: str | None, request: Request) -> Items:
    function = load_function(script, name, _PURPOSE)
    with running(script, _PURPOSE):
        return read_objects(function, f"{script}:{name}", request)


def read_objects(data: Any, source: str, request: Request) -> Items:
    """Read arrays with samples on the first axis, feeds in any iterable, or a function that gives either."""
    if callable(data):
        data = data()
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        arrays = _arrays_of(data, source, request)
        return read_array_sets([ArraySet(source, lambda: nullcontext(arrays))], request, "set", alone=True)
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(source, f"gives {type(data).__name__}, not feeds", _YIELD_FEEDS)
    sets = _in_memory(data, source, request) if isinstance(data, Sequence) else _spooled(data, source, request)
    if not sets:
        raise InputError(source, "gives no feeds", _YIELD_FEEDS)
    return read_array_sets(sets, request, "item", alone=False)


def _in_memory(feeds: Sequence[Any], source: str, request: Request) -> list[ArraySet]:
    def array_set(index: int) -> ArraySet:
        where = f"{source}, feed {index}"
        return ArraySet(where, lambda: nullcontext(_arrays_of(feeds[index], where, request)))

    return [array_set(index) for index in range(len(feeds))]


def _spooled(feeds: Iterable[Any], source: str, request: Request) -> list[ArraySet]:
    """Run a generator once into a scratch file, so that every pass sees the same feeds even if it shuffles."""
    wanted = request.options.max_feeds
    limit = max(10 * wanted, 1000) if wanted else None
    # The file has no name, and so vanishes with the process.
    file, sets = tempfile.TemporaryFile(buffering=0), list[ArraySet]()  # noqa: SIM115 (it lives as long as the feeds)

    @contextmanager
    def load(start: int, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        file.seek(start)
        yield {name: np.load(file) for name in names}

    weakref.finalize(load, file.close)
    for feed in track(itertools.islice(feeds, limit), "Reading data"):
        where = f"{source}, feed {len(sets)}"
        arrays = _arrays_of(feed, where, request)
        match_names(list(arrays), request, where)  # now, not after a slow generator has run to its end
        sets.append(ArraySet(where, functools.partial(load, file.tell(), list(arrays))))
        with refusing(tempfile.gettempdir(), "cannot hold a copy of the feeds", _MAKE_ROOM, OSError):
            for array in arrays.values():
                np.save(file, array, allow_pickle=False)
        if len(sets) > MAX_GENERATED_FEEDS or file.tell() > MAX_UNPACKED_BYTES:
            fact = f"gives more than the limit of {MAX_GENERATED_FEEDS:,} feeds or {MAX_UNPACKED_BYTES >> 30} GB"
            raise InputError(source, fact, "make it stop, or pass --max-feeds")
    if len(sets) == limit:
        log.info("data: --max-feeds chooses among the first %d that %s gives", limit, source)
    return sets


def _arrays_of(feed: Any, where: str, request: Request) -> dict[str, np.ndarray]:
    optional, fewest = {spec.name for spec in request.inputs if spec.is_optional}, request.by_position()[0]
    if isinstance(feed, Mapping):
        given = {key: value for key, value in feed.items() if value is not None or key not in optional}
        used = {spec.name for spec in request.inputs}
        # What the model does not take may be anything, such as a caption; it is named, but never converted.
        return {str(key): _array(feed[key], key, where) if key in used else np.empty(0) for key in given}
    if isinstance(feed, tuple | list) and feed and (getattr(feed[0], "shape", ()) or (optional and feed[0] is None)):
        # A data loader's (inputs, labels): what follows the model's inputs is dropped.
        for specs in reversed(request.by_position()):
            if optional and len(specs) <= len(feed) and all(map(_may_fill, feed, specs)):
                return _arrays_of({spec.name: value for spec, value in zip(specs, feed, strict=False)}, where, request)
        return {f"arr_{index}": _array(feed[index], index, where) for index in range(len(feed))[: len(fewest)]}
    return {"arr_0": _array(feed, fewest[0].name, where)}


def _may_fill(value: Any, spec: InputSpec) -> bool:
    """Return whether a value can be meant for the input. Labels in the place of an optional one seldom fit it."""
    if value is None or not spec.is_optional:
        return spec.is_optional or value is not None
    shape = tuple(getattr(value, "shape", ()))
    if spec.shape is None or fits(shape, spec.shape):
        return True
    return fits((1, *shape), spec.shape) and isinstance(spec.shape[-1], int)


def _array(value: Any, name: object, where: str) -> np.ndarray:
    with refusing(where, f"'{name}' is not an array", _YIELD_FEEDS, (ValueError, TypeError)):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
        raise InputError(where, f"'{name}' is {type(value).__name__}, not an array of numbers or text", _YIELD_FEEDS)
    return array.astype(str) if array.dtype.hasobject else array
