"""Matching a config's overrides and declared classes against a model."""

import logging
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir

from qtool.config.read import rule_table
from qtool.config.schema import AUTO, Choice, Choices, Config, Override
from qtool.errors import InputError, Refuse, nearest, refuse
from qtool.graph.modules import classes_of, former_names
from qtool.graph.query import name_of, op_of, top_graphs
from qtool.ops.patterns.trained import has_trained_weights
from qtool.ops.table import spec_of
from qtool.plan.families import lineage

logger = logging.getLogger(__name__)

_TRAINED: dict[str, Any] = {
    "ranges": "static",
    "per_row": False,
    "smoothing": 0,
    "rotation": False,
    "rounding": "nearest",
}


def user_choices(
    config: Config, model: ir.Model, original: ir.Model, families: Mapping[str, str], unused: Refuse = refuse
) -> Choices:
    """Return the config's choices for this model's nodes. `unused` gets the error for a pattern that matches none."""
    nodes = {name_of(node): node for node in model.graph.all_nodes()}

    def classes(node: ir.Node) -> list[str]:
        found = [base for name in classes_of(node) for base in lineage(name, config.classes)]
        return [*found, *(name.rpartition(".")[2] for name in found), *filter(None, [families.get(name_of(node))])]

    traits: dict[str, Callable[[ir.Node], list[str]]] = {
        "name": lambda node: [name_of(node), *former_names(node)],
        "op": lambda node: [op_of(node), *former_ops.get(name_of(node), ())],
        "class": classes,
    }
    former_ops = {name_of(node): [op_of(node)] for node in original.graph.all_nodes()}
    # What training settled is not left to the search.
    settled = Choice(**{key: value for key, value in _TRAINED.items() if getattr(config.layers, key) == AUTO})
    chosen = {name: settled for name, node in nodes.items() if has_trained_weights(node) and spec_of(node).layer}
    for override in config.overrides:
        exact = override.patterns.get("name")
        candidates = [nodes[exact]] if exact in nodes else nodes.values()
        matched = [
            name_of(node)
            for node in candidates
            if all(_matches(traits[key](node), pattern) for key, pattern in override.patterns.items())
        ]
        if not matched and _matches_original(override, original):
            logger.warning("%s matches only nodes that were folded away before quantizing", _subject(override))
        elif not matched:
            present = {key: {text for node in nodes.values() for text in traits[key](node)} for key in traits}
            unused(_no_match(override, present))
        chosen.update((name, override.choice.over(chosen.get(name, Choice()))) for name in matched)
    _warn_of_absent_classes(config, {name for node in nodes.values() for name in classes(node)})
    return Choices(config.layers, chosen)


def _matches(texts: list[str], pattern: str) -> bool:
    return any(text == pattern or fnmatchcase(text, pattern) for text in texts)


def _matches_original(override: Override, original: ir.Model) -> bool:
    def fits(node: ir.Node) -> bool:
        traits = {"name": [name_of(node)], "op": [op_of(node)], "class": []}
        return all(_matches(traits[key], pattern) for key, pattern in override.patterns.items())

    return any(fits(node) for graph in top_graphs(original) for node in graph.all_nodes())


def _subject(override: Override) -> str:
    return f"{override.origin} '{override.patterns['name']}'" if override.origin.startswith("-") else override.origin


def _no_match(override: Override, present: Mapping[str, set[str]]) -> InputError:
    for key, pattern in override.patterns.items():
        if not _matches(list(present[key]), pattern):
            choices = set(present[key])
            if key == "name" and "*" in pattern:
                choices |= {
                    name[: end + 1] + "*" for name in choices for end, c in enumerate(name) if c in "/." and end
                }
            remedy = nearest(pattern, choices, "`qtool inspect MODEL --nodes` lists the nodes")
            what = "" if override.origin.startswith("-") else f"{key} '{pattern}' "
            return InputError(_subject(override), f"{what}matches no node", remedy)
    return InputError(override.origin, "no node matches all of its patterns at once", "leave one of them out")


def _warn_of_absent_classes(config: Config, present: set[str]) -> None:
    """Warn of declared classes that the model lacks. That is no error, since one config may serve several models."""
    for name in sorted(set(config.classes) - set(rule_table().classes) - set(config.classes.values()) - present):
        hint = nearest(name, present, "check its module and spelling") if present else "its exporter recorded none"
        logger.warning("the model has no module of the declared class '%s'; %s", name, hint)
