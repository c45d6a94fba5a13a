"""How an array's shape relates to the shape that a model declares."""

import math
import re
from collections.abc import Iterable, Sequence

from qtool.errors import InputError, listed
from qtool.feeds import InputSpec
from qtool.limits import MAX_FEED_BYTES

Shape = tuple[int, ...]

_BATCH_NAME = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)


def show(shape: Sequence[int | str | None] | None) -> str:
    return "[any shape]" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def is_batch_name(size: int | str | None) -> bool:
    return isinstance(size, str) and bool(_BATCH_NAME.search(size))


def batch_axis(spec: InputSpec) -> int:
    """Return the axis that is named like a batch, or else the first."""
    return next((axis for axis, size in enumerate(spec.shape or ()) if is_batch_name(size)), 0)


def fixed_size(spec: InputSpec, axis: int) -> int | None:
    size = spec.shape[axis] if spec.shape else None
    return size if isinstance(size, int) else None


def fits(shape: Shape, declared: Sequence[int | str | None] | None) -> bool:
    """Return whether a shape has the declared rank and fixed sizes."""
    if declared is None:
        return True
    if len(shape) != len(declared):
        return False
    return all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared, strict=True))


def check_size(shape: Sequence[int], item_bytes: int, where: object) -> None:
    """Refuse an array that is too large for one feed, before it is made."""
    if math.prod(shape) * item_bytes > MAX_FEED_BYTES:
        fact = f"an array of shape {show(shape)} is past the limit of {MAX_FEED_BYTES >> 30} GB for one feed"
        raise InputError(where, fact, "use smaller feeds")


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
