"""What a reader is asked for, and what it gives back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from qtool.data.options import DataOptions
from qtool.data.shapes import batch_axis, fits, fixed_size, show
from qtool.errors import InputError, nearest
from qtool.feeds import Feed, InputSpec

log = logging.getLogger("qtool")

CUSTOM_READER = "write a reader and pass --data FILE.py:FUNCTION"


@dataclass(frozen=True)
class Request:
    """A model's inputs, with --shape applied, and the user's options."""

    inputs: tuple[InputSpec, ...]
    options: DataOptions

    @property
    def wanted(self) -> tuple[InputSpec, ...]:
        """The inputs that the data must supply."""
        supplied = {*self.options.state.values(), *self.options.fill}
        return tuple(spec for spec in self.inputs if spec.name not in supplied)

    def spec(self, name: str) -> InputSpec:
        return next(spec for spec in self.inputs if spec.name == name)

    def refuse_unfilled(self, filled: Sequence[str], source: object, kind: str) -> None:
        if missing := [spec for spec in self.wanted if spec.name not in filled]:
            name = missing[0].name
            remedy = f"add --fill {name}=VALUE or --state OUTPUT={name}, or {CUSTOM_READER}"
            raise InputError(source, f"{kind} cannot supply the input '{name}' {show(missing[0].shape)}", remedy)


class Item(NamedTuple):
    """One feed, or one sample with a batch axis of size 1. `where` names it in messages."""

    where: str
    arrays: Feed


@dataclass(frozen=True)
class Items:
    """All that a reader found. `read` yields the items at the given positions, which ascend."""

    count: int
    read: Callable[[Sequence[int]], Iterator[Item]]
    description: str
    are_samples: bool = True  # if so, they are grouped into batches
    unbatched: frozenset[str] = frozenset()  # inputs that are the same for every sample of a batch
    padding: Mapping[str, float] = field(default_factory=dict)  # what lengthens a short sample in a batch
    streams: Sequence[int] = ()  # items in each stream, if there are several
    sizes: Sequence[int] = ()  # samples in each item, unless the items are samples
    sample_files: Sequence[Path] = ()
    check: Callable[[Sequence[int]], None] | None = None  # a quick look at the chosen items, before the long work


def make_request(inputs: tuple[InputSpec, ...], outputs: Sequence[str], options: DataOptions) -> Request:
    """Check the names in the options against the model."""
    names = [spec.name for spec in inputs]
    for output in options.state:
        if output not in outputs:
            remedy = "write the output first: OUTPUT=INPUT" if output in names else nearest(output, outputs)
            raise InputError("--state", f"the model has no output '{output}'", remedy)
    targets = list(options.state.values())
    for flag, given in (("--state", targets), ("--fill", list(options.fill)), ("--shape", list(options.shape))):
        for name in given:
            if name not in names:
                raise InputError(flag, f"the model has no input '{name}'", nearest(name, names))
            if given.count(name) > 1:
                raise InputError(flag, f"names the input '{name}' twice", "give each input once")
    request = Request(tuple(_pinned(spec, options.shape.get(spec.name)) for spec in inputs), options)
    if not request.wanted:
        raise InputError("--data", "the model has no input left for data to supply", "check --state and --fill")
    return request


def _pinned(spec: InputSpec, shape: tuple[int, ...] | None) -> InputSpec:
    if shape is None:
        return spec
    if not fits(shape, spec):
        fact = f"{show(shape)} does not fit the input '{spec.name}' {show(spec.shape)}"
        raise InputError("--shape", fact, "give every axis, and change only the dynamic ones")
    return replace(spec, shape=tuple(shape))


def fixed_batch(specs: Sequence[InputSpec]) -> int | None:
    """The batch size that the first of these inputs with any axes insists on."""
    return next((fixed_size(spec, batch_axis(spec)) for spec in specs if spec.shape), None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
