"""Printed text as lines, words and numbers."""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import dataclass

_AMOUNT = r"\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?!\d)|(?<!\w)[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"  # or a time of day
_HASH = r"\b(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|0x[\da-f]+|(?=\d*[a-f])[\da-f]{8,})\b"
_NAME = r"(?<![^\W\d])[^\W\d]+\d+(?!\d|:\d\d(?:\D|$))"  # such as img7
# Hashes and such names can vary as numbers do, but no tolerance applies to them.
_NUMBER = re.compile(f"({_HASH}|{_AMOUNT}|{_NAME})", re.IGNORECASE)
_IS_AMOUNT = re.compile(_AMOUNT).fullmatch
_PIECE = re.compile(rf"(?:{_AMOUNT})(?!\w)|\w+|\S")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_SLACK = 1e-9  # so that 0.30 and 0.29 lie within 0.01


def as_shown(text: str) -> str:
    """Return what stays on a terminal: no colours, and only the last state of a line that is redrawn."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _COLOUR.sub("", text).split("\n"))


def lines_of(text: str) -> list[str]:
    """Return the lines that hold anything, with one space between words. Empty ones would agree for free."""
    return [line for raw in as_shown(text).splitlines() if (line := " ".join(raw.split()))]


def pieces_of(text: str) -> list[str]:
    """Return the numbers, words and signs."""
    return _PIECE.findall(text)


@dataclass(frozen=True)
class Parsed:
    """A line or a word: its numbers as they were printed, and its `frame`, which is the text around them."""

    frame: tuple[str, ...]
    numbers: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> Parsed:
        parts = _NUMBER.split(text)
        # Tables pad their numbers, so the spaces beside one change with its sign and size.
        return cls(tuple(part.strip() for part in parts[::2]), tuple(parts[1::2]))

    def fits(self, other: Parsed, tolerance: float | None, free: frozenset[int]) -> bool:
        """Return whether the two are equal but for the tolerance, and for the numbers at the `free` places."""
        pairs = enumerate(zip(self.numbers, other.numbers, strict=False))
        return self.frame == other.frame and all(at in free or are_close(*pair, tolerance) for at, pair in pairs)


def with_numbers_hidden(text: str, places: frozenset[int]) -> str:
    return "".join("*" if at % 2 and at // 2 in places else part for at, part in enumerate(_NUMBER.split(text)))


def value_of(number: str) -> float:
    """Return a number's value, or that of a time of day in its last unit. A name gets one that is far from others."""
    if not _IS_AMOUNT(number):
        return 1e12 * zlib.crc32(number.encode())
    if ":" not in number:
        return float(number)
    return sum(float(part) * 60**power for power, part in enumerate(reversed(number.replace(",", ".").split(":"))))


def are_close(first: str, second: str, tolerance: float | None) -> bool:
    if first == second or tolerance is None or not (_IS_AMOUNT(first) and _IS_AMOUNT(second)):
        return first == second
    return math.isclose(value_of(first), value_of(second), rel_tol=0, abs_tol=tolerance * (1 + _SLACK))
