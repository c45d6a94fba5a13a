"""Lengths of axes, as polynomials in the lengths that are known only at run time."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

Product = tuple[int, ...]  # the sorted numbers of the unknowns that are multiplied


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of unknowns, each with a whole factor. Arithmetic gives an int where no unknown is left."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: "Length") -> "Length":
        return _sum((*self.terms, *_terms(other)))

    def __mul__(self, other: "Length") -> "Length":
        return _sum((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in itertools.product(self.terms, _terms(other)))

    def __sub__(self, other: "Length") -> "Length":
        return self + other * -1

    def __rsub__(self, other: "Length") -> "Length":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Length = int | Polynomial


def _unknown(number: int) -> Polynomial:
    return Polynomial((((number,), 1),))


def _terms(length: Length) -> tuple[tuple[Product, int], ...]:
    return (((), length),) if isinstance(length, int) else length.terms


def _sum(terms: Iterable[tuple[Product, int]]) -> Length:
    factors: Counter[Product] = Counter()
    for unknowns, factor in terms:
        factors[unknowns] += factor
    left = tuple(sorted(term for term in factors.items() if term[1]))
    return Polynomial(left) if any(unknowns for unknowns, _ in left) else factors[()]


def product(lengths: Iterable[Length]) -> Length:
    return math.prod(lengths, start=1)  # type: ignore[arg-type]


def never_negative(length: Length) -> bool:
    return all(factor >= 0 for _, factor in _terms(length))


class Lengths:
    """Makes unknowns, and remembers which lengths must be equal for the model to run at all."""

    def __init__(self) -> None:
        self._numbers, self._of_inputs = itertools.count(), set[int]()
        self.solved: dict[int, Length] = {}

    def unknown(self, *, of_input: bool = False) -> Polynomial:
        number = next(self._numbers)
        if of_input:
            self._of_inputs.add(number)
        return _unknown(number)

    def follows_inputs(self, length: Length) -> bool:
        """Return whether a length varies, and does so with the shapes of the model's inputs alone."""
        numbers = {n for unknowns, _ in _terms(self.resolve(length)) for n in unknowns}
        return bool(numbers) and numbers <= self._of_inputs

    def resolve(self, length: Length) -> Length:
        if isinstance(length, int) or not any(n in self.solved for unknowns, _ in length.terms for n in unknowns):
            return length
        parts = (
            product(self.resolve(self.solved.get(n, _unknown(n))) for n in unknowns) * factor
            for unknowns, factor in length.terms
        )
        return _sum(term for part in parts for term in _terms(part))

    def same(self, a: Length, b: Length) -> bool:
        return a == b or self.resolve(a - b) == 0

    def equate(self, a: Length, b: Length) -> None:
        """Solve for the newest unknown that stands alone, if there is one."""
        terms = _terms(difference := self.resolve(a - b))
        uses = Counter(n for unknowns, _ in terms for n in unknowns)
        alone = [(p[0], factor) for p, factor in terms if len(p) == 1 and uses[p[0]] == 1 and abs(factor) == 1]
        if alone:
            number, sign = max(alone)
            self.solved[number] = _unknown(number) - difference * sign

    def quotient(self, whole: Length, part: Length) -> Length | None:
        """Return `whole / part`, or None unless it leaves no remainder at any length."""
        rest, part = self.resolve(whole), self.resolve(part)
        if part == 0:
            return None
        below, divisor = _leading(part)
        result: Length = 0
        while rest != 0:
            above, factor = _leading(rest)
            if factor % divisor or Counter(below) - Counter(above):
                return None
            term = _sum([(tuple(sorted((Counter(above) - Counter(below)).elements())), factor // divisor)])
            result, rest = result + term, rest - term * part
        return result


def _leading(length: Length) -> tuple[Product, int]:
    return max(_terms(length), key=lambda term: (len(term[0]), term[0][::-1]))
