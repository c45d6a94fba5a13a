"""From a reader's items to feeds: choose, group into batches, add constants and state, and check."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.conform import cast, conform
from qtool.data.items import Item, Items, Request, counted, fixed_batch, log
from qtool.data.shapes import batch_axis, check_size, show
from qtool.errors import InputError
from qtool.feeds import Feed, Feeds, InputSpec


def assemble(items: Items, request: Request, source: str, files: Sequence[Path]) -> Feeds:
    options = request.options
    if not items.count:
        raise InputError(source, "holds no samples", "give data with at least one")
    size, is_fixed = _batch_size(items, request)
    budget = min(items.count, options.max_feeds * size if options.max_feeds else items.count)
    if options.state:
        chosen, starts = _stream_heads(items.streams or [items.count], budget)
    else:
        chosen, starts = evenly(items.count, budget), frozenset()
    count = math.ceil(len(chosen) / size)

    def read() -> Iterator[Feed]:
        stream = items.read(chosen)
        for number in range(count):
            group = list(itertools.islice(stream, size))
            if len(group) < min(size, len(chosen) - number * size):
                raise InputError(source, "changed while it was being read", "run the command again")
            where, arrays = _batch(group, size if is_fixed else len(group), items, request)
            yield _completed(arrays, request, where, starts_stream=number in starts)

    if items.check:
        items.check(chosen)
    next(read())
    order = _sample_order(items, chosen)
    description = f"{counted(count, 'feed')} from {items.description}"
    if size > 1:
        description += f"; batches of {size}"
    if is_fixed and (rest := len(chosen) % size):
        description += f", the last filled up with {counted(size - rest, 'repeat')}"
        order = [*order[:-rest], *itertools.islice(itertools.cycle(order[-rest:]), size)]
    if options.state:
        description += f"; state carried through {counted(len(starts), 'stream')}"
    total = sum(items.sizes) if items.sizes else items.count
    log.info("data: %s", description)
    return Feeds(
        read,
        count,
        source,
        description,
        state=dict(options.state),
        files=tuple(files),
        sample_count=total,
        sample_order=order,
        sample_files=items.sample_files,
    )


def evenly(total: int, count: int) -> Sequence[int]:
    """`count` positions, each in the middle of its share of the whole."""
    return range(total) if count >= total else [(2 * index + 1) * total // (2 * count) for index in range(count)]


def _stream_heads(lengths: Sequence[int], budget: int) -> tuple[Sequence[int], frozenset[int]]:
    """Unbroken runs from the starts of evenly chosen streams, and the feed numbers at which they begin."""
    offsets = [0, *itertools.accumulate(lengths)]
    if budget >= offsets[-1]:
        return range(offsets[-1]), frozenset(offsets[:-1]) - {offsets[-1]}
    streams = math.ceil(budget * len(lengths) / offsets[-1])
    while sum(lengths[stream] for stream in evenly(len(lengths), streams)) < budget:
        streams += 1
    chosen: list[int] = []
    starts = set()
    for stream in evenly(len(lengths), streams):
        if length := min(lengths[stream], budget - len(chosen)):
            starts.add(len(chosen))
            chosen.extend(range(offsets[stream], offsets[stream] + length))
    return chosen, frozenset(starts)


def _batch_size(items: Items, request: Request) -> tuple[int, bool]:
    """The items in a feed, and whether the model insists on that number."""
    asked = request.options.batch_size
    if not items.are_samples:
        if asked and any(size != asked for size in items.sizes):
            raise InputError("--batch-size", "the data holds ready feeds of another size", "drop the flag")
        return 1, False
    fixed = fixed_batch([spec for spec in request.wanted if spec.name not in items.unbatched])
    if asked and fixed and asked != fixed:
        raise InputError("--batch-size", f"the model's batch size is fixed at {fixed}", "drop the flag")
    size = fixed or asked or 1
    if size > 1 and request.options.state:
        fact = f"batches of {size} would put the steps of one stream side by side"
        raise InputError("--state", fact, "use a batch size of 1, or arrays that hold ready feeds")
    return size, bool(fixed)


def _batch(group: list[Item], size: int, items: Items, request: Request) -> Item:
    if size == 1:
        return group[0]
    batch = dict(group[0].arrays)
    for name, first in group[0].arrays.items():
        if name in items.unbatched or not first.ndim:
            continue
        spec = request.spec(name)
        parts = [cast(item.arrays[name], spec, item.where) for item in group]
        largest = tuple(map(max, zip(*(part.shape for part in parts), strict=False)))
        check_size((size, *largest), spec.dtype.itemsize, group[0].where)
        for index, part in enumerate(parts):
            if name in items.padding:
                widths = [(0, full - own) for full, own in zip(largest, part.shape, strict=True)]
                parts[index] = np.pad(part, widths, constant_values=items.padding[name])
            elif part.shape != first.shape:
                fact = f"'{name}' has shape {show(part.shape)}, and others in its batch have {show(first.shape)}"
                raise InputError(group[index].where, fact, "give the samples one shape, or use a batch size of 1")
        batch[name] = np.concatenate(list(itertools.islice(itertools.cycle(parts), size)), batch_axis(spec))
    return Item(group[0].where, batch)


def _completed(arrays: Feed, request: Request, where: str, *, starts_stream: bool) -> Feed:
    feed = {}
    for spec in request.inputs:
        if spec.name in request.options.state.values() and not starts_stream:
            continue
        if (values := request.options.fill.get(spec.name)) is not None:
            feed[spec.name] = conform(_filled(spec, values, arrays, request), spec, "--fill")
        elif spec.name in arrays:
            feed[spec.name] = conform(arrays[spec.name], spec, where)
        else:
            feed[spec.name] = _filled(spec, (0,), arrays, request).astype(spec.dtype)
    return feed


def _filled(spec: InputSpec, values: Sequence[float], arrays: Feed, request: Request) -> np.ndarray:
    """A constant input. Its dynamic axes follow the other inputs; a cache of past steps starts empty."""
    known: dict[int | str | None, int] = {}
    for name, array in arrays.items():
        known |= dict(zip(request.spec(name).shape or (), array.shape, strict=False))
    batch = samples_in(arrays, request)
    shape = []
    for axis, size in enumerate(spec.shape or ()):
        if isinstance(size, int):
            shape.append(size)
        elif size and size in known:
            shape.append(known[size])
        elif size and ("past" in size or "cache" in size) and spec.name in request.options.state.values():
            shape.append(0)
        else:
            shape.append(len(values) if axis + 1 == len(spec.shape or ()) and len(values) > 1 else batch)
    check_size(shape, 8, spec.name)
    try:
        return np.full(shape, values[0] if len(values) == 1 else values)
    except ValueError:
        fact = f"{len(values)} numbers do not fit '{spec.name}' {show(spec.shape)}"
        raise InputError("--fill", fact, "give one number, or one for each place on the last axis") from None


def samples_in(arrays: Feed, request: Request) -> int:
    for spec in request.wanted:
        if spec.name in arrays and arrays[spec.name].ndim > batch_axis(spec):
            return int(arrays[spec.name].shape[batch_axis(spec)])
    return 1


def _sample_order(items: Items, chosen: Sequence[int]) -> Sequence[int]:
    if not items.sizes:
        return chosen
    offsets = [0, *itertools.accumulate(items.sizes)]
    if len(chosen) == items.count:
        return range(offsets[-1])
    return [position for item in chosen for position in range(offsets[item], offsets[item + 1])]
