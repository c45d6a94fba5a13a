"""What a model takes, and the feeds that supply it. Plain data, shared by the readers and the stages."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from qtool.limits import MAX_FEED_BYTES

_CACHE = re.compile("past|cache", re.IGNORECASE)
_CACHE_OUTPUT = re.compile(r"present[._]|past_key_values?[._].*out")
_ENCODER = re.compile("encoder|cross", re.IGNORECASE)

Feed = dict[str, np.ndarray]
Outputs = dict[str, Any]  # arrays, or lists and dicts for sequence and map outputs


@dataclass(frozen=True)
class InputSpec:
    """A model input. A dynamic axis is its name, or None; `shape` is None when even the rank is unknown."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None
    has_default: bool = False  # a feed may leave it out
    is_optional: bool = False  # of ONNX's optional type: a feed may leave it out, and the model sees that


Run = Callable[[Feed], Outputs]


@dataclass(frozen=True)
class Cache:
    """The tensors that hold a decoder's keys and values. Other models have none.

    An export for the first step has only `outputs`. `fed_back` maps an output to the input that it fills next.
    """

    inputs: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()
    fed_back: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Sequence[InputSpec], outputs: Sequence[str] = ()) -> Cache:
        """Find a model's cache by the names that exporters give it. As an input, it is a float tensor that can grow."""

        def can_grow(axes: Sequence[int | str | None]) -> bool:
            return len(axes) > 2 and not all(isinstance(size, int) for size in axes[1:])

        growing = (spec.name for spec in inputs if spec.dtype.kind == "f" and can_grow(spec.shape or ()))
        taken = [name for name in growing if _CACHE.search(name)]
        pairs = {re.sub("^past(_key_values)?", "present", name): name for name in taken}
        fed_back = {output: name for output, name in pairs.items() if output in outputs}
        return cls(frozenset(taken), frozenset(filter(_CACHE_OUTPUT.match, outputs)), fed_back)


@dataclass(frozen=True)
class Workload:
    """How a model is driven. Here, each feed is one call, and no call depends on another.

    `state` maps each output that a later call reads to the input that it fills.
    """

    state: Mapping[str, str] = field(default_factory=dict)
    cache: Cache = field(default_factory=Cache)
    ordered: ClassVar[bool] = False  # whether a feed continues the one before it

    def calls(self, run: Run, feeds: Iterable[Feed]) -> Iterator[tuple[Feed, Outputs]]:
        """Drive a model through the feeds, and yield all the inputs and outputs of each call."""
        return itertools.chain.from_iterable(self.episodes(run, feeds))

    def episodes(self, run: Run, feeds: Iterable[Feed]) -> Iterator[list[tuple[Feed, Outputs]]]:
        """Yield, for each feed, the inputs and outputs of the calls that it leads to."""
        return ([(feed, run(feed))] for feed in feeds)

    def carried(self, feeds: Iterable[Feed]) -> frozenset[str]:
        """Return the outputs that a later call does read, on these feeds."""
        return frozenset()

    def phase_of(self, feed: Feed) -> tuple[str, int] | None:
        """Return whether a language model's call is a "prompt" or a "step", and how many tokens it takes."""
        return None

    def in_use(self, feeds: Sequence[Feed], calls: Sequence[Feed]) -> list[float] | None:
        """Return how often each of the feeds' calls comes in one real use, unless the feeds show that as they are."""
        return None


@dataclass(frozen=True)
class Feeds:
    """Feeds that can be streamed any number of times, always in the same order.

    `state` maps an output to the input that it fills in the next feed. A feed that holds those inputs starts
    a stream; a feed without them continues it.

    The data holds `sample_count` samples. `sample_order` lists those that the feeds give, by position, and
    `sample_files` has the file of each sample of the data, where a sample is a file. Labels are matched by these.
    """

    read: Callable[[], Iterator[Feed]]
    count: int | None
    source: str
    state: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    sample_count: int = 0
    sample_order: Sequence[int] = ()
    sample_files: Sequence[Path] = ()
    workload: Workload = field(default_factory=Workload)
    class_count: int | None = None  # of the model, where it declares one; labels are checked against it

    def __iter__(self) -> Iterator[Feed]:
        return self.read()


def with_and_without_optional(inputs: tuple[InputSpec, ...]) -> list[tuple[InputSpec, ...]]:
    """Return the sets of inputs to make feeds up for: all of them, then those that are not optional if that differs."""
    return list(dict.fromkeys([inputs, tuple(spec for spec in inputs if not spec.is_optional)]))


def synthetic_feed_fits(inputs: tuple[InputSpec, ...], length: int) -> bool:
    """Return whether a made-up feed, which is drawn in float64, stays within the limit for one feed."""
    return 8 * sum(map(math.prod, _synthetic_shapes(inputs, length, length, length))) <= MAX_FEED_BYTES


def _synthetic_shapes(inputs: tuple[InputSpec, ...], length: int, past: int, new: int) -> Iterator[list[int]]:
    cache = Cache.of(inputs).inputs
    for spec in inputs:
        axes = spec.shape or ()
        sizes = [length if axis else 1 for axis in range(len(axes))]
        if cache and axes and not _ENCODER.search(spec.name):
            positions = past if spec.name in cache else new
            sizes = [1 if not axis or "batch" in str(name) else positions for axis, name in enumerate(axes)]
            if "mask" in spec.name:
                sizes[-1] = past + new
            elif "position" in spec.name:
                sizes[-1] = new
        yield [given if isinstance(given, int) else size for given, size in zip(axes, sizes, strict=True)]


def synthetic_feed(
    inputs: tuple[InputSpec, ...], length: int, seed: int = 0, *, past: int | None = None, new: int | None = None
) -> Feed:
    """Return a made-up batch of one, with `length` on other dynamic axes and integers that suit ids and masks.

    A decoder gets `new` tokens after a cache of `past` ones, both `length` unless given, with a mask and positions
    to match.
    """
    rng, decoder = np.random.default_rng(seed), bool(Cache.of(inputs).inputs)
    past, new = (length if count is None else count for count in (past, new))
    feed = {}
    for spec, shape in zip(inputs, _synthetic_shapes(inputs, length, past, new), strict=True):
        if decoder and "mask" in spec.name:
            feed[spec.name] = np.ones(shape, spec.dtype)
        elif spec.dtype.kind == "f":
            feed[spec.name] = np.asarray(rng.standard_normal(shape)).astype(spec.dtype)
        elif decoder and shape and "position" in spec.name:
            feed[spec.name] = np.broadcast_to(past + np.arange(shape[-1]), shape).astype(spec.dtype)
        elif decoder and _CACHE.search(spec.name) and spec.dtype.kind == "b":  # a merged export's choice of branch
            feed[spec.name] = np.full(shape, past > 0)
        else:
            feed[spec.name] = np.full(shape, "a" if spec.dtype.kind == "O" else 1, spec.dtype)
    return feed
