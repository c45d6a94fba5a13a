"""Checking a config's tables against annotated types, and saying in words what a key takes."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints

import msgspec
from msgspec import inspect

from qtool.errors import InputError, nearest


def one_of(*words: str) -> msgspec.Meta:
    """Return the constraint that a string is one of these words."""
    pattern = rf"\A({'|'.join(map(re.escape, words))})\Z"
    return msgspec.Meta(pattern=pattern, description=" or ".join(f'"{word}"' for word in words), examples=list(words))


def between(low: float, high: float) -> msgspec.Meta:
    return msgspec.Meta(ge=low, le=high, description=f"a number from {low:g} to {high:g}")


@functools.cache
def field_types(schema: type) -> Mapping[str, Any]:
    return get_type_hints(schema, include_extras=True)


def check_table(table: Mapping[str, Any], types: Mapping[str, Any], subject: object, where: str = "") -> dict[str, Any]:
    """Return the table with its lists as tuples. Raise InputError for an unknown key or a value of the wrong type."""
    for key, value in table.items():
        if key not in types:
            raise InputError(subject, f"unknown key '{key}'{where}", nearest(key, types))
        try:
            msgspec.convert(value, types[key])
        except msgspec.ValidationError as error:
            remedy = _remedy(value, inspect.type_info(types[key]))
            raise InputError(subject, f"'{key}'{where} is {str(value)[:60]!r}", remedy) from error
    # The values stay as they were written: a floor of 20 is not reported as 20.0.
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


_PLAIN_WORDING: dict[type, str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
}


def _remedy(value: Any, expected: inspect.Type) -> str:
    remedy, words = f"it must be {_wording(expected)}", list(_words(expected))
    given = value if isinstance(value, list) else value.values() if isinstance(value, dict) else [value]
    wrong = [word for word in given if word not in words]
    return nearest(wrong[0], words, remedy) if words and wrong and isinstance(wrong[0], str) else remedy


def _wording(expected: inspect.Type) -> str:
    match expected:
        case inspect.Metadata(inner, notes):
            return (notes or {}).get("description") or _wording(inner)
        case inspect.UnionType(options):
            return " or ".join(_wording(option) for option in options if not isinstance(option, inspect.NoneType))
        case inspect.CollectionType(entry):
            return f"a list in which each entry is {_wording(entry)}"
        case inspect.DictType(_, inspect.AnyType()):
            return "a table"
        case inspect.DictType(_, entry):
            return f"a table in which each value is {_wording(entry)}"
    return _PLAIN_WORDING[type(expected)]


def _words(expected: inspect.Type) -> Iterator[str]:
    match expected:
        case inspect.Metadata(_, notes):
            yield from (notes or {}).get("examples", ())
        case inspect.UnionType(options):
            for option in options:
                yield from _words(option)
        case inspect.CollectionType(entry) | inspect.DictType(_, entry):
            yield from _words(entry)
