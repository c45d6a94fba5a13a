"""Loading a config, with the checks that need to know the formats, rewrites and kinds of output."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from qtool.config.read import read_config
from qtool.config.schema import Config, Profile, Table
from qtool.config.validation import between, check_table, one_of
from qtool.formats.registry import LAYER_FORMATS
from qtool.formats.static import STATIC
from qtool.metrics.goals import AGREEMENT, DIVERGENCE, NEIGHBOURS, SQNR
from qtool.metrics.kinds import KINDS
from qtool.passes.pipeline import REWRITE_NAMES, RUNTIME_ONLY
from qtool.runtime.probe import known_operators

# The settings whose words belong to folders that `config` may not import.
_Kind = Annotated[str, one_of(*KINDS)]
_DefaultGoal = Annotated[str, one_of(SQNR.key, AGREEMENT.key, NEIGHBOURS.key, DIVERGENCE.key)]
_NARROWED = {
    "skip": tuple[Annotated[str, one_of(*REWRITE_NAMES)], ...],
    "output_kinds": Mapping[str, _Kind],
    "kind_goals": Mapping[_Kind, Mapping[_DefaultGoal, Annotated[float, between(-1000, 1000)]]],
}
_FORMAT = {"format": Annotated[str, one_of(*dict.fromkeys(known.name for known in LAYER_FORMATS))]}
_OPTIONAL_FORMATS = {known.name: None for known in LAYER_FORMATS if known is not STATIC}  # the others fall back on it


def load_config(name: str | Path, exclude: Iterable[str] = (), min_sqnr: float | None = None, **flags: Any) -> Config:
    """Return what `read_config` does, once every name in the config has been checked."""
    config = read_config(name, exclude, min_sqnr, narrowed=_NARROWED, **flags)
    for choice in (config.layers, *(override.choice for override in config.overrides)):
        if choice.format:
            check_table({"format": choice.format}, _FORMAT, name)
    return with_profile(config, config.profile, name)


def with_profile(config: Config, profile: Profile, subject: object) -> Config:
    """Return the config, restricted to what this profile takes as well as its own. `subject` holds the profile."""
    lists = {
        "float_operators": tuple[Annotated[str, one_of(*config.rules)], ...],
        "skip_formats": tuple[Annotated[str, one_of(*_OPTIONAL_FORMATS)], ...],
        "skip_rewrites": _NARROWED["skip"],
        "plain_weights": tuple[Annotated[str, one_of(*(op for op, row in config.rules.items() if row.weights))], ...],
        "missing_operators": tuple[str, ...],
    }
    names = {key: list(getattr(profile, key)) for key in lists}
    check_table(names, lists, subject, " in [profile]")
    joined = {key: tuple(dict.fromkeys([*getattr(config.profile, key), *names[key]])) for key in lists}
    check_table(profile.stated_attributes, dict.fromkeys(known_operators(), Table), subject, " in stated_attributes")
    stated = {"stated_attributes": config.profile.stated_attributes | profile.stated_attributes}
    both = msgspec.structs.replace(config.profile, **msgspec.to_builtins(profile) | joined | stated)
    skip = [*config.skip, *both.skip_rewrites, *(RUNTIME_ONLY if both.standard_rewrites_only else ())]
    return replace(config, profile=both, skip=tuple(dict.fromkeys(skip)))
