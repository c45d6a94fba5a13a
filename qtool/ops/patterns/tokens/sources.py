"""Rules for the tensors that come from constants and shapes alone."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.query import array_of
from qtool.ops.patterns.tokens.bounds import ACTIVATION, ZERO, Bounds
from qtool.ops.patterns.tokens.elementwise import with_entries
from qtool.ops.patterns.tokens.facts import Facts, Place, Ramp
from qtool.ops.patterns.tokens.lengths import never_negative, product
from qtool.ops.patterns.tokens.step import CannotFollow, Rule, Step

_LARGEST_READ = 2**20  # larger constants are weights
_MOST_ENTRIES = 8


def constant_facts(tensor: ir.TensorProtocol) -> Facts:
    facts = Facts(tuple(tensor.shape.numpy()))
    if tensor.size > _LARGEST_READ or tensor.dtype.numpy().kind not in "biuf":
        return facts
    array = array_of(tensor)
    facts = replace(facts, bounds=_bounds(array))
    if array.ndim > 1 and array.shape[-1] == array.shape[-2] > 1:
        diagonal = frozenset({Place(array.ndim - 2), Place(array.ndim - 1)})
        facts = replace(facts, real=_bounds(np.diagonal(array, 0, -2, -1)), diagonal=diagonal)
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) and array.size:
        facts = replace(facts, ramps=_ramps(array))
    is_short = array.dtype.kind != "f" and array.ndim <= 1 and array.size <= _MOST_ENTRIES
    return with_entries(facts, [int(entry) for entry in array.ravel()]) if is_short else facts


def _bounds(array: np.ndarray) -> Bounds:
    low, high = (float(array.min()), float(array.max())) if array.size else (math.nan, math.nan)
    return ACTIVATION if math.isnan(low) else Bounds(low, high)


def _ramps(array: np.ndarray) -> tuple[Ramp, ...]:
    """In a model of fixed shapes, the exporter has turned each Range into a constant."""
    if array.ndim > 1 and 1 < array.shape[-1] <= _MOST_ENTRIES and not _ramp(array):
        ramps = [_ramp(array[..., entry]) for entry in range(array.shape[-1])]
        return tuple(filter(None, ramps)) if all(ramps) else ()
    return tuple(filter(None, [_ramp(array)]))


def _ramp(array: np.ndarray) -> Ramp | None:
    steps = {Place(axis): np.unique(np.diff(array, axis=axis)) for axis, size in enumerate(array.shape) if size > 1}
    if any(len(found) > 1 for found in steps.values()):
        return None
    return Ramp(int(array.flat[0]), {at: int(found[0]) for at, found in steps.items() if found[0]})


def _constant(step: Step) -> Facts:
    (given,) = step.node.attributes.values()
    if given.name not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        raise CannotFollow
    return constant_facts(given.value if given.name == "value" else ir.tensor(np.array(given.value)))


def _filled(step: Step) -> Facts:
    shape, value = step.sizes(0), step.attribute("value")
    fill = Facts(bounds=ZERO) if value is None else constant_facts(value)
    count = product(shape)
    if fill.entries and len(shape) <= 1 and isinstance(count, int) and count <= _MOST_ENTRIES:
        return with_entries(Facts(shape), fill.entries * count)
    return Facts(shape, fill.bounds)


def _shape(step: Step) -> Facts:
    step.operand()  # skipping changes no shape
    entries = step.shape()[step.attribute("start", 0) : step.attribute("end")]
    return with_entries(Facts((len(entries),)), entries)


def _size(step: Step) -> Facts:
    return with_entries(Facts(()), [product(step.operand().shape or ())])


def _range(step: Step) -> Facts:
    start, limit, delta = (step.sizes(index)[0] for index in range(3))
    if delta != 1:
        return Facts((step.lengths.unknown(),))
    bounds = Bounds(0, math.inf) if step.operand().bounds.certain.low >= 0 else ACTIVATION
    length = limit - start if never_negative(limit - start) else step.lengths.unknown()
    return Facts((length,), bounds, ramps=(Ramp(start, {} if length == 1 else {Place(0): 1}),))


SOURCE_RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Shape": _shape,
    "Size": _size,
    "Range": _range,
}
