"""The folder of a Hugging Face export: its model, and the tokenizer and preprocessor that lie beside it."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qtool.data.items import log
from qtool.data.numbers import number_of
from qtool.errors import InputError, listed
from qtool.files import opened, read_text, refusing
from qtool.limits import MAX_SETTINGS_BYTES

_SUBFOLDER = "onnx"  # where a repository on the Hub keeps its exports
# For each kind of data: the files that may describe it, and keys that show that one does.
_PREPROCESSORS = {
    "images": {
        "preprocessor_config.json": {"image_processor_type", "image_processor", "image_mean", "size", "size_divisor"},
        "processor_config.json": {"image_processor"},
        "config.json": {"pretrained_cfg"},  # timm's
    },
    "audio": {
        "preprocessor_config.json": {"sampling_rate"},
        "processor_config.json": {"feature_extractor", "audio_processor"},
    },
}


class Settings(dict[str, Any]):
    """The content of the JSON file at `path`."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.path = path

    def numbers(
        self, key: str, default: Any, least: float = -1e300, most: float = 1e300, parts: Sequence[str] = ()
    ) -> tuple[float, ...]:
        """Return a key's number, list of numbers, or the `parts` of its object. Each must lie within the bounds."""
        value = default if self.get(key) is None else self[key]
        if not isinstance(value, list | tuple):
            value = [value.get(part) for part in parts] if isinstance(value, dict) else [value]
        numbers = tuple(number_of(str(item).strip()) for item in value)
        if not (numbers and all(least <= number <= most for number in numbers)):
            raise self.impossible(key)
        return numbers

    def impossible(self, key: str) -> InputError:
        return InputError(self.path, f"'{key}' cannot be {str(self.get(key))[:60]}", "correct it")


def find_model(path: Path) -> Path:
    """Return a folder's model.onnx, or its only .onnx file. Any other path is returned as it is."""
    for folder in filter(os.path.isdir, (path, path / _SUBFOLDER)):
        models = sorted(file for file in folder.glob("[!.]*.[oO][nN][nN][xX]") if not file.is_dir())
        obvious = [file for file in models if file.name == "model.onnx"] or models
        if len(obvious) > 1:
            fact = f"is a folder with several models ({listed(file.name for file in models)})"
            raise InputError(folder, fact, "give the path of one")
        if obvious:
            log.info("model: %s", obvious[0])
            return obvious[0]
    return path


def find_tokenizer(models: Sequence[Path]) -> Path | None:
    return next(_beside(models, "tokenizer.json"), None)


def settings_beside(files: Sequence[Path], name: str) -> Settings:
    """Return the content of the first file of this name beside the given ones, or no content if there is none."""
    path = next(_beside(files, name), None)
    try:
        return read_settings(path, name) if path else Settings(Path(name), {})
    except InputError:
        if name != "config.json":  # a file of so common a name may be anything
            raise
        return Settings(Path(name), {})


def find_preprocessor(models: Sequence[Path], kind: str) -> Path | None:
    for name, keys in _PREPROCESSORS[kind].items():
        for path in _beside(models, name):
            try:
                if keys & read_settings(path, name).keys():
                    return path
            except InputError:
                if name != "config.json":  # a file of so common a name may be anything
                    raise
    return None


def _beside(models: Sequence[Path], name: str) -> Iterator[Path]:
    """Yield the files of this name beside the models.

    Links are not followed, as a download cache keeps the files themselves under other names.
    """
    for model in models:
        folder = model.absolute().parent
        places = [model.parent, folder.parent] if folder.name == _SUBFOLDER else [model.parent]
        yield from filter(os.path.isfile, (place / name for place in places))


def read_settings(location: str | os.PathLike[str], usual_name: str, sections: Sequence[str] = ()) -> Settings:
    """Return a JSON file's content, or the first of `sections` that it has.

    If `location` is a folder, the file is the one of `usual_name` in it.
    """
    path = Path(location, usual_name) if os.path.isdir(location) else Path(location)  # noqa: PTH112 (never raises)
    with opened(path), refusing(path, "is not JSON", f"give the model's {usual_name}"):
        content = json.loads(read_text(path, MAX_SETTINGS_BYTES))
    if not isinstance(content, dict):
        raise InputError(path, "is not a JSON object", f"give the model's {usual_name}")
    return Settings(path, next((content[name] for name in sections if isinstance(content.get(name), dict)), content))
