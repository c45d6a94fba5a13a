"""The folder through which the program's processes hand their feeds to qtool.

All is on disk as soon as it is known, since a process may end without warning. No file is held open, and no two
processes write the same one. The staging folder holds the limits, the models to swap, an empty file for each event,
a KEY.opened file for each model that was opened, and a folder for each that ran:

    source.json, model.onnx   where the model came from; the model itself, if it was given as bytes
    NAME/, NAME.feed.json     a feed as one .npy file for each input, and its description once the feed is whole
    NAME.runs, NAME.time      as long in bytes as one process has run the model; the seconds that those runs took
    TEXT.note                 why something was not recorded; empty, so that a full disk can take it
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence
from urllib.parse import quote, unquote

from .sampling import Candidate, SampleLimits, Traits

if TYPE_CHECKING:
    import numpy as np

_SPARE_BYTES = 100 << 20  # the program may need the disk too
_NOTE_LENGTH = 240


class ModelSource(NamedTuple):
    """`key` is the same for all sessions of one model. `path` is empty for a model that was given as bytes."""

    key: str
    path: str = ""
    modified: int = 0


def source_of(model: str | os.PathLike[str] | bytes) -> ModelSource:
    if isinstance(model, bytes):
        return ModelSource(hashlib.sha256(model).hexdigest())
    path = Path(model).absolute()  # not resolved: a download cache links good names to hashes
    status = path.stat()
    identity = os.fsencode(f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
    return ModelSource(hashlib.sha256(identity).hexdigest(), str(path), status.st_mtime_ns)


def unique_name() -> str:
    return os.urandom(8).hex()


def write_limits(staging: Path, limits: SampleLimits) -> None:
    (staging / "limits.json").write_text(json.dumps(limits))


def read_limits(staging: Path) -> SampleLimits:
    return SampleLimits(*json.loads((staging / "limits.json").read_text()))


def write_swaps(staging: Path, swaps: Mapping[str, str]) -> None:
    """`swaps` has the file to open in a model's place, by the key of that model."""
    (staging / "swaps.json").write_text(json.dumps(swaps))


def read_swaps(staging: Path) -> dict[str, str] | None:
    """Return None if the program is only recorded, and its output is not read."""
    path = staging / "swaps.json"
    return json.loads(path.read_text()) if path.exists() else None


def note_opened(staging: Path, source: ModelSource) -> None:
    (staging / "opened").touch()
    _write_whole(staging / f"{source.key}.opened", json.dumps(source).encode())


def read_opened(staging: Path) -> list[ModelSource]:
    return sorted(ModelSource(*json.loads(path.read_text())) for path in staging.glob("*.opened"))


def leave_note(folder: Path, text: str) -> None:
    with suppress(OSError):
        (folder / (quote(text, " ',;()", errors="replace")[:_NOTE_LENGTH] + ".note")).touch()


def read_notes(folder: Path) -> list[str]:
    return sorted(unquote(path.stem) for path in folder.glob("*.note"))


class StagedModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.copy = folder / "model.onnx"

    def create(self, source: ModelSource) -> None:
        self.folder.mkdir(exist_ok=True)
        _write_whole(self.folder / "source.json", json.dumps(source).encode())

    def add_copy(self, content: bytes) -> None:
        if not self.copy.exists():
            self._check_room(len(content))
            _write_whole(self.copy, content)

    def source(self) -> ModelSource:
        return ModelSource(*json.loads((self.folder / "source.json").read_text()))

    def count_runs(self, process: str, runs: int) -> None:
        with (self.folder / f"{process}.runs").open("ab", buffering=0) as file:
            file.truncate(runs)

    def runs(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.runs"))

    def count_seconds(self, process: str, seconds: float) -> None:
        _write_whole(self.folder / f"{process}.time", repr(seconds).encode())

    def seconds(self) -> float:
        return sum(float(path.read_text()) for path in self.folder.glob("*.time"))

    def array_files(self, candidate: Candidate) -> dict[str, Path]:
        return {name: self.folder / candidate.name / f"{index}.npy" for index, name in enumerate(candidate.checksums)}

    def add(self, candidate: Candidate, arrays: Mapping[str, np.ndarray], kept: Sequence[Candidate]) -> None:
        import numpy as np

        self._check_room(candidate.size)
        (self.folder / candidate.name).mkdir()
        try:
            for name, path in self.array_files(candidate).items():
                if not self._link(candidate, name, path, kept):
                    np.save(path, arrays[name], allow_pickle=False)
            _write_whole(self.folder / f"{candidate.name}.feed.json", json.dumps(candidate).encode())
        except BaseException:
            self.remove(candidate)
            raise

    def _link(self, candidate: Candidate, name: str, path: Path, kept: Sequence[Candidate]) -> bool:
        """Hard-link an array that a kept feed has too, and return whether that worked.

        Most of a decoder's feed is its encoder's output, which is the same at every step.
        """
        twin = next((other for other in kept if other.checksums.get(name) == candidate.checksums[name]), None)
        if twin:
            with suppress(OSError):
                os.link(self.array_files(twin)[name], path)
                return True
        return False

    def remove(self, candidate: Candidate) -> None:
        with suppress(FileNotFoundError):
            (self.folder / f"{candidate.name}.feed.json").unlink()
        shutil.rmtree(self.folder / candidate.name, ignore_errors=True)

    def candidates(self) -> list[Candidate]:
        found = []
        for path in self.folder.glob("*.feed.json"):
            with suppress(FileNotFoundError):  # its process has just found a better one
                fields: list[Any] = json.loads(path.read_text())
                found.append(Candidate(fields[0], Traits(*fields[1]), *fields[2:]))
        return found

    def _check_room(self, size: int) -> None:
        disk = shutil.disk_usage(self.folder)
        if disk.total and disk.free - size < min(_SPARE_BYTES, disk.total // 20):
            raise OSError("the disk is nearly full")


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{unique_name()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with suppress(FileNotFoundError):
            partial.unlink()
