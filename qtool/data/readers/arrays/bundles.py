"""Sets of named arrays as items, whether they come from files or from Python."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.items import Item, Items, counted, log
from qtool.data.readers.arrays.layout import Reading, choose_reading, read_as
from qtool.data.request import Request
from qtool.data.shapes import Shape
from qtool.errors import InputError, listed, nearest


@dataclass(frozen=True)
class Bundle:
    """Named arrays that belong together. Each has `shape` and `dtype`, and takes an index or `()`."""

    where: str
    open: Callable[[], AbstractContextManager[Mapping[str, Any]]]
    folder: Path | None = None


@dataclass(frozen=True)
class _Surveyed:
    bundle: Bundle
    keys: Mapping[str, str]
    shapes: Mapping[str, Shape]
    reading: Reading


def read_bundles(
    bundles: Sequence[Bundle], request: Request, noun: str, *, alone: bool, files: Sequence[Path] = ()
) -> Items:
    parts = _survey(bundles, request, alone)
    readings = [part.reading for part in parts]
    offsets = [0, *itertools.accumulate(reading.count for reading in readings)]
    are_samples = all(reading.are_samples for reading in readings)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for number, own in itertools.groupby(positions, lambda position: bisect.bisect(offsets, position) - 1):
            with parts[number].bundle.open() as arrays:
                for position in own:
                    yield _item(parts[number], arrays, position - offsets[number])

    sizes = [] if are_samples else [reading.samples_each for reading in readings for _ in range(reading.count)]
    total = offsets[-1] if are_samples else sum(sizes)
    one_each = all(reading.count * reading.samples_each == 1 for reading in readings)
    return Items(
        offsets[-1],
        read,
        f"{counted(total, 'sample')} in {counted(len(bundles), noun)}",
        are_samples,
        unbatched=readings[0].unbatched,
        streams=_streams(parts),
        sizes=sizes,
        sample_files=files if one_each else (),
    )


def _survey(bundles: Sequence[Bundle], request: Request, alone: bool) -> list[_Surveyed]:
    """Check every bundle's names and shapes, and settle how it is read."""
    parts, unused, raw_pixels = [], set(), set()
    for bundle in bundles:
        with bundle.open() as arrays:
            keys = match_names(list(arrays), request, bundle.where)
            shapes = {name: tuple(arrays[key].shape) for name, key in keys.items()}
            unused |= set(arrays) - set(keys.values())
            raw_pixels |= {name for name, key in keys.items() if _is_raw_pixels(arrays[key], request.spec(name).dtype)}
        reading = choose_reading(shapes, request, bundle.where, alone=alone)
        if reading.sliced and reading.count and all(0 in reading.shapes[name] for name in reading.sliced):
            raise InputError(bundle.where, "holds only empty arrays", "check how it was saved")
        parts.append(_Surveyed(bundle, keys, shapes, reading))
    if unused:
        log.info("data: not used, as the model has no such input: %s", ", ".join(sorted(unused)[:8]))
    for name in sorted(raw_pixels):
        log.warning("'%s' holds uint8 values and takes floats; they are used as they are, not scaled to 0..1", name)
    if any(part.reading.are_samples for part in parts):
        # A file that happens to hold one whole batch is samples too, when its neighbours are.
        for index, part in enumerate(parts):
            if not part.reading.are_samples and (samples := read_as("samples", part.shapes, request)):
                parts[index] = _Surveyed(part.bundle, part.keys, part.shapes, samples)
    return parts


def _is_raw_pixels(array: Any, wanted: np.dtype) -> bool:
    return array.dtype == np.uint8 and len(array.shape) >= 2 and wanted.kind == "f"


def _item(part: _Surveyed, arrays: Mapping[str, Any], index: int) -> Item:
    reading, where = part.reading, part.bundle.where
    feed = {}
    for name, key in part.keys.items():
        if key not in arrays or tuple(arrays[key].shape) != part.shapes[name]:
            raise InputError(where, "changed while it was being read", "run the command again")
        feed[name] = np.asarray(arrays[key][index if name in reading.sliced else ()]).reshape(reading.shapes[name])
    return Item(f"{where}, index {index}" if reading.sliced else where, feed)


def _streams(parts: Sequence[_Surveyed]) -> list[int]:
    """A stream is a file of many steps, or a folder of single steps, or runs from one given state to the next."""
    lengths = [parts[0].reading.count]
    for previous, part in itertools.pairwise(parts):
        gives_state = len(part.keys) > len(previous.keys)
        if part.reading.count > 1 or part.bundle.folder != previous.bundle.folder or gives_state:
            lengths.append(0)
        lengths[-1] += part.reading.count
    return lengths


def match_names(keys: Collection[str], request: Request, where: object) -> dict[str, str]:
    """For each input that the data supplies, the key of its array. numpy's arr_0, arr_1 go by position."""
    wanted = [spec.name for spec in request.wanted]
    usable = [spec.name for spec in request.inputs if spec.name in wanted or spec.name not in request.options.fill]
    if set(keys) == {f"arr_{index}" for index in range(len(keys))} and not set(keys) & set(usable):
        for names in (wanted, usable):
            if len(names) == len(keys):
                return {name: f"arr_{index}" for index, name in enumerate(names)}
        fact = f"holds {len(keys)} unnamed array(s), and the model takes {len(wanted)} ({listed(wanted)})"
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
    return {name: name for name in (*wanted, *usable) if name in keys}
