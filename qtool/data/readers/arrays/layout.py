"""Telling from shapes what a set of arrays holds: one sample, one feed, or many of either on the first axis."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qtool.data.request import Request
from qtool.data.shapes import (
    Shape,
    as_batch_of_one,
    batch_axis,
    first_axis_in_doubt,
    fits,
    is_batch_name,
    show,
    wrong_shape,
)
from qtool.errors import InputError, listed
from qtool.feeds import InputSpec

# A file among others is one feed, unless it is a batch of more numbers than this: then it is a shard of samples.
_LARGEST_READY_BATCH = 8 << 20


@dataclass(frozen=True)
class Reading:
    """`count` items, whose arrays have `shapes`. Those in `sliced` are cut from the first axis, the rest used whole."""

    are_samples: bool
    count: int
    shapes: Mapping[str, Shape]
    sliced: frozenset[str] = frozenset()
    unbatched: frozenset[str] = frozenset()
    samples_each: int = 1


def choose_reading(shapes: Mapping[str, Shape], request: Request, where: object, *, alone: bool) -> Reading:
    """The reading that fits. A file that is the whole data (`alone`) is expected to hold many samples."""
    options = request.options
    readings = {holds: read_as(holds, shapes, request) for holds in ("feed", "sample", "samples", "feeds")}
    feed, samples = readings["feed"], readings["samples"]
    if options.file_holds:
        if forced := readings[options.file_holds]:
            return forced
        misfits = [name for name in shapes if not read_as(options.file_holds, {name: shapes[name]}, request)] or shapes
        found = listed((f"'{name}' {show(shapes[name])} for {show(request.spec(name).shape)}" for name in misfits), "")
        fitting = [holds for holds, reading in readings.items() if reading]
        remedy = f"try --file-holds {fitting[0]}" if fitting else "save arrays of the model's shape"
        raise InputError(where, f"does not fit --file-holds {options.file_holds}: it has {found}", remedy)
    lead = _lead(shapes, request)
    if feed and not options.batch_size and 0 not in shapes[lead.name] and any(0 in shape for shape in shapes.values()):
        return feed  # an empty array beside the data, such as a decoder's first cache, belongs to one call
    if alone and feed and samples and samples.count > 1 and first_axis_in_doubt(lead):
        fact = (
            f"'{lead.name}' {show(shapes[lead.name])} could be {samples.count} samples or one feed, "
            f"as the first axis of the model's {show(lead.shape)} may not be a batch"
        )
        raise InputError(where, fact, "pass --file-holds samples or --file-holds feed")
    if samples and samples.count and (alone or options.batch_size or _is_shard(shapes[lead.name], lead)):
        return feed if feed and samples.count == 1 and not options.batch_size else samples
    if alone and not samples:
        _refuse_uneven(shapes, lead, request, where)
    if alone and samples:
        return samples
    if chosen := next(filter(None, readings.values()), None):
        return chosen
    hopeless = (name for name in shapes if not any(read_as(holds, {name: shapes[name]}, request) for holds in readings))
    name = next(hopeless, None) or next(name for name in shapes if not fits(shapes[name], request.spec(name)))
    raise wrong_shape(shapes[name], request.spec(name), where)


def read_as(holds: str, shapes: Mapping[str, Shape], request: Request) -> Reading | None:
    """The arrays read as one of the choices of --file-holds, if they fit it."""
    are_samples, is_stack = holds.startswith("sample"), holds.endswith("s")
    lead = _lead(shapes, request)
    if is_stack and not shapes[lead.name]:
        return None
    count = shapes[lead.name][0] if is_stack else 1
    results, sliced, unbatched = {}, set(), set()
    for name, shape in shapes.items():
        spec = request.spec(name)
        own = shape[1:] if is_stack else shape
        result = as_batch_of_one(own, spec) if are_samples else own if fits(own, spec) else None
        if result is not None and (not is_stack or shape[:1] == (count,)):
            results[name] = result
            sliced |= {name} if is_stack else set()
        elif spec is not lead and fits(shape, spec) and _is_shared(shape, spec, request):
            results[name] = shape
            unbatched.add(name)
        else:
            return None
    each = results[lead.name][batch_axis(lead)] if results[lead.name] else 1
    return Reading(are_samples, count, results, frozenset(sliced), frozenset(unbatched), each)


def _lead(shapes: Mapping[str, Shape], request: Request) -> InputSpec:
    """The input whose array tells the number of samples: the first with a dynamic batch, or else the largest."""
    specs = [spec for spec in request.wanted if spec.name in shapes] or [request.spec(name) for name in shapes]
    dynamic = (spec for spec in specs if spec.shape and not isinstance(spec.shape[0], int))
    return next(dynamic, None) or max(specs, key=lambda spec: math.prod(shapes[spec.name]))


def _is_shared(shape: Shape, spec: InputSpec, request: Request) -> bool:
    """Whether an array that fits its input as it is can serve every sample, as a scalar or a first state does."""
    return shape == spec.shape or spec.name in request.options.state.values()


def _is_shard(shape: Shape, spec: InputSpec) -> bool:
    has_batch = bool(spec.shape and (is_batch_name(spec.shape[0]) or len(spec.shape) >= 4))
    return has_batch and math.prod(shape) > _LARGEST_READY_BATCH


def _refuse_uneven(shapes: Mapping[str, Shape], lead: InputSpec, request: Request, where: object) -> None:
    for name, shape in shapes.items():
        spec, leading = request.spec(name), shapes[lead.name]
        same_axis = spec.shape and lead.shape and spec.shape[0] == lead.shape[0]
        if same_axis and _is_stack(shape, spec) and _is_stack(leading, lead) and shape[0] != leading[0]:
            fact = f"'{lead.name}' holds {leading[0]} samples and '{name}' holds {shape[0]}"
            raise InputError(where, fact, "give every input the same number, or pass --file-holds feed")


def _is_stack(shape: Shape, spec: InputSpec) -> bool:
    return bool(shape) and shape != spec.shape and as_batch_of_one(shape[1:], spec) is not None
