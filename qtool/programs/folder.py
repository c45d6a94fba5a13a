"""A folder of models as a program loads it: which files are models, and which are their data or other files."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from qtool.errors import InputError, listed
from qtool.files import refusing
from qtool.graph.load import load_model

_NOT_CONTENT = {".git", ".cache", "__pycache__"}


def is_model_name(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".")


class ModelFolder:
    """`files`, `models` and `empty_folders` are relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        with refusing(root, "cannot be read", "check its permissions", OSError):
            paths = sorted(_leaves_of(root, ()))
        self.files = [path.relative_to(root) for path in paths if path.is_file()]
        self.empty_folders = [path.relative_to(root) for path in paths if path.is_dir()]
        self.models = [file for file in self.files if is_model_name(file)]
        if not self.models:
            raise InputError(root, "is a folder that holds no .onnx file", "give the folder of an ONNX export")
        self._own_files: dict[Path, list[Path]] = {}

    def files_of(self, model: Path) -> list[Path]:
        """Return the model's file and its external data. A damaged model is taken to have none."""
        if model not in self._own_files:
            data: set[str] = set()
            with suppress(InputError):
                data = {os.path.realpath(file) for file in load_model(self.root / model).files[1:]}
            self._own_files[model] = [model, *(f for f in self.files if os.path.realpath(self.root / f) in data)]
        return self._own_files[model]

    def size_of(self, model: Path) -> int:
        return sum((self.root / file).stat().st_size for file in self.files_of(model))

    def other_files(self, copied: Collection[Path]) -> list[Path]:
        """Return what a new folder needs beside its new models: the `copied` models, and all that is no model's."""
        owned = {file for model in self.models for file in self.files_of(model)}
        return sorted({*self.files} - owned | {file for model in copied for file in self.files_of(model)})

    def recorded_feeds(self, data: Path) -> dict[Path, Path]:
        """Return each model's feeds in a folder that `record` wrote. It is empty for any other data."""
        found: dict[Path, Path] = {}
        for model in self.models:
            names = f"{model.stem}-{(self.root / model).absolute().parent.name}", model.stem
            if feeds := next((data / name for name in names if any((data / name).glob("[0-9]*.npz"))), None):
                if twin := next((other for other, taken in found.items() if taken == feeds), None):
                    fact = f"could hold the feeds of {twin} or of {model}"
                    raise InputError(feeds, fact, f"add the model's folder to its name, as in {names[0]}")
                found[model] = feeds
        return found

    def counterparts(self, other: "ModelFolder") -> dict[Path, Path]:
        """Return, for each of these models, the other folder's: of the same name, or of that name with an ending."""
        if len(self.models) == len(other.models) == 1:
            return {self.models[0]: other.models[0]}
        renamed: dict[Path, list[Path]] = {}
        for model in (model for model in other.models if model not in self.models):
            stems = [own for own in self.models if own.parent == model.parent and model.stem.startswith(own.stem)]
            if stems:
                renamed.setdefault(max(stems, key=lambda own: len(own.stem)), []).append(model)
        only = {own: models[0] for own, models in renamed.items() if len(models) == 1}
        return only | {model: model for model in self.models if model in other.models}

    def refusal_of_several(self, remedy: str) -> InputError:
        return InputError(self.root, f"is a folder with several models ({listed(map(str, self.models))})", remedy)


def _leaves_of(folder: Path, above: Sequence[str]) -> Iterator[Path]:
    """Yield the files and the empty folders. Links are followed, since a download cache is made of them."""
    if (real := os.path.realpath(folder)) in above:
        return
    if not (paths := [*folder.iterdir()]):
        yield folder
    for path in paths:
        if path.is_dir() and path.name not in _NOT_CONTENT:
            yield from _leaves_of(path, (*above, real))
        elif path.is_file():
            yield path
