"""Reading a preset or a user's config file, with everything that it extends."""

from __future__ import annotations

import dataclasses
import functools
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qtool.config.schema import (
    DECIBELS,
    FAMILIES,
    FILL,
    FLAG,
    FLOAT,
    FORMAT_VERSION,
    PROPAGATE,
    SHARE,
    TABLE,
    TEXT,
    Choice,
    Config,
    Kind,
    Override,
    Rule,
    kinds_of,
    list_of,
    one_of,
)
from qtool.errors import InputError, nearest
from qtool.files import read_text
from qtool.limits import MAX_CONFIG_BYTES, MAX_NESTING
from qtool.passes.pipeline import REWRITE_NAMES
from qtool.runtime.operators import known_operators

PRESETS = ("default", "full", "portable", "dynamic")
PATTERN_KEYS = ("name", "op", "class")

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when installed from a wheel, beside it in a checkout.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TOP_LEVEL = {
    "version": Kind("a whole number", lambda value: type(value) is int and value > 0),
    "extends": TEXT,
    "min_sqnr": DECIBELS,
    "prepare": TABLE,
    "search": TABLE,
    "layers": TABLE,
    "classes": TABLE,
    "rules": TABLE,
    "override": dataclasses.replace(list_of(TABLE), wording="written [[override]], with two brackets"),
}
_LAYER_KEYS = {name: kind for name, kind in kinds_of(Choice).items() if name not in ("path", "reason")}


def read_config(name: str | Path, exclude: Iterable[str] = (), min_sqnr: float | None = None) -> Config:
    """The preset or file of that name. Flags win over it."""
    config = _read(name, Path(), ())
    _check_classes(config.classes, name)
    excluded = [Override({"name": p}, Choice(FLOAT, f"excluded by --exclude '{p}'"), "--exclude") for p in exclude]
    config = dataclasses.replace(config, overrides=(*config.overrides, *excluded))
    if min_sqnr is None:
        return config
    _check({"min_sqnr": min_sqnr}, _TOP_LEVEL, "--min-sqnr", "")
    return dataclasses.replace(config, min_sqnr=min_sqnr)


@functools.cache
def rule_table() -> Config:
    path = _FOLDER / "rules.toml"
    return _extend(Config("", {}, {}), _parse(path), path)


def _read(name: str | Path, folder: Path, chain: tuple[Path, ...]) -> Config:
    if isinstance(name, str) and name in PRESETS:
        path = _FOLDER / f"{name}.toml"
        document = _parse(path)
        base = _read(document["extends"], folder, chain) if "extends" in document else rule_table()
        return dataclasses.replace(_extend(base, document, path), preset=name)
    path = folder / name
    if not _is_file(path):
        subject = f"{chain[-1]}: extends '{name}'" if chain else f"--config '{name}'"
        raise InputError(subject, "is neither a preset nor a file", nearest(str(name), PRESETS))
    if len(chain) > MAX_NESTING or any(path.samefile(earlier) for earlier in chain):
        raise InputError(path, "extends itself, or too long a chain", "let the last file extend a preset")
    document = _parse(path)
    config = _extend(_read(document.get("extends", "default"), path.parent, (*chain, path)), document, path)
    return dataclasses.replace(config, files=(*config.files, path))


def _is_file(path: Path) -> bool:
    try:
        return path.exists() and not path.is_dir()
    except (OSError, ValueError):
        return False


def _parse(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not valid TOML ({error})", "correct it there") from error
    if isinstance(version := document.get("version"), int) and version > FORMAT_VERSION:
        raise InputError(path, f"has format version {version}, and this qtool reads {FORMAT_VERSION}", "upgrade qtool")
    return _check(document, _TOP_LEVEL, path, "")


def _check(table: Mapping[str, Any], kinds: Mapping[str, Kind], path: object, where: str) -> dict[str, Any]:
    """The table with its lists frozen, if it has only known keys and fitting values."""
    for key, value in table.items():
        if key not in kinds:
            raise InputError(path, f"unknown key '{key}'{where}", nearest(key, kinds))
        kind = kinds[key]
        if not kind.accepts(value):
            remedy = f"it must be {kind.wording}"
            wrong = [word for word in (value if isinstance(value, list) else [value]) if word not in kind.words]
            if kind.words and wrong and isinstance(wrong[0], str):
                remedy = nearest(wrong[0], kind.words, remedy)
            raise InputError(path, f"'{key}'{where} is {str(value)[:60]!r}", remedy)
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


def _extend(base: Config, document: Mapping[str, Any], path: Path) -> Config:
    def section(name: str, kinds: Mapping[str, Kind]) -> dict[str, Any]:
        return _check(document.get(name, {}), kinds, path, f" in [{name}]")

    search = section("search", {"speed": FLAG, "fidelity": FLAG})
    quoted = dataclasses.replace(TEXT, wording='a base class, after a class name in quotes: "my_net.Memory" = "LSTM"')
    rows = section("rules", dict.fromkeys(known_operators(), TABLE))
    overrides = [_override(table, path, number) for number, table in enumerate(document.get("override", ()), 1)]
    return dataclasses.replace(
        base,
        rules={**base.rules, **{op: _rule(base.rules.get(op), row, path, op) for op, row in rows.items()}},
        classes={**base.classes, **section("classes", dict.fromkeys(document.get("classes", {}), quoted))},
        layers=Choice(**section("layers", _LAYER_KEYS)).over(base.layers),
        overrides=(*base.overrides, *overrides),
        skip=section("prepare", {"skip": list_of(one_of(*REWRITE_NAMES))}).get("skip", base.skip),
        search_speed=search.get("speed", base.search_speed),
        search_fidelity=search.get("fidelity", base.search_fidelity),
        min_sqnr=document.get("min_sqnr", base.min_sqnr),
    )


def _rule(base: Rule | None, row: Mapping[str, Any], path: Path, op: str) -> Rule:
    rule = dataclasses.replace(base or Rule(), **_check(row, kinds_of(Rule), path, f" in [rules.{op}]"))
    if base is None and "path" not in row:
        raise InputError(path, f"the new row [rules.{op}] has no path", 'add one, such as path = "share"')
    if bool(rule.weights) != bool(rule.layout):
        raise InputError(path, f"[rules.{op}] has only one of 'weights' and 'layout'", "give both or neither")
    if rule.weights and rule.layout != "table" and rule.path in (PROPAGATE, SHARE, FILL):
        remedy = 'use "observe", "no-observer" or "float"'
        raise InputError(path, f"[rules.{op}] has weights, and cannot take the path '{rule.path}'", remedy)
    if rule.clamps and op not in ("Relu", "Clip"):
        raise InputError(path, f"[rules.{op}] has 'clamps', which only Relu and Clip can have", "leave it out")
    return rule


def _override(table: Mapping[str, Any], path: Path, number: int) -> Override:
    where = f"[[override]] {number}"
    keys = _check(table, kinds_of(Choice) | dict.fromkeys(PATTERN_KEYS, TEXT), path, f" in {where}")
    patterns = {key: keys.pop(key) for key in PATTERN_KEYS if key in keys}
    if not patterns:
        raise InputError(path, f"{where} matches by nothing", "give it a name, an op or a class")
    if not keys:
        raise InputError(path, f"{where} changes nothing", 'give it a setting, such as path = "float"')
    if "path" in keys:
        keys.setdefault("reason", "set by the override for " + ", ".join(f"{k} '{v}'" for k, v in patterns.items()))
    return Override(patterns, Choice(**keys), f"{path}: {where}")


def _check_classes(classes: Mapping[str, str], subject: object) -> None:
    settled = set(FAMILIES)
    if redefined := settled.intersection(classes):
        raise InputError(subject, f"[classes] gives the family '{min(redefined)}' a base", "name your class in full")
    for name in classes:
        chain: dict[str, None] = {}
        while name not in settled:
            if name in chain:
                cycle = " -> ".join([*list(chain)[list(chain).index(name) :], name])
                raise InputError(subject, f"[classes] has a cycle: {cycle}", f"end it at {' or '.join(FAMILIES)}")
            if name not in classes:
                remedy = nearest(
                    name, {*classes, *FAMILIES} - set(chain), f"declare it, or use {' or '.join(FAMILIES)}"
                )
                raise InputError(subject, f"[classes] names the unknown base '{name}'", remedy)
            chain[name], name = None, classes[name]
        settled.update(chain)
