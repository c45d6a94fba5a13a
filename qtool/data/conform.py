"""The last step: add constants and first states to a batch, and check it against the model's inputs."""

from collections.abc import Sequence

import numpy as np

from qtool.data.batch import Batch
from qtool.data.request import Request
from qtool.data.shapes import Shape, batch_axis, check_size, fits, show, wrong_shape
from qtool.errors import InputError
from qtool.feeds import Feed, InputSpec
from qtool.recording.hook.values import is_valid


def conform(batch: Batch, request: Request) -> Feed:
    """Return the batch as a feed with every input, each of the model's type and shape."""
    feed = {}
    for spec in request.inputs:
        if spec.name in request.options.state.values() and not batch.starts_stream:
            continue
        if (values := request.options.fill.get(spec.name)) is not None:
            feed[spec.name] = _cast(_constant_input(spec, values, batch.arrays, request), spec, ["--fill"])
        elif spec.name in batch.arrays:
            feed[spec.name] = _cast(batch.arrays[spec.name], spec, batch.places)
        elif not spec.has_default and spec not in request.optional:
            feed[spec.name] = _constant_input(spec, (0,), batch.arrays, request).astype(spec.dtype)
    return feed


def _cast(array: np.ndarray, spec: InputSpec, places: Sequence[str]) -> np.ndarray:
    """Return a C-contiguous array of the input's type. Only the precision of floats may be lost."""
    if not fits(array.shape, spec.shape):
        raise wrong_shape(array.shape, spec, places[0])
    takes_text = spec.dtype.kind == "O"
    if array.dtype.kind not in ("OUS" if takes_text else "biuf") and array.dtype != spec.dtype:
        held = "text" if array.dtype.kind in "US" else f"{array.dtype.name} values"
        fact = f"'{spec.name}' holds {held}, and the model takes {'text' if takes_text else spec.dtype.name}"
        raise InputError(places[0], fact, "convert the data")
    if takes_text:
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.kind == "f" and not (finite := is_valid(array, spec.name)).all():
        where, value, position = _first_fault(finite, array, spec, places)
        fact = f"'{spec.name}' holds {'NaN' if np.isnan(value) else 'infinity'} at {show(position)}"
        raise InputError(where, fact, "remove the sample or replace the value")
    with np.errstate(all="ignore"):
        result = np.asarray(array, spec.dtype, order="C")
    if result.dtype != array.dtype:
        kept = result == array if spec.dtype.kind in "biu" else is_valid(result, spec.name)
        if not kept.all():
            where, value, _ = _first_fault(kept, array, spec, places)
            fact = f"'{spec.name}' holds {value}, which the model's {spec.dtype.name} cannot"
            raise InputError(where, fact, "convert the data to the model's type")
    return result


def _first_fault(
    good: np.ndarray, array: np.ndarray, spec: InputSpec, places: Sequence[str]
) -> tuple[str, float, Shape]:
    """Return the item that holds the first bad value, that value, and its position in the item."""
    position = [int(index) for index in np.unravel_index(good.argmin(), array.shape)]
    value, item = array[tuple(position)], 0
    if len(places) > 1 and position:
        item, position[batch_axis(spec)] = position[batch_axis(spec)] % len(places), 0
    return places[item], value, tuple(position)


def _constant_input(spec: InputSpec, values: Sequence[float], arrays: Feed, request: Request) -> np.ndarray:
    """Return an input filled with `values`. Its dynamic axes follow the other inputs, and a cache starts empty."""
    known: dict[int | str | None, int] = {}
    for name, array in arrays.items():
        known |= dict(zip(request.spec(name).shape or (), array.shape, strict=False))
    batch = _batch_size(arrays, request)
    shape = []
    for axis, size in enumerate(spec.shape or ()):
        if isinstance(size, int):
            shape.append(size)
        elif spec in request.wanted:  # readers leave out only a decoder's cache
            shape.append(batch if axis == batch_axis(spec) else 0)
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


def _batch_size(arrays: Feed, request: Request) -> int:
    for spec in request.usable:
        if spec.name in arrays and arrays[spec.name].ndim > batch_axis(spec):
            return int(arrays[spec.name].shape[batch_axis(spec)])
    return 1
