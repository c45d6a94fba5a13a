"""Reading a preset or a user's config file, with everything that it extends."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, structs

from qtool.config.schema import (
    AUTO,
    FAMILIES,
    FILL,
    FLOAT,
    FORMAT_VERSION,
    PROPAGATE,
    SHARE,
    Choice,
    Config,
    Override,
    Profile,
    Rule,
    Table,
    setting_fields,
)
from qtool.config.validation import check_table, field_types
from qtool.errors import InputError, nearest
from qtool.files import read_toml
from qtool.limits import MAX_NESTING
from qtool.ops.layer import TABLE
from qtool.ops.layers.experts import STACK
from qtool.ops.spec import OpSpec
from qtool.ops.table import SPECS
from qtool.runtime.probe import known_operators

PRESETS = ("default", "full", "portable", "dynamic", "int4")
PATTERN_KEYS = ("name", "op", "class")

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when installed from a wheel, beside it in a checkout.
CONFIG_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
TARGET_FOLDER = CONFIG_FOLDER / "targets"
_SETTINGS = setting_fields()
_STRUCTURE = {
    "version": Annotated[int, Meta(gt=0)],
    "extends": str,
    **dict.fromkeys(["layers", "classes", "rules", "profile", *filter(None, _SETTINGS)], Table),
    "override": Annotated[list[Table], Meta(description="written [[override]], with two brackets")],
}
_LAYER_KEYS = {
    name: kind
    for name, kind in field_types(Choice).items()
    if name not in ("path", "reason", "noise_percent", "cost_percent")
}
_BaseClass = Annotated[str, Meta(description='a base class, after a class name in quotes: "my_net.Memory" = "LSTM"')]

SettingTypes = Mapping[str, Any]


def read_config(
    name: str | Path,
    exclude: Iterable[str] = (),
    min_sqnr: float | None = None,
    *,
    narrowed: SettingTypes | None = None,
    **flags: Any,
) -> Config:
    """Return the config of a preset or a file. `flags` override it: they are settings by field name, or None.

    `narrowed` gives stricter types for the settings whose values only the layers above this one know.
    """
    types = {**field_types(Config), **(narrowed or {})}
    config = _read(name, Path(), (), types)
    _check_classes(config.classes, name)
    excluded = [Override({"name": p}, Choice(FLOAT, f"excluded by --exclude '{p}'"), "--exclude") for p in exclude]
    config = dataclasses.replace(config, overrides=(*config.overrides, *excluded))
    for key, value in {"min_sqnr": min_sqnr, **flags}.items():
        if value is not None:
            config = _with_settings(config, check_table({key: value}, types, "--" + key.replace("_", "-")))
    return config


@functools.cache
def target_names() -> tuple[str, ...]:
    """Return the names of the CPU classes that come with qtool."""
    return tuple(sorted(path.stem for path in TARGET_FOLDER.glob("*.toml")))


@functools.cache
def rule_table() -> Config:
    path, types = CONFIG_FOLDER / "rules.toml", field_types(Config)
    return _extend(Config("", {}, {}), _parse(path, types), path, types)


def _read(name: str | Path, folder: Path, chain: tuple[Path, ...], types: SettingTypes) -> Config:
    if isinstance(name, str) and name in PRESETS:
        path = CONFIG_FOLDER / f"{name}.toml"
        document = _parse(path, types)
        base = _read(document["extends"], folder, chain, types) if "extends" in document else rule_table()
        return dataclasses.replace(_extend(base, document, path, types), preset=name)
    path = folder / name
    if not _is_file(path):
        subject = f"{chain[-1]}: extends '{name}'" if chain else f"--config '{name}'"
        raise InputError(subject, "is neither a preset nor a file", nearest(str(name), PRESETS))
    if len(chain) > MAX_NESTING or any(path.samefile(earlier) for earlier in chain):
        raise InputError(path, "extends itself, or too long a chain", "let the last file extend a preset")
    document = _parse(path, types)
    base = _read(document.get("extends", "default"), path.parent, (*chain, path), types)
    config = _extend(base, document, path, types)
    return dataclasses.replace(config, files=(*config.files, path))


def _is_file(path: Path) -> bool:
    try:
        return path.exists() and not path.is_dir()
    except (OSError, ValueError):
        return False


def _parse(path: Path, types: SettingTypes) -> dict[str, Any]:
    document = read_toml(path, FORMAT_VERSION, "correct it there")
    return check_table(document, _STRUCTURE | {key: types[name] for key, name in _SETTINGS[""].items()}, path)


def _extend(base: Config, document: Table, path: Path, types: SettingTypes) -> Config:
    def section(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
        return check_table(document.get(name, {}), keys, path, f" in [{name}]")

    # A file that a config names lies beside it, as one that it extends does.
    words = {"labels": ("folders",), "metric": (), "target": (AUTO, *target_names())}
    beside = {key: path.parent / document[key] for key in words if key in document and document[key] not in words[key]}
    document = {**document, **{key: str(file.absolute()) for key, file in beside.items()}}
    for title, names in _SETTINGS.items():
        table = section(title, {key: types[name] for key, name in names.items()}) if title else document
        base = _with_settings(base, {name: table[key] for key, name in names.items() if key in table})
    # A file's own `skip` replaces the inherited list, wherever that stands.
    inherited = (
        structs.replace(base.profile, skip_rewrites=()) if "skip" in document.get("prepare", {}) else base.profile
    )
    rows = section("rules", dict.fromkeys([*known_operators(), *SPECS], Table))  # an old runtime lacks some
    overrides = [_override(table, path, number) for number, table in enumerate(document.get("override", ()), 1)]
    return dataclasses.replace(
        base,
        rules={**base.rules, **{op: _rule(base.rules.get(op), row, path, op) for op, row in rows.items()}},
        classes={**base.classes, **section("classes", dict.fromkeys(document.get("classes", {}), _BaseClass))},
        layers=Choice(**section("layers", _LAYER_KEYS)).over(base.layers),
        overrides=(*base.overrides, *overrides),
        profile=structs.replace(inherited, **section("profile", field_types(Profile))),
    )


def _with_settings(base: Config, settings: Table) -> Config:
    """Return the config with these settings. A table is merged into the old one, and any other value replaces it."""
    tables = {name: {**(getattr(base, name) or {}), **new} for name, new in settings.items() if isinstance(new, dict)}
    return dataclasses.replace(base, **{**settings, **tables})


def _rule(base: Rule | None, row: Table, path: Path, op: str) -> Rule:
    rule = dataclasses.replace(base or Rule(), **check_table(row, field_types(Rule), path, f" in [rules.{op}]"))
    if base is None and "path" not in row:
        raise InputError(path, f"the new row [rules.{op}] has no path", 'add one, such as path = "share"')
    if bool(rule.weights) != bool(rule.layout):
        raise InputError(path, f"[rules.{op}] has only one of 'weights' and 'layout'", "give both or neither")
    if rule.weights and rule.layout not in (TABLE, STACK) and rule.path in (PROPAGATE, SHARE, FILL):
        remedy = 'use "observe", "no-observer" or "float"'
        raise InputError(path, f"[rules.{op}] has weights, and cannot take the path '{rule.path}'", remedy)
    if rule.clamps and not SPECS.get(op, OpSpec()).clamps:
        raise InputError(path, f"[rules.{op}] has 'clamps', which only Relu and Clip can have", "leave it out")
    return rule


def _override(table: Table, path: Path, number: int) -> Override:
    where = f"[[override]] {number}"
    keys = check_table(table, {**field_types(Choice), **dict.fromkeys(PATTERN_KEYS, str)}, path, f" in {where}")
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
