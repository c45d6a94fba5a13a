"""Writing a run's decisions as a config that gives the same model without a search."""

import dataclasses
from typing import Any

import msgspec
import tomli_w

from qtool.config.read import read_config
from qtool.config.schema import FORMAT_VERSION, Choices, Config, Rule, Table, setting_fields

_HEADER = """\
# The decisions of one run of `qtool quantize`. With the same model and data, `--config` with this file gives the
# same bytes, unless a time limit cut the data short.
# Edit an override or delete it to change a layer; the last one that matches wins.
"""


def config_text(config: Config, choices: Choices) -> str:
    preset, usual = read_config(config.preset), choices.common.stated()
    settled = vars(dataclasses.replace(config, search_speed=False, search_fidelity=False))
    sections = {
        title: {key: settled[name] for key, name in names.items() if settled[name] not in (None, {})}
        for title, names in setting_fields().items()
    }
    top_level = {"version": FORMAT_VERSION, "extends": config.preset} | sections.pop("")
    sections["layers"] = usual
    sections["profile"] = _changed(*map(msgspec.structs.asdict, (config.profile, preset.profile)))
    sections["classes"] = _changed(config.classes, preset.classes)
    sections["rules"] = {
        op: {"path": rule.path} | _changed(vars(rule), vars(preset.rules.get(op, Rule())))
        for op, rule in _changed(config.rules, preset.rules).items()
    }
    parts = [_HEADER + tomli_w.dumps(top_level | {title: table for title, table in sections.items() if table})]
    for name, choice in choices.nodes.items():
        if own := _changed(choice.stated(), usual):
            # One at a time: tomli-w would write short ones as an inline array, to which no [[override]] can be added.
            parts.append("[[override]]\n" + tomli_w.dumps({"name": name} | own))
    return "\n".join(parts)


def _changed(table: Table, base: Table) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in base or base[key] != value}
