"""Numbers as spreadsheets write them: with either decimal mark, and with separators between thousands."""

import math
import re

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_SPELLINGS |= {code + 0xFEE0: chr(code) for code in b"0123456789+-.,"}  # the full-width forms
_ACCOUNTING_MINUS = re.compile(r"\((.+)\)|(.+)-")
_TRUTH = {"true": "1", "false": "0"}


def _pattern(mark: str, separators: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")


_PATTERNS = {"point": _pattern(".", ", '"), "comma": _pattern(",", ". '")}
_PLAIN = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "inf", "-inf", "infinity", "-infinity"})


def parse_number(cell: str, decimal: str) -> int | float | None:
    """Return the cell's number, if it is one with that decimal mark. Whole numbers keep all their digits."""
    text = _TRUTH.get(cell.lower()) or (cell if cell.isascii() else cell.translate(_SPELLINGS))
    if text.endswith((")", "-")) and (negative := _ACCOUNTING_MINUS.fullmatch(text)):
        text = f"-{negative[1] or negative[2]}"
    if not _PATTERNS[decimal].fullmatch(text):
        return None
    plain = text.translate(_PLAIN[decimal])
    return int(plain) if len(plain) < 19 and plain.lstrip("+-").isdigit() else float(plain)


def is_number(cell: str) -> bool:
    return parse_number(cell, "point") is not None or parse_number(cell, "comma") is not None


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def number_of(cell: str) -> float:
    """Return the cell's number with whichever decimal mark gives one, or NaN. This is for judging columns only."""
    readings = (parse_number(cell, decimal) for decimal in ("point", "comma"))
    return next((number for number in readings if number is not None), math.nan)
