"""The target of a run: the one that the config names, else the environment's, else this CPU's class."""

import os
from pathlib import Path
from typing import NamedTuple

from qtool.config.read import target_names
from qtool.config.schema import AUTO, Config
from qtool.targets.detect import is_near, nearest_class, possible_classes
from qtool.targets.local import kept_prices, measure_and_keep
from qtool.targets.target import Target, load_target

TARGET_VARIABLE = "QTOOL_TARGET"


class ChosenTarget(NamedTuple):
    """A run's target. `source` is a class's name or a file's path, and empty if the run uses no prices.

    `is_auto` says that qtool chose it for this machine, whose timings may then correct it.
    """

    prices: Target
    source: str
    is_auto: bool = False

    @property
    def is_at_hand(self) -> bool:
        """Whether a timing on this machine says anything about the target."""
        return self.is_auto or not self.source or is_near(self.prices)

    @property
    def name(self) -> str | None:
        return self.prices.name if self.source else None

    @property
    def files(self) -> tuple[Path, ...]:
        return () if self.source in ("", AUTO, *target_names()) else (Path(self.source),)

    def as_setting(self, folder: Path) -> str | None:
        """Return the `target` setting with which a config in this folder gets the same target."""
        if self.is_auto and self.files:
            return AUTO  # the cache is no place to point to
        if not self.files:
            return self.source or None
        file, folder = self.files[0].resolve(), folder.resolve()
        return f"./{Path(os.path.relpath(file, folder)).as_posix()}" if file.anchor == folder.anchor else str(file)


def choose_target(config: Config, *, timed: bool) -> ChosenTarget:
    """Return the run's target. This CPU is not timed for a run that uses no prices."""
    source = config.target or os.environ.get(TARGET_VARIABLE) or AUTO
    if source != AUTO:
        return ChosenTarget(load_target(source, "target" if config.target else TARGET_VARIABLE), source)
    if not (config.search_speed or config.search_fidelity or timed):
        return ChosenTarget(possible_classes()[0], "")
    if kept := kept_prices():
        return ChosenTarget(*kept, is_auto=True)
    found = nearest_class()
    return ChosenTarget(*((found, found.name) if is_near(found) else measure_and_keep()), is_auto=True)
