"""--data random: made-up feeds, for speed trials."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qtool.data.items import Item, Items, log
from qtool.data.readers.audio.reader import RATE_NAME
from qtool.data.readers.masks import marks_padding
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, check_size, show
from qtool.errors import listed
from qtool.feeds import Cache, InputSpec, synthetic_feed

RANDOM_OPTIONS = ("image_size", "max_length")

_FEEDS = 8
_IMAGE_SIDE = 224
_LENGTH = 64


def read_random(request: Request) -> Items:
    log.warning("random data serves speed trials only: ranges and fidelity found on it say nothing about real inputs")
    inputs = [spec for spec in request.usable if spec.shape is not None or not spec.is_optional] or request.usable
    shapes = {spec.name: _shape(spec, request) for spec in inputs}
    specs = tuple(replace(spec, shape=shapes[spec.name]) for spec in inputs)
    for spec in specs:
        check_size(shapes[spec.name], 8, spec.name)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for seed in positions:
            feed = synthetic_feed(specs, _LENGTH, seed)
            yield Item("random", {name: _plausible(name, array, seed) for name, array in feed.items()})

    description = "random numbers: " + listed((f"{name} {show(shape)}" for name, shape in shapes.items()), "")
    count = request.options.max_feeds or _FEEDS
    first = specs[0]
    each = shapes[first.name][batch_axis(request.spec(first.name))] if first.shape else 1
    return Items(count, read, description, are_samples=False, sizes=[each] * count)


def _shape(spec: InputSpec, request: Request) -> tuple[int, ...]:
    options, declared = request.options, spec.shape or ()
    defaults = [options.max_length or _LENGTH] * len(declared)
    if len(declared) == 4 and "past" not in spec.name and "mask" not in spec.name:
        size = options.image_size or (_IMAGE_SIDE, _IMAGE_SIDE)
        defaults = [1, *size, 3] if declared[3] in (1, 3, 4) else [1, 3, *size]
    if declared and "mask" in spec.name and "encoder" not in spec.name:
        defaults[-1] += _cached_tokens(request)  # a decoder's mask covers them too
    if declared:
        defaults[batch_axis(spec)] = options.batch_size or 1
    return tuple(size if isinstance(size, int) else default for size, default in zip(declared, defaults, strict=True))


def _cached_tokens(request: Request) -> int:
    caches = Cache.of(request.usable).inputs
    return (request.options.max_length or _LENGTH) * any("encoder" not in name for name in caches)


def _plausible(name: str, array: np.ndarray, seed: int) -> np.ndarray:
    """Return the array with values that suit its input, where ones would not: a rate, segments, padding or pixels."""
    if RATE_NAME.fullmatch(name):
        return np.full(array.shape, 16000)
    if "token_type" in name or marks_padding(name):
        return np.zeros_like(array)
    if array.dtype == np.uint8 and "mask" not in name:
        return np.random.default_rng(seed).integers(0, 256, array.shape, np.uint8)
    return array
