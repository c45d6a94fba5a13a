"""What a model takes, and the feeds that supply it. Plain data, shared by the readers and the stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from qtool.limits import MAX_FEED_BYTES

Feed = dict[str, np.ndarray]
Outputs = dict[str, Any]  # arrays, or lists and dicts for sequence and map outputs


@dataclass(frozen=True)
class InputSpec:
    """A model input. A dynamic axis is its name, or None; `shape` is None when even the rank is unknown."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None


Run = Callable[[Feed], Outputs]


@dataclass(frozen=True)
class Workload:
    """How a model is driven. Here, each feed is one call, and no call depends on another.

    `state` maps each output that a later call reads to the input that it fills.
    """

    state: Mapping[str, str] = field(default_factory=dict)
    ordered: ClassVar[bool] = False  # whether a feed continues the one before it

    def calls(self, run: Run, feeds: Iterable[Feed]) -> Iterator[tuple[Feed, Outputs]]:
        """Drive a model through the feeds, and yield all the inputs and outputs of each call."""
        return ((feed, run(feed)) for feed in feeds)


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
    description: str = ""
    state: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    sample_count: int = 0
    sample_order: Sequence[int] = ()
    sample_files: Sequence[Path] = ()
    workload: Workload = field(default_factory=Workload)

    def __iter__(self) -> Iterator[Feed]:
        return self.read()


def synthetic_feed_fits(inputs: tuple[InputSpec, ...], length: int) -> bool:
    """Whether a made-up feed, which is drawn in float64, stays within the limit for one feed."""
    return 8 * sum(math.prod(_synthetic_shape(spec, length)) for spec in inputs) <= MAX_FEED_BYTES


def _synthetic_shape(spec: InputSpec, length: int) -> list[int]:
    return [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(spec.shape or ())]


def synthetic_feed(inputs: tuple[InputSpec, ...], length: int, seed: int = 0) -> Feed:
    """Made-up input: a batch of one, `length` on other dynamic axes, and integers that suit ids and masks alike."""
    rng = np.random.default_rng(seed)
    feed = {}
    for spec in inputs:
        shape = _synthetic_shape(spec, length)
        if spec.dtype.kind == "f":
            feed[spec.name] = np.asarray(rng.standard_normal(shape)).astype(spec.dtype)
        else:
            feed[spec.name] = np.full(shape, "a" if spec.dtype.kind == "O" else 1, spec.dtype)
    return feed
