"""Rules for the operators that compute each value from those at the same position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from qtool.ops.patterns.tokens.bounds import ACTIVATION, BOUNDS_RULES, ONE, ZERO, Bounds, exactly, truncated, truth
from qtool.ops.patterns.tokens.facts import Facts, Leak, Place, Ramp, Shape
from qtool.ops.patterns.tokens.lengths import Length, Lengths, never_negative
from qtool.ops.patterns.tokens.step import Rule, Step

_OTHER_FUNCTIONS = """Pow Mod Mean Reciprocal Exp Erf Sin Cos Tanh Sigmoid Sign Floor Ceil Round IsNaN IsInf LeakyRelu
PRelu Elu Selu Celu Gelu HardSigmoid HardSwish Softplus Softsign Mish Swish com.microsoft.Gelu com.microsoft.BiasGelu
com.microsoft.FastGelu com.microsoft.QuickGelu"""
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")


def aligned(facts: Facts, shape: Shape) -> Facts:
    """Return the facts of a tensor that is broadcast to a shape."""
    own = facts.shape or ()
    if own == shape:
        return facts
    return facts.on_axes(shape, {axis: axis + len(shape) - len(own) for axis in range(len(own))})


def combined(operands: Sequence[Facts], shape: Shape, function: Callable[..., Bounds] | None = None) -> Facts:
    """Return the facts of a function of operands that are aligned already. `function` gives its bounds."""
    rows = {facts.rows for facts in operands} - {None}
    skipped = frozenset[Place]().union(*(facts.skipped for facts in operands))
    origins = operands[0].origins.union(*(facts.origins for facts in operands))
    result = Facts(shape, origins=origins, leak=max(facts.leak for facts in operands))
    if len(rows) > 1:  # rows meet other rows
        return replace(result, leak=Leak.MIXING if skipped else result.leak)
    if function is None:
        return replace(result, rows=rows.pop() if rows and skipped else None, skipped=skipped)
    places = {at for facts in operands for at in facts.padded}
    padded = {at: function(*(facts.padded.get(at, facts.bounds) for facts in operands)) for at in places}
    return replace(
        result,
        bounds=function(*(facts.bounds for facts in operands)),
        rows=rows.pop() if rows else None,
        padded=padded,
        real=function(*(facts.real or facts.bounds for facts in operands)),
        diagonal=frozenset[Place]().union(*(facts.diagonal for facts in operands)),
        is_weights=any(facts.is_weights for facts in operands),
        skipped=frozenset(at for at in skipped if not padded.get(at, ACTIVATION).is_fixed),
    )


def with_entries(facts: Facts, entries: Sequence[Length | None]) -> Facts:
    """Return the facts of a short vector or a scalar of integers."""
    known = [entry for entry in entries if entry is not None]
    if not entries or len(known) < len(entries):
        return replace(facts, entries=tuple(entries))
    fixed = [entry for entry in known if isinstance(entry, int)]
    bounds = Bounds(min(fixed), max(fixed)) if fixed == known else ACTIVATION
    if fixed != known and all(map(never_negative, known)):
        bounds = Bounds(0, math.inf)
    ramps = (Ramp(known[0]),) if len(known) == 1 else facts.ramps
    return replace(facts, entries=tuple(entries), bounds=bounds, real=None, ramps=ramps)


def _elementwise(step: Step) -> Facts:
    op, given = step.node.op_type, step.operands()
    shape = step.broadcast(*(facts.shape or () for facts in given))
    operands, function = [aligned(facts, shape) for facts in given], BOUNDS_RULES.get(op)
    if op == "Where":
        test, *branches = operands
        for branch, (facts, unused) in enumerate(zip(branches, (ZERO, ONE), strict=True), 1):
            hidden = {at for at, bounds in test.padded.items() if truth(bounds) == unused}
            operands[branch] = replace(facts, skipped=facts.skipped - hidden)
    if op == "Div" and (dtype := step.node.outputs[0].dtype) and dtype.is_integer():
        function = _integer_quotient
    result = combined(operands, shape, function)
    if len(operands) == 2:
        result = _with_positions(step, result, *operands)
    lists = [facts.entries for facts in given if facts.entries]
    if len(lists) < len(given):
        return result
    columns = ([entries[i % len(entries)] for entries in lists] for i in range(max(map(len, lists))))
    return with_entries(result, [_entry(op, step.lengths, column) for column in columns])


def _integer_quotient(a: Bounds, b: Bounds) -> Bounds:
    return truncated(BOUNDS_RULES["Div"](a, b))


def _entry(op: str, lengths: Lengths, column: Sequence[Length | None]) -> Length | None:
    known = [lengths.resolve(entry) for entry in column if entry is not None]
    match op, known if len(known) == len(column) else None:
        case "Add", [a, b]:
            return a + b
        case "Sub", [a, b]:
            return a - b
        case "Mul", [a, b]:
            return a * b
        case "Div", [a, b]:
            return lengths.quotient(a, b)
        case "Where", [int(test), a, b]:
            return a if test else b
        case "Equal", [a, int(b)] if b < 0 and never_negative(a):
            return 0
        case "Equal", [a, b] if a == b:
            return 1
        case _, [*numbers] if op in BOUNDS_RULES:
            fixed = [exactly(number) for number in numbers if isinstance(number, int)]
            bounds = BOUNDS_RULES[op](*fixed) if len(fixed) == len(numbers) else ACTIVATION
            return int(bounds.low) if bounds.is_fixed and math.isfinite(bounds.low) else None
    return None


def _with_positions(step: Step, result: Facts, a: Facts, b: Facts) -> Facts:
    """Add what follows for operands that count positions, or the real tokens."""
    op, sign = step.node.op_type, 1 if step.node.op_type == "Add" else -1
    if op in ("Add", "Sub") and a.surplus is not None and b.bounds.is_fixed and math.isfinite(b.bounds.low):
        return replace(result, surplus=a.surplus + sign * int(b.bounds.low))
    if len(a.ramps) != 1 or len(b.ramps) != 1:
        return result
    (x,), (y,) = a.ramps, b.ramps
    if op == "Mul" and not (x.slopes and y.slopes):
        ramp, factor = (x, y.start) if x.slopes else (y, x.start)
        return replace(result, ramps=(Ramp(ramp.start * factor, {at: n * factor for at, n in ramp.slopes.items()}),))
    if op not in ("Add", "Sub", *_COMPARISONS):
        return result
    slopes = {at: x.slopes.get(at, 0) + y.slopes.get(at, 0) * sign for at in {*x.slopes, *y.slopes}}
    start = step.lengths.resolve(x.start + y.start * sign)
    if set(slopes.values()) == {1, -1} and len(slopes) == 2 and isinstance(start, int):
        # A causal or sliding mask compares two positions. What matters is that a token can see itself.
        real = BOUNDS_RULES[op](exactly(start), ZERO)
        result = replace(result, real=real, diagonal=frozenset(slopes))
    return result if op in _COMPARISONS else replace(result, ramps=(Ramp(start, slopes),))


def _cast(step: Step) -> Facts:
    facts, like = step.operand(), step.node.inputs[-1]
    dtype = ir.DataType(step.attribute("to")) if step.node.op_type == "Cast" else like.dtype if like else None
    step.taken.add(1)  # only its type is read
    if dtype is None:
        return facts.computed()
    function = truth if dtype == ir.DataType.BOOL else truncated if dtype.is_integer() else lambda bounds: bounds
    result = combined([facts], step.shape(), function)
    if dtype in (ir.DataType.INT64, ir.DataType.INT32):
        return replace(result, entries=facts.entries, ramps=facts.ramps, surplus=facts.surplus)
    if dtype == ir.DataType.BOOL:
        return replace(result, entries=facts.entries) if {*(facts.entries or ())} <= {0, 1} else result
    return replace(result, surplus=facts.surplus) if dtype.is_floating_point() else result


def _clip(step: Step) -> Facts:
    result = step.operand()
    for index, name, op in ((1, "min", "Max"), (2, "max", "Min")):
        limit = step.attribute(name)
        if (given := step.given(index)) or limit is not None:
            bound = Facts(bounds=given.bounds if given else exactly(limit))
            result = combined([result, bound], step.shape(), BOUNDS_RULES[op])
    return result


def _trilu(step: Step) -> Facts:
    facts, shape = step.operand(), step.shape()
    (offset,) = step.entries(1) or [0]
    kept = Facts(bounds=Bounds(0, 1))
    if isinstance(offset, int):
        on_diagonal = offset <= 0 if step.attribute("upper", 1) else offset >= 0
        diagonal = frozenset({Place(len(shape) - 2), Place(len(shape) - 1)})
        kept = replace(kept, real=exactly(on_diagonal), diagonal=diagonal)
    return combined([facts, kept], shape, BOUNDS_RULES["Mul"])


def _dropout(step: Step) -> Facts:
    training = step.given(2)
    return step.operand() if training is None or training.bounds == ZERO else step.operand().computed()


ELEMENTWISE_RULES: dict[str, Rule] = {
    **dict.fromkeys([*BOUNDS_RULES, *_OTHER_FUNCTIONS.split()], _elementwise),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "BatchNormalization"], lambda s: s.operand().computed()),
    "Identity": lambda step: step.operand(),
    "Dropout": _dropout,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Trilu": _trilu,
}
