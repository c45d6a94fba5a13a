"""Checking a feed against the model's inputs: names, shapes, types and values."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from qtool.data.items import Request
from qtool.data.shapes import Shape, fits, show
from qtool.errors import InputError, nearest
from qtool.feeds import InputSpec


def match_names(keys: Collection[str], request: Request, where: object) -> dict[str, str]:
    """For each input that the data supplies, the key of its array. numpy's arr_0, arr_1 go by position."""
    wanted = [spec.name for spec in request.wanted]
    usable = [spec.name for spec in request.inputs if spec.name in wanted or spec.name not in request.options.fill]
    if set(keys) == {f"arr_{index}" for index in range(len(keys))} and not set(keys) & set(usable):
        for names in (wanted, usable):
            if len(names) == len(keys):
                return {name: f"arr_{index}" for index, name in enumerate(names)}
        fact = f"holds {len(keys)} unnamed array(s), and the model takes {len(wanted)} ({', '.join(wanted)})"
        raise InputError(where, fact, "name them after the inputs, as in np.savez(file, name=array); see also --fill")
    for name in wanted:
        if name not in keys:
            spare = [key for key in keys if key not in usable]
            remedy = f"add it, or pass --fill {name}=VALUE or --state OUTPUT={name}"
            if spare:
                guess = nearest(name, spare, f"'{spare[0]}'").removeprefix("did you mean ").removesuffix("?")
                remedy = f"rename {guess} to '{name}' if that is the one, or add it"
            raise InputError(where, f"has no array for the input '{name}' (it has {', '.join(keys)})", remedy)
    return {name: name for name in (*wanted, *usable) if name in keys}


def wrong_shape(shape: Shape, spec: InputSpec, where: object) -> InputError:
    remedy = "save arrays of the model's shape"
    if len(shape) >= 3 and spec.shape and len(spec.shape) == 4:
        if shape[-1] == spec.shape[1] != shape[-3]:
            remedy = "move the channels in front of height and width"
        elif shape[-3] == spec.shape[3] != shape[-1]:
            remedy = "move the channels behind height and width"
    return InputError(where, f"'{spec.name}' has shape {show(shape)}, and the model takes {show(spec.shape)}", remedy)


def conform(array: np.ndarray, spec: InputSpec, where: object) -> np.ndarray:
    """The array as onnxruntime wants it."""
    if not fits(array.shape, spec):
        raise wrong_shape(array.shape, spec, where)
    return cast(array, spec, where)


def cast(array: np.ndarray, spec: InputSpec, where: object) -> np.ndarray:
    """A C-contiguous array of the input's type. Only the precision of floats may be lost."""
    takes_text = spec.dtype.kind == "O"
    if array.dtype.kind not in ("OUS" if takes_text else "biuf") and array.dtype != spec.dtype:
        held = "text" if array.dtype.kind in "US" else f"{array.dtype.name} values"
        fact = f"'{spec.name}' holds {held}, and the model takes {'text' if takes_text else spec.dtype.name}"
        raise InputError(where, fact, "convert the data")
    if takes_text:
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        position = tuple(int(index) for index in np.unravel_index(finite.argmin(), array.shape))
        fact = f"'{spec.name}' holds {'NaN' if np.isnan(array[position]) else 'infinity'} at {show(position)}"
        raise InputError(where, fact, "remove the sample or replace the value")
    with np.errstate(all="ignore"):
        result = np.asarray(array, spec.dtype, order="C")
    if result.dtype != array.dtype:
        kept = result == array if spec.dtype.kind in "biu" else np.isfinite(result)
        if not kept.all():
            fact = f"'{spec.name}' holds {array.flat[kept.argmin()]}, which the model's {spec.dtype.name} cannot"
            raise InputError(where, fact, "convert the data to the model's type")
    return result
