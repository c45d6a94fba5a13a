"""Loading a config for a verb."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from qtool.config.read import read_config
from qtool.config.schema import Config
from qtool.config.validation import between, check_table, one_of
from qtool.formats.registry import LAYER_FORMATS
from qtool.metrics.goals import AGREEMENT, DIVERGENCE, SQNR
from qtool.metrics.kinds import KINDS
from qtool.passes.pipeline import REWRITE_NAMES, RUNTIME_ONLY

# The settings whose words belong to folders that `config` may not import.
_Kind = Annotated[str, one_of(*KINDS)]
_DefaultGoal = Annotated[str, one_of(SQNR.key, AGREEMENT.key, DIVERGENCE.key)]
_NARROWED = {
    "skip": tuple[Annotated[str, one_of(*REWRITE_NAMES)], ...],
    "output_kinds": Mapping[str, _Kind],
    "kind_goals": Mapping[_Kind, Mapping[_DefaultGoal, Annotated[float, between(-1000, 1000)]]],
}
_FORMAT = {"format": Annotated[str, one_of(*(known.name for known in LAYER_FORMATS))]}


def load_config(name: str | Path, exclude: Iterable[str] = (), min_sqnr: float | None = None, **flags: Any) -> Config:
    """As `read_config`, with every name in the config checked."""
    config = read_config(name, exclude, min_sqnr, narrowed=_NARROWED, **flags)
    for choice in (config.layers, *(override.choice for override in config.overrides)):
        if choice.format:
            check_table({"format": choice.format}, _FORMAT, name)
    if config.preset == "portable":  # a file's own `skip` replaces the preset's, and may be older than these rewrites
        return replace(config, skip=tuple(dict.fromkeys([*config.skip, *RUNTIME_ONLY])))
    return config
