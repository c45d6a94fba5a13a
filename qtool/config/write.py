"""Writing a run's decisions as a config that gives the same model without a search."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from qtool.config.read import read_config
from qtool.config.schema import FORMAT_VERSION, Choices, Config, Rule

_HEADER = """\
# The decisions of one run of `qtool quantize`. With the same model and data, `--config` with this file gives the
# same bytes. Edit an override or delete it to change a layer; the last one that matches wins.
"""


def config_text(config: Config, choices: Choices) -> str:
    preset = read_config(config.preset)
    usual = choices.common.stated()
    floor = {} if config.min_sqnr is None else {"min_sqnr": config.min_sqnr}
    parts = [
        _HEADER + _table("", {"version": FORMAT_VERSION, "extends": config.preset} | floor),
        _table("[prepare]", {"skip": config.skip}),
        _table("[search]", {"speed": False, "fidelity": False}),
        _table("[layers]", usual),
        _table("[classes]", _changed(config.classes, preset.classes)),
    ]
    for op, rule in _changed(config.rules, preset.rules).items():
        row = {"path": rule.path} | _changed(vars(rule), vars(preset.rules.get(op, Rule())))
        parts.append(_table(f"[rules.{_key(op)}]", row))
    for name, choice in choices.nodes.items():
        if own := _changed(choice.stated(), usual):
            parts.append(_table("[[override]]", {"name": name} | own))
    return "\n".join(part for part in parts if part)


def _changed(table: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in base or base[key] != value}


def _table(header: str, table: Mapping[str, Any]) -> str:
    lines = [f"{_key(key)} = {_value(value)}\n" for key, value in table.items()]
    return "".join([f"{header}\n" if header else "", *lines]) if lines else ""


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    # JSON's strings, numbers and booleans are TOML's too, but for the delete character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
