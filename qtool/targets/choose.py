"""The target of a run: the one that the config names, else the environment's, else this CPU's class."""

import os
from pathlib import Path
from typing import NamedTuple

from qtool.config.read import target_names
from qtool.config.schema import AUTO, Config
from qtool.targets.detect import nearest_class, possible_classes
from qtool.targets.target import Target, load_target

TARGET_VARIABLE = "QTOOL_TARGET"


class ChosenTarget(NamedTuple):
    """A run's target. `source` is a class's name or a file's path, and empty if the run uses no prices."""

    prices: Target
    source: str

    @property
    def name(self) -> str | None:
        return self.prices.name if self.source else None

    @property
    def files(self) -> tuple[Path, ...]:
        return () if self.source in ("", *target_names()) else (Path(self.source),)

    def as_setting(self, folder: Path) -> str | None:
        """Return the `target` setting with which a config in this folder gets the same target."""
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
    return ChosenTarget(found := nearest_class(), found.name)
