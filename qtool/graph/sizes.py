"""Sizes that are known only at run time, as sums of other tensors' axes."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

import onnx_ir as ir


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor. For a model's input, `label` is the name that it is declared with.

    `partners` are other inputs' axes of that name, against which it was broadcast. Either side may have a length of 1.
    """

    value: ir.Value
    index: int
    label: str | None = field(default=None, compare=False)
    partners: tuple["Axis", ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Sum:
    """A size of `offset` plus a whole multiple of each of one or more axes."""

    terms: tuple[tuple[Axis, int], ...]
    offset: int = 0


Size = int | Sum


def length_of(value: ir.Value, index: int, label: str | None = None) -> Sum:
    return Sum(((Axis(value, index, label), 1),))


def add(a: Size, b: Size, times: int = 1) -> Size:
    """Return `a + times * b`."""
    counts: Counter[Axis] = Counter()
    offset = 0
    for size, factor in ((a, 1), (b, times)):
        offset += factor * (size if isinstance(size, int) else size.offset)
        for axis, count in _terms(size):
            counts[axis] += factor * count
    terms = tuple((axis, count) for axis, count in counts.items() if count)
    return Sum(terms, offset) if terms else offset


def multiply(a: Size, b: Size) -> Size | None:
    return add(0, b, a) if isinstance(a, int) else add(0, a, b) if isinstance(b, int) else None


def never_negative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else size.offset >= 0 and all(count > 0 for _, count in size.terms)


def by_name(size: Size) -> Hashable:
    """Return a key that equal sizes share, given that input axes of one name have one length.

    An axis named like `past + new` is read as the sum of those two.
    """
    if isinstance(size, int):
        return size
    counts: Counter[Axis | str] = Counter()
    for axis, count in size.terms:
        parts: Iterable[Axis | str] = [part.strip() for part in axis.label.split("+")] if axis.label else [axis]
        for part in parts:
            counts[part] += count
    return size.offset, frozenset(counts.items())


def same(a: Size | None, b: Size | None) -> bool:
    return a is not None and b is not None and (a == b or by_name(a) == by_name(b))


def identical(a: Size | None, b: Size | None) -> bool:
    """Return whether the sizes are equal even if an input has a length of 1 on an axis that shares its name."""
    if a is None or b is None or a != b:
        return False
    return all(set(x.partners) == set(y.partners) for (x, _), (y, _) in zip(_terms(a), _terms(b), strict=True))


def broadcast(a: Sum, b: Sum) -> Sum:
    """Return the size that broadcasting gives for two that are the `same`, in terms of the earliest input."""
    a, b = sorted((a, b), key=_input_position)
    (first, count), (second, _) = a.terms[0], b.terms[0]
    if len(a.terms) > 1 or len(b.terms) > 1 or a.offset or count != 1:
        return a
    partners = dict.fromkeys(axis for axis in (*first.partners, second, *second.partners) if axis != first)
    return Sum(((replace(first, partners=tuple(partners)), 1),))


def _input_position(size: Sum) -> int:
    value = size.terms[0][0].value
    return value.graph.inputs.index(value) if value.graph is not None and value.is_graph_input() else 0


def same_shape(a: tuple[Size | None, ...] | None, b: tuple[Size | None, ...] | None) -> bool:
    return a is not None and b is not None and len(a) == len(b) and all(map(same, a, b))


def from_inputs(size: Size | None) -> bool:
    """Return whether the size follows from the shapes of the model's inputs alone."""
    return size is not None and all(axis.label is not None for axis, _ in _terms(size))


def _terms(size: Size) -> tuple[tuple[Axis, int], ...]:
    return () if isinstance(size, int) else size.terms
