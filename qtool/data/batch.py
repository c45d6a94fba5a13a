"""The third step: choose among a reader's items, and group them into batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtool.data.items import Item, Items
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, check_size, fixed_size, show
from qtool.errors import InputError, counted
from qtool.feeds import Feed


class Batch(NamedTuple):
    """The arrays of one or more items. `places` names each item, for messages."""

    places: Sequence[str]
    arrays: Feed
    starts_stream: bool


class Batcher:
    """Chooses the `positions` of the items to read, and groups those items into `count` batches."""

    def __init__(self, items: Items, request: Request, source: str) -> None:
        if not items.count:
            raise InputError(source, "holds no samples", "give data with at least one")
        options = request.options
        self._items, self._request, self._source = items, request, source
        self._size, self._is_fixed = _batch_size(items, request)
        budget = min(items.count, options.max_feeds * self._size if options.max_feeds else items.count)
        if options.state:
            self.positions, self._starts = _stream_beginnings(items.streams or [items.count], budget)
        else:
            self.positions, self._starts = _evenly(items.count, budget), frozenset()
        self.count = math.ceil(len(self.positions) / self._size)
        self._repeats = -len(self.positions) % self._size if self._is_fixed else 0

    def group(self, decoded: Iterator[Item]) -> Iterator[Batch]:
        """Group the items that the reader decoded at `positions`."""
        for number in range(self.count):
            group = list(itertools.islice(decoded, self._size))
            if len(group) < min(self._size, len(self.positions) - number * self._size):
                raise InputError(self._source, "changed while it was being read", "run the command again")
            arrays = _join(group, self._size if self._is_fixed else len(group), self._items, self._request)
            yield Batch([item.where for item in group], arrays, number in self._starts)

    def describe(self) -> str:
        description = f"{counted(self.count, 'feed')} from {self._items.description}"
        if self._size > 1:
            description += f"; batches of {self._size}"
        if self._repeats:
            description += f", the last filled up with {counted(self._repeats, 'repeat')}"
        if self._request.options.state:
            description += f"; state carried through {counted(len(self._starts), 'stream')}"
        return description

    def sample_order(self) -> Sequence[int]:
        """Return the position in the data of each sample that the batches hold."""
        order = self.positions
        if self._items.sizes:
            offsets = [0, *itertools.accumulate(self._items.sizes)]
            order = [sample for item in self.positions for sample in range(offsets[item], offsets[item + 1])]
        if not self._repeats:
            return order
        return [*order, *itertools.islice(itertools.cycle(order[self._repeats - self._size :]), self._repeats)]


def batch_of(sample: Feed, request: Request) -> Batch:
    """Return the smallest batch that the model takes, filled with one sample."""
    arrays = {}
    for name, array in sample.items():
        axis = batch_axis(spec := request.spec(name))
        size = fixed_size(spec, axis) or 1
        arrays[name] = array.repeat(size, axis) if array.ndim and array.shape[axis] == 1 else array
    return Batch(["a trial"], arrays, starts_stream=True)


def _evenly(total: int, count: int) -> Sequence[int]:
    """Return `count` positions that are spread evenly over `total`."""
    return range(total) if count >= total else [(2 * index + 1) * total // (2 * count) for index in range(count)]


def _stream_beginnings(lengths: Sequence[int], budget: int) -> tuple[Sequence[int], frozenset[int]]:
    """Return positions in unbroken runs from the starts of evenly chosen streams, and each run's first feed."""
    offsets = [0, *itertools.accumulate(lengths)]
    streams = math.ceil(budget * len(lengths) / offsets[-1])
    while sum(lengths[stream] for stream in _evenly(len(lengths), streams)) < budget:
        streams += 1
    chosen: list[int] = []
    starts = set()
    for stream in _evenly(len(lengths), streams):
        if length := min(lengths[stream], budget - len(chosen)):
            starts.add(len(chosen))
            chosen.extend(range(offsets[stream], offsets[stream] + length))
    return chosen, frozenset(starts)


def _batch_size(items: Items, request: Request) -> tuple[int, bool]:
    """Return the number of items in a feed, and whether the model fixes that number."""
    asked = request.options.batch_size
    if not items.are_samples:
        if asked and any(size != asked for size in items.sizes or [1]):
            raise InputError("--batch-size", "the data holds ready feeds of another size", "drop the flag")
        return 1, False
    batched = (spec for spec in request.wanted or request.optional if spec.shape and spec.name not in items.unbatched)
    fixed = next((fixed_size(spec, batch_axis(spec)) for spec in batched), None)
    if asked and fixed and asked != fixed:
        raise InputError("--batch-size", f"the model's batch size is fixed at {fixed}", "drop the flag")
    size = fixed or asked or 1
    if size > 1 and request.options.state:
        fact = f"batches of {size} would put the steps of one stream side by side"
        raise InputError("--state", fact, "use a batch size of 1, or arrays that hold ready feeds")
    return size, bool(fixed)


def _join(group: list[Item], size: int, items: Items, request: Request) -> Feed:
    """Join samples into a batch of `size`, padding short ones and repeating them if there are too few."""
    if size == 1:
        return group[0].arrays
    for item in group:
        if differing := item.arrays.keys() ^ group[0].arrays.keys():
            name = min(differing)
            fact = f"{'gives' if name in item.arrays else 'leaves out'} '{name}', unlike others in its batch"
            raise InputError(item.where, fact, "use a batch size of 1, or arrays that hold ready feeds")
    batch = dict(group[0].arrays)
    for name, first in group[0].arrays.items():
        if name in items.unbatched or not first.ndim:
            continue
        spec = request.spec(name)
        parts = [item.arrays[name] for item in group]
        largest = tuple(map(max, zip(*(part.shape for part in parts), strict=False)))
        check_size((size, *largest), spec.dtype.itemsize, group[0].where)
        for index, part in enumerate(parts):
            if part.dtype.kind != first.dtype.kind and not {part.dtype.kind, first.dtype.kind} <= set("biuf"):
                fact = f"'{name}' holds {part.dtype.name} values, and others in its batch hold {first.dtype.name}"
                raise InputError(group[index].where, fact, "convert the data")
            if name in items.padding:
                widths = [(0, full - own) for full, own in zip(largest, part.shape, strict=True)]
                parts[index] = np.pad(part, widths, constant_values=items.padding[name])
            elif part.shape != first.shape:
                fact = f"'{name}' has shape {show(part.shape)}, and others in its batch have {show(first.shape)}"
                raise InputError(group[index].where, fact, "give the samples one shape, or use a batch size of 1")
        batch[name] = np.concatenate(list(itertools.islice(itertools.cycle(parts), size)), batch_axis(spec))
    return batch
