"""What `quantize` and `inspect` share when they are given a command, or several models."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from qtool.config.schema import Config
from qtool.data.options import DataOptions, flag_of
from qtool.data.source import Data
from qtool.errors import InputError, Refuse, listed, refuse
from qtool.programs.criteria import refuse_without_command
from qtool.programs.folder import ModelFolder
from qtool.recording.command import Command, words_of
from qtool.recording.hook.sampling import DEFAULT_LIMITS, SampleLimits


def command_words(
    command: Command | None, config: Config, data: Data | None, options: DataOptions | None, *, calibrated: bool = False
) -> list[str]:
    """Return the words of the command, if there is one. Refuse the flags that do not go with that."""
    options = options or DataOptions()
    if command is None:
        refuse_without_command(config)
        if data is None:
            options.refuse_without_data()
        return []
    given = {"--data": data is not None, "--calibration": calibrated, "--labels": config.labels is not None}
    given |= dict.fromkeys(map(flag_of, replace(options, max_feeds=None).given()), True)
    if flag := next((flag for flag, is_given in given.items() if is_given), None):
        raise InputError(flag, "does not go with a command, whose program gives the data", "drop one of them")
    return words_of(command)


def sample_limits(options: DataOptions | None) -> SampleLimits:
    return SampleLimits(options.max_feeds) if options and options.max_feeds else DEFAULT_LIMITS


def data_of_models(folder: ModelFolder, data: Data | None) -> tuple[dict[Path, Data | None], list[str]]:
    """Return the data of each model that has any, and warnings. Without data, every model is returned."""
    if data is None:
        return dict.fromkeys(folder.models), []
    root = Path(data).expanduser() if isinstance(data, str | Path) and data else None
    if root and (recorded := folder.recorded_feeds(root)):
        spare = sorted({feed.parent.name for feed in root.glob("*/0000.npz")} - {f.name for f in recorded.values()})
        notes = [f"{root} also holds {listed(spare)}, and {folder.root} has no model of such a name"] * bool(spare)
        return dict(recorded), notes
    if len(folder.models) > 1:
        raise folder.refusal_of_several(
            "give the path of one, or --data with a folder that `qtool record` wrote, or add `-- COMMAND`"
        )
    return {folder.models[0]: data}, []


def refuse_for_several(models: Collection[Path], flags: Mapping[str, object]) -> None:
    if len(models) > 1 and (flag := next((flag for flag, value in flags.items() if value), None)):
        fact = f"applies to one model, and there are {len(models)} ({listed(model.name for model in models)})"
        raise InputError(flag, fact, "drop it, or give the path of one")


class SharedSettings:
    """A pattern, a kind or a goal may suit only some of the models. It is refused once it has suited none."""

    def __init__(self, count: int) -> None:
        self._count, self._unsuited = count, defaultdict[str, set[Path]](set)

    def unused_in(self, model: Path) -> Refuse:
        def note(error: InputError) -> None:
            self._unsuited[error.subject].add(model)
            if len(self._unsuited[error.subject]) == self._count:
                raise error

        return note if self._count > 1 else refuse
