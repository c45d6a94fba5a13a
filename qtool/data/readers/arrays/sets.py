"""Turning sets of named arrays into items, whether they come from files or from Python."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qtool.data.items import Item, Items, log, positions_by_file
from qtool.data.readers.arrays.layout import Layout, choose_layout, layout_as
from qtool.data.request import Request
from qtool.data.shapes import Shape
from qtool.errors import InputError, counted, listed, nearest


class ArraySet(NamedTuple):
    """Named arrays that belong together, such as those of one .npz file.

    Each array that `open` gives has a `shape` and a `dtype`, and can be indexed by a number or by `()`.
    """

    where: str
    open: Callable[[], AbstractContextManager[Mapping[str, Any]]]
    folder: Path | None = None


class _CheckedSet(NamedTuple):
    array_set: ArraySet
    keys: Mapping[str, str]  # from an input's name to its array's
    shapes: Mapping[str, Shape]
    layout: Layout


def read_array_sets(
    sets: Sequence[ArraySet], request: Request, noun: str, *, alone: bool, files: Sequence[Path] = ()
) -> Items:
    parts = _check_sets(sets, request, alone)
    layouts = [part.layout for part in parts]
    counts = [layout.count for layout in layouts]
    are_samples = all(layout.are_samples for layout in layouts)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for number, indexes in positions_by_file(positions, counts):
            with parts[number].array_set.open() as arrays:
                for index in indexes:
                    yield _item(parts[number], arrays, index)

    sizes = [] if are_samples else [layout.samples_each for layout in layouts for _ in range(layout.count)]
    total = sum(counts) if are_samples else sum(sizes)
    one_each = all(layout.count * layout.samples_each == 1 for layout in layouts)
    first_with = {name: layout for layout in reversed(layouts) for name in layout.shapes}
    return Items(
        sum(counts),
        read,
        f"{counted(total, 'sample')} in {counted(len(sets), noun)}",
        are_samples,
        unbatched=frozenset(name for name, layout in first_with.items() if name in layout.unbatched),
        given=first_with.keys(),
        streams=_stream_lengths(parts, request.options.state.values()),
        sizes=sizes,
        sample_files=files if one_each else (),
    )


def _check_sets(sets: Sequence[ArraySet], request: Request, alone: bool) -> list[_CheckedSet]:
    """Check every set's names and shapes, and choose its layout."""
    parts, unused, raw_pixels = [], set(), set()
    for array_set in sets:
        with array_set.open() as arrays:
            keys = match_names(list(arrays), request, array_set.where)
            shapes = {name: tuple(arrays[key].shape) for name, key in keys.items()}
            unused |= set(arrays) - set(keys.values())
            raw_pixels |= {name for name, key in keys.items() if _is_raw_pixels(arrays[key], request.spec(name).dtype)}
        layout = choose_layout(shapes, request, array_set.where, alone=alone)
        if layout.sliced and layout.count and all(0 in layout.shapes[name] for name in layout.sliced):
            raise InputError(array_set.where, "holds only empty arrays", "check how it was saved")
        parts.append(_CheckedSet(array_set, keys, shapes, layout))
    if unused:
        log.info("data: not used, as the model has no such input: %s", ", ".join(sorted(unused)[:8]))
    for name in sorted(raw_pixels):
        log.warning("'%s' holds uint8 values and takes floats; they are used as they are, not scaled to 0..1", name)
    if any(part.layout.are_samples for part in parts):
        # A file that happens to hold one whole batch is samples too, when its neighbours are.
        for index, part in enumerate(parts):
            if not part.layout.are_samples and (samples := layout_as("samples", part.shapes, request)):
                parts[index] = part._replace(layout=samples)
    return parts


def _is_raw_pixels(array: Any, wanted: np.dtype) -> bool:
    return array.dtype == np.uint8 and len(array.shape) >= 2 and wanted.kind == "f"


def _item(part: _CheckedSet, arrays: Mapping[str, Any], index: int) -> Item:
    layout, where = part.layout, part.array_set.where
    feed = {}
    for name, key in part.keys.items():
        if key not in arrays or tuple(arrays[key].shape) != part.shapes[name]:
            raise InputError(where, "changed while it was being read", "run the command again")
        feed[name] = np.asarray(arrays[key][index if name in layout.sliced else ()]).reshape(layout.shapes[name])
    return Item(f"{where}, index {index}" if layout.sliced else where, feed)


def _stream_lengths(parts: Sequence[_CheckedSet], state: Collection[str]) -> list[int]:
    """Return the number of items in each stream.

    A stream is a file of many steps or a folder of single steps. A set that gives a state starts a new one.
    """
    lengths = [parts[0].layout.count]
    for previous, part in itertools.pairwise(parts):
        gives_state = any(name in part.keys and name not in previous.keys for name in state)
        if part.layout.count > 1 or part.array_set.folder != previous.array_set.folder or gives_state:
            lengths.append(0)
        lengths[-1] += part.layout.count
    return lengths


def match_names(keys: Collection[str], request: Request, where: object) -> dict[str, str]:
    """Return the key of the array for each input that the data supplies. numpy's arr_0, arr_1 go by position."""
    wanted = [spec.name for spec in request.wanted]
    usable = [spec.name for spec in request.inputs if spec.name in wanted or spec.name not in request.options.fill]
    if set(keys) == {f"arr_{index}" for index in range(len(keys))} and not set(keys) & set(usable):
        for names in (*([spec.name for spec in specs] for specs in request.by_position()), usable):
            if len(names) == len(keys):
                return {name: f"arr_{index}" for index, name in enumerate(names)}
        taken = wanted or usable
        fact = f"holds {len(keys)} unnamed array(s), and the model takes {len(taken)} ({listed(taken)})"
        raise InputError(where, fact, "name them after the inputs, as in np.savez(file, name=array); see also --fill")
    if missing := [name for name in wanted if name not in keys]:
        name, spare = missing[0], [key for key in keys if key not in usable]
        fact = f"has no array for the input{'s' * (len(missing) > 1)} {listed(missing)}"
        remedy = f"add it, or pass --fill {name}=VALUE or --state OUTPUT={name}"
        if spare:
            guess = nearest(name, spare, f"'{spare[0]}'").removeprefix("did you mean ").removesuffix("?")
            fact += f", and the model has no input {listed(spare)}"
            remedy = f"rename {guess} to '{name}' if that is the one, or add it"
        raise InputError(where, fact, remedy)
    if not set(keys) & set(usable):
        raise InputError(where, f"gives none of the optional inputs {listed(usable)}", "name an array after one")
    return {name: name for name in (*wanted, *usable) if name in keys}
