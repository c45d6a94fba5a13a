"""Running the samples of some feeds in another way than the data gives them: each alone, or many in one batch."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from qtool.feeds import Feed, InputSpec, Outputs, Run, Workload

Shapes = list[dict[str, tuple[int, ...]]]  # of the outputs, for each call that one feed leads to
_BATCH = 32  # samples
_BATCH_INPUTS, _BATCH_OUTPUTS = 1 << 20, 1 << 24  # values. A batch of two feeds may have more
_MOST_PIECES = 256  # of one feed; the last piece takes the rest


class Regrouper:
    """Gives each feed's outputs as if it had run as it stands. Whether the model agrees is for the caller to check."""

    def __init__(self, inputs: Sequence[InputSpec], workload: Workload, others: Sequence[InputSpec] = ()) -> None:
        """`others` are the inputs of another model that must run too. It may have a fixed batch."""
        self._workload = workload
        axes = {spec.name: _batch_axis(spec) for spec in inputs}
        self._axes = {name: axis for name, axis in axes.items() if axis is not None and not workload.ordered}
        for spec in others:
            axis, shape = self._axes.get(spec.name), spec.shape or ()
            if axis is not None and axis < len(shape) and isinstance(shape[axis], int):
                self._axes = {}

    def samples(self, feed: Feed) -> int:
        """Return the length of the feed's open batch axis, or 0 if it has none."""
        lengths = {array.shape[self._axes[name]] for name, array in feed.items() if self._is_batched(name, array)}
        return lengths.pop() if len(lengths) == 1 else 0

    def groups(self, feeds: Mapping[int, Feed], shapes: Mapping[int, Shapes], *, padded: bool) -> list[list[int]]:
        """Return the feeds that can make a batch, taken far apart in the data so that they are unlike."""
        alike: dict[Hashable, list[int]] = {}
        for index, feed in feeds.items():
            if self.samples(feed):
                alike.setdefault(self._signature(feed, padded and not self._workload.state), []).append(index)
        groups = []
        for members in alike.values():
            load = sum(
                max(
                    self.samples(feeds[index]) / _BATCH,
                    sum(array.size for array in feeds[index].values()) / _BATCH_INPUTS,
                    sum(math.prod(shape) for call in shapes[index] for shape in call.values()) / _BATCH_OUTPUTS,
                )
                for index in members
            )
            count = min(math.ceil(load - 1e-9), len(members) // 2)
            groups += [members[start::count] for start in range(count)]
        return groups

    def needs_padding(self, feeds: Sequence[Feed]) -> bool:
        return len({self._signature(feed, padded=False) for feed in feeds}) > 1

    def together(self, run: Run, feeds: Sequence[Feed], shapes: Sequence[Shapes]) -> list[list[Outputs]]:
        """Run the feeds as one batch, padded with zeros if their lengths differ."""
        batch = {
            name: _stacked([feed[name] for feed in feeds], self._axes[name]) if self._is_batched(name, array) else array
            for name, array in feeds[0].items()
        }
        results: list[list[Outputs]] = [[] for _ in feeds]
        for step, (_, outputs) in enumerate(next(self._workload.episodes(run, [batch]))):
            parts = {name: _split(outputs[name], [own[step][name] for own in shapes]) for name in shapes[0][step]}
            for index, calls in enumerate(results):
                calls.append(outputs | {name: pieces[index] for name, pieces in parts.items()})
        return results

    def alone(self, run: Run, feed: Feed, shapes: Shapes) -> list[Outputs]:
        """Run each of the feed's samples by itself."""
        count = self.samples(feed)
        pieces = (
            {
                name: array.take(range(*ends), self._axes[name]) if self._is_batched(name, array) else array
                for name, array in feed.items()
            }
            for ends in itertools.pairwise([*range(min(count, _MOST_PIECES)), count])
        )
        steps = zip(*self._workload.episodes(run, pieces), strict=True)
        return [
            calls[0][1]
            | {name: _joined([outputs[name] for _, outputs in calls], shape) for name, shape in wanted.items()}
            for calls, wanted in zip(steps, shapes, strict=True)
        ]

    def as_fed(self, run: Run, feed: Feed) -> list[Outputs]:
        return [outputs for _, outputs in next(self._workload.episodes(run, [feed]))]

    def _is_batched(self, name: str, array: np.ndarray) -> bool:
        return name in self._axes and np.ndim(array) > self._axes[name]

    def _signature(self, feed: Feed, padded: bool) -> Hashable:
        """Return what feeds must share to make a batch."""

        def of(name: str, array: np.ndarray) -> Hashable:
            if not self._is_batched(name, array):
                return np.shape(array), np.asarray(array).tobytes()
            return array.ndim if padded else array.shape[: self._axes[name]] + array.shape[self._axes[name] + 1 :]

        return tuple((name, of(name, feed[name])) for name in sorted(feed))


def may_take_batches(inputs: Sequence[InputSpec], workload: Workload) -> bool:
    """Return whether a call can hold several samples, for all that the inputs' shapes say."""
    fixed = (spec.shape[0] for spec in inputs if spec.shape and len(spec.shape) > 1)
    is_open = any(_batch_axis(spec) is not None for spec in inputs)
    return not workload.ordered and (is_open or any(length != 1 for length in fixed))


def shapes_of(calls: Sequence[Outputs], names: Collection[str]) -> Shapes:
    return [{name: call[name].shape for name in names if isinstance(call.get(name), np.ndarray)} for call in calls]


def sized_by_values(feeds: Mapping[int, Feed], shapes: Mapping[int, Shapes]) -> set[str]:
    """Return the outputs whose shapes differ between feeds of the same shapes."""
    seen: dict[Hashable, tuple[int, ...]] = {}
    return {
        name
        for index, feed in feeds.items()
        for name, shape in shapes[index][0].items()
        if seen.setdefault((name, *((key, np.shape(feed[key])) for key in sorted(feed))), shape) != shape
    }


def _batch_axis(spec: InputSpec) -> int | None:
    """Return the axis that is named as a batch, or else the first one if it is open."""
    sizes = (None,) if spec.shape is None else spec.shape
    named = (axis for axis, size in enumerate(sizes) if isinstance(size, str) and "batch" in size.lower())
    return next(named, 0 if sizes and not isinstance(sizes[0], int) else None)


def _stacked(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    longest = np.max([array.shape for array in arrays], 0)
    gaps = (np.where(np.arange(array.ndim) == axis, 0, longest - array.shape) for array in arrays)
    padded = (np.pad(a, [(0, n) for n in gap]) if gap.any() else a for a, gap in zip(arrays, gaps, strict=True))
    return np.concatenate(list(padded), axis)


def _split(output: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Cut a batch's output into these shapes, along the first axis on which their lengths add up."""
    for axis in range(np.ndim(output)) if all(len(shape) == np.ndim(output) for shape in shapes) else ():
        if (ends := np.cumsum([shape[axis] for shape in shapes]))[-1] == output.shape[axis]:
            pieces = zip(np.split(output, ends[:-1], axis), shapes, strict=True)
            return [piece[tuple(map(slice, shape))] for piece, shape in pieces]
    return [output] * len(shapes)


def _joined(outputs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    for axis in range(len(shape)) if len({np.shape(output)[1:] for output in outputs}) == 1 else ():
        if np.ndim(outputs[0]) == len(shape) and sum(output.shape[axis] for output in outputs) == shape[axis]:
            return np.concatenate(outputs, axis)
    return outputs[0]
