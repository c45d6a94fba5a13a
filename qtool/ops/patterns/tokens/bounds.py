"""Interval arithmetic, which shows what a mask's two values have become by the time that they meet a softmax."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

_ABSORBING = 1e30  # adding an activation to this changes no bit
_UNDERFLOW = 104  # exp(-104) is 0 in float32


@dataclass(frozen=True)
class Bounds:
    """The least and the greatest value. `assumed` bounds only say that a value is small beside a mask's."""

    low: float
    high: float
    assumed: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high and not self.assumed

    @property
    def certain(self) -> "Bounds":
        return ANY if self.assumed else self

    def __or__(self, other: "Bounds") -> "Bounds":
        return Bounds(min(self.low, other.low), max(self.high, other.high), self.assumed or other.assumed)


def exactly(number: float) -> Bounds:
    return Bounds(number, number)


ZERO, ONE, FLAG, ANY = exactly(0), exactly(1), Bounds(0, 1), Bounds(-math.inf, math.inf)
ACTIVATION = Bounds(-1000, 1000, assumed=True)


def vanishes_beside(score: float, other: float) -> bool:
    """Return whether a softmax gives exactly 0 to `score`, if `other` is among the scores."""
    return score < other - _UNDERFLOW


def truth(a: Bounds) -> Bounds:
    a = a.certain
    return ZERO if a == ZERO else ONE if a.low > 0 or a.high < 0 else FLAG


def truncated(a: Bounds) -> Bounds:
    return _rising(lambda x: math.trunc(x) if math.isfinite(x) else x)(a)


def _corners(function: Callable[[float, float], float], a: Bounds, b: Bounds) -> Bounds:
    values = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return ANY if any(map(math.isnan, values)) else Bounds(min(values), max(values), a.assumed or b.assumed)


def _rising(function: Callable[[float], float]) -> Callable[[Bounds], Bounds]:
    return lambda a: Bounds(function(a.low), function(a.high), a.assumed)


def _add(a: Bounds, b: Bounds) -> Bounds:
    total = _corners(lambda x, y: x + y, a, b)
    return exactly(total.low) if total.low == total.high and abs(total.low) > _ABSORBING else total


def _multiply(a: Bounds, b: Bounds) -> Bounds:
    return ZERO if ZERO in (a, b) else _corners(lambda x, y: x * y if x and y else 0, a, b)


def _negate(a: Bounds) -> Bounds:
    return Bounds(-a.high, -a.low, a.assumed)


def _divide(a: Bounds, b: Bounds) -> Bounds:
    if a == ZERO:
        return ZERO
    return _corners(lambda x, y: x / y, a, b) if truth(b) == ONE else ACTIVATION


def _less(a: Bounds, b: Bounds) -> Bounds:
    a, b = a.certain, b.certain
    return ONE if a.high < b.low else ZERO if a.low >= b.high else FLAG


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return ONE if a.is_fixed and a == b else ZERO if ONE in (_less(a, b), _less(b, a)) else FLAG


def _not(a: Bounds) -> Bounds:
    return _add(ONE, _negate(truth(a)))


def _least(*operands: Bounds) -> Bounds:
    return functools.reduce(functools.partial(_corners, min), operands)


def _greatest(*operands: Bounds) -> Bounds:
    return functools.reduce(functools.partial(_corners, max), operands)


def _where(test: Bounds, a: Bounds, b: Bounds) -> Bounds:
    return {ONE: a, ZERO: b}.get(truth(test), a | b)


BOUNDS_RULES: dict[str, Callable[..., Bounds]] = {
    "Add": _add,
    "Sum": lambda *operands: functools.reduce(_add, operands),
    "Sub": lambda a, b: _add(a, _negate(b)),
    "Mul": _multiply,
    "Div": _divide,
    "Neg": _negate,
    "Abs": lambda a: _greatest(a, _negate(a), ZERO),
    "Min": _least,
    "Max": _greatest,
    "Relu": lambda a: _greatest(a, ZERO),
    "Sqrt": _rising(lambda x: math.sqrt(max(x, 0))),
    "Log": lambda a: ACTIVATION if a.assumed else _rising(lambda x: math.log(x) if x > 0 else -math.inf)(a),
    "Not": _not,
    "And": lambda a, b: _least(truth(a), truth(b)),
    "Or": lambda a, b: _greatest(truth(a), truth(b)),
    "Xor": lambda a, b: _not(_equal(a, b)),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _not(_less(b, a)),
    "GreaterOrEqual": lambda a, b: _not(_less(a, b)),
    "Where": _where,
}
