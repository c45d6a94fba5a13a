"""Telling from shapes what a set of arrays holds: one sample, one feed, or many of either on the first axis."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from qtool.data.request import Request
from qtool.data.shapes import Shape, batch_axis, fits, is_batch_name, show, wrong_shape
from qtool.errors import InputError, listed
from qtool.feeds import InputSpec

# A file among others is one feed, unless it is a batch of more numbers than this: then it is a shard of samples.
_LARGEST_READY_BATCH = 8 << 20
_TIME_NAME = re.compile(r"seq|time|frame|step|len|token|node|^t$", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """How a set of arrays makes `count` items, whose arrays have `shapes`.

    The arrays in `sliced` are cut along their first axis, and the others are used whole.
    """

    are_samples: bool
    count: int
    shapes: Mapping[str, Shape]
    sliced: frozenset[str] = frozenset()
    unbatched: frozenset[str] = frozenset()
    samples_each: int = 1


def choose_layout(shapes: Mapping[str, Shape], request: Request, where: object, *, alone: bool) -> Layout:
    """Return the layout that fits the shapes. A file that is all the data (`alone`) likely holds many samples."""
    options = request.options
    layouts = {holds: layout_as(holds, shapes, request) for holds in ("feed", "sample", "samples", "feeds")}
    feed, samples = layouts["feed"], layouts["samples"]
    if options.file_holds:
        if forced := layouts[options.file_holds]:
            return forced
        misfits = [
            name for name in shapes if not layout_as(options.file_holds, {name: shapes[name]}, request)
        ] or shapes
        found = listed((f"'{name}' {show(shapes[name])} for {show(request.spec(name).shape)}" for name in misfits), "")
        fitting = [holds for holds, layout in layouts.items() if layout]
        remedy = f"try --file-holds {fitting[0]}" if fitting else "save arrays of the model's shape"
        raise InputError(where, f"does not fit --file-holds {options.file_holds}: it has {found}", remedy)
    main = _main_input(shapes, request)
    if feed and not options.batch_size and 0 not in shapes[main.name] and any(0 in shape for shape in shapes.values()):
        return feed  # an empty array beside the data, such as a decoder's first cache, belongs to one call
    if alone and feed and samples and samples.count > 1 and _may_lack_batch_axis(main):
        fact = (
            f"'{main.name}' {show(shapes[main.name])} could be {samples.count} samples or one feed, "
            f"as the first axis of the model's {show(main.shape)} may not be a batch"
        )
        raise InputError(where, fact, "pass --file-holds samples or --file-holds feed")
    if samples and samples.count and (alone or options.batch_size or _is_shard(shapes[main.name], main)):
        return feed if feed and samples.count == 1 and not options.batch_size else samples
    if alone and not samples:
        _refuse_unequal_counts(shapes, main, request, where)
    if alone and samples:
        return samples
    if chosen := next(filter(None, layouts.values()), None):
        return chosen
    at_fault = (
        name for name in shapes if not any(layout_as(holds, {name: shapes[name]}, request) for holds in layouts)
    )
    name = next(at_fault, None) or next(name for name in shapes if not fits(shapes[name], request.spec(name).shape))
    raise wrong_shape(shapes[name], request.spec(name), where)


def layout_as(holds: str, shapes: Mapping[str, Shape], request: Request) -> Layout | None:
    """Return the layout for one of the choices of --file-holds, or None if the shapes do not fit it."""
    are_samples, is_stack = holds.startswith("sample"), holds.endswith("s")
    main = _main_input(shapes, request)
    if is_stack and not shapes[main.name]:
        return None
    count = shapes[main.name][0] if is_stack else 1
    results, sliced, unbatched = {}, set(), set()
    for name, shape in shapes.items():
        spec = request.spec(name)
        own = shape[1:] if is_stack else shape
        result = _as_batch_of_one(own, spec) if are_samples else own if fits(own, spec.shape) else None
        if result is not None and (not is_stack or shape[:1] == (count,)):
            results[name] = result
            sliced |= {name} if is_stack else set()
        elif spec is not main and fits(shape, spec.shape) and _is_shared(shape, spec, request):
            results[name] = shape
            unbatched.add(name)
        else:
            return None
    each = results[main.name][batch_axis(main)] if results[main.name] else 1
    return Layout(are_samples, count, results, frozenset(sliced), frozenset(unbatched), each)


def _main_input(shapes: Mapping[str, Shape], request: Request) -> InputSpec:
    """Return the input that gives the number of samples: the first with a dynamic batch, or else the largest."""
    specs = [spec for spec in request.wanted if spec.name in shapes] or [request.spec(name) for name in shapes]
    dynamic = (spec for spec in specs if spec.shape and not isinstance(spec.shape[0], int))
    return next(dynamic, None) or max(specs, key=lambda spec: math.prod(shapes[spec.name]))


def _is_shared(shape: Shape, spec: InputSpec, request: Request) -> bool:
    """Return whether an array that fits its input can serve every sample, as a scalar or a first state does."""
    return shape == spec.shape or spec.name in request.options.state.values()


def _is_shard(shape: Shape, spec: InputSpec) -> bool:
    has_batch = bool(spec.shape and (is_batch_name(spec.shape[0]) or len(spec.shape) >= 4))
    return has_batch and math.prod(shape) > _LARGEST_READY_BATCH


def _refuse_unequal_counts(shapes: Mapping[str, Shape], main: InputSpec, request: Request, where: object) -> None:
    for name, shape in shapes.items():
        spec, main_shape = request.spec(name), shapes[main.name]
        same_axis = spec.shape and main.shape and spec.shape[0] == main.shape[0]
        if same_axis and _is_stack(shape, spec) and _is_stack(main_shape, main) and shape[0] != main_shape[0]:
            fact = f"'{main.name}' holds {main_shape[0]} samples and '{name}' holds {shape[0]}"
            raise InputError(where, fact, "give every input the same number, or pass --file-holds feed")


def _is_stack(shape: Shape, spec: InputSpec) -> bool:
    return bool(shape) and shape != spec.shape and _as_batch_of_one(shape[1:], spec) is not None


def _may_lack_batch_axis(spec: InputSpec) -> bool:
    """Return whether there is a sign that the input's first axis does not count samples."""
    if not spec.shape:
        return spec.shape is None
    first = spec.shape[0]
    return not is_batch_name(first) and (batch_axis(spec) > 0 or bool(_TIME_NAME.search(str(first))))


def _as_batch_of_one(shape: Shape, spec: InputSpec) -> Shape | None:
    """Return a sample's shape as a batch of one. It may lack the batch axis, and any other axis of size 1."""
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
    return next((candidate for candidate in candidates if fits(candidate, declared)), None)
