"""How an array's shape relates to the shape that a model declares."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from qtool.errors import InputError, listed
from qtool.feeds import InputSpec
from qtool.limits import MAX_FEED_BYTES

Shape = tuple[int, ...]

_BATCH_NAME = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)
_TIME_NAME = re.compile(r"seq|time|frame|step|len|token|node|^t$", re.IGNORECASE)


def show(shape: Sequence[int | str | None] | None) -> str:
    return "[any shape]" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def is_batch_name(size: int | str | None) -> bool:
    return isinstance(size, str) and bool(_BATCH_NAME.search(size))


def batch_axis(spec: InputSpec) -> int:
    """The axis that is named like a batch, or else the first."""
    return next((axis for axis, size in enumerate(spec.shape or ()) if is_batch_name(size)), 0)


def first_axis_in_doubt(spec: InputSpec) -> bool:
    """Whether there is a sign that the input's first axis does not count samples."""
    if not spec.shape:
        return spec.shape is None
    first = spec.shape[0]
    return not is_batch_name(first) and (batch_axis(spec) > 0 or bool(_TIME_NAME.search(str(first))))


def fixed_size(spec: InputSpec, axis: int) -> int | None:
    size = spec.shape[axis] if spec.shape else None
    return size if isinstance(size, int) else None


def fits(shape: Shape, spec: InputSpec) -> bool:
    return spec.shape is None or _matches(shape, spec.shape)


def _matches(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared, strict=True))


def as_batch_of_one(shape: Shape, spec: InputSpec) -> Shape | None:
    """The shape that makes one sample a batch of one. It may lack the batch axis, and axes of size 1 such as grey."""
    if spec.shape is None:
        return (1, *shape)
    if not spec.shape:
        return () if shape in ((), (1,)) else None
    axis = batch_axis(spec)
    declared = [1 if index == axis else size for index, size in enumerate(spec.shape)]
    candidates = [(*shape[:axis], 1, *shape[axis:]), shape]
    if len(shape) == sum(size != 1 for size in declared):
        sizes = iter(shape)
        candidates.append(tuple(1 if size == 1 else next(sizes) for size in declared))
    return next((candidate for candidate in candidates if _matches(candidate, declared)), None)


def check_size(shape: Sequence[int], item_bytes: int, where: object) -> None:
    """Refuse an array that is too large for one feed, before it is made."""
    if math.prod(shape) * item_bytes > MAX_FEED_BYTES:
        fact = f"an array of shape {show(shape)} is past the limit of {MAX_FEED_BYTES >> 30} GB for one feed"
        raise InputError(where, fact, "use smaller feeds")


def fixed_batch(specs: Sequence[InputSpec]) -> int | None:
    """The batch size that the first of these inputs with any axes insists on."""
    return next((fixed_size(spec, batch_axis(spec)) for spec in specs if spec.shape), None)


def wrong_shape(shape: Shape, spec: InputSpec, where: object) -> InputError:
    remedy = "save arrays of the model's shape"
    if len(shape) >= 3 and spec.shape and len(spec.shape) == 4:
        if shape[-1] == spec.shape[1] != shape[-3]:
            remedy = "move the channels in front of height and width"
        elif shape[-3] == spec.shape[3] != shape[-1]:
            remedy = "move the channels behind height and width"
    return InputError(where, f"'{spec.name}' has shape {show(shape)}, and the model takes {show(spec.shape)}", remedy)


def show_inputs(specs: Iterable[InputSpec]) -> str:
    return listed((f"'{spec.name}' {show(spec.shape)}" for spec in specs), "")
