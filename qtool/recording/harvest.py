"""Turning what the program's processes staged into one folder of feeds for each model."""

import itertools
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qtool.recording.hook.sampling import Candidate, SampleLimits, choose, varying_scalars
from qtool.recording.hook.staging import ModelSource, StagedModel, read_notes

# The first of these events that did not happen is why nothing was recorded.
_WHY_NOTHING = {
    "started": "no Python loaded the recorder. The command must start Python with the PYTHONPATH that it is given: "
    "not with -I, -E or -S, not frozen, and not through sudo, a container or a script that sets PYTHONPATH anew",
    "imported": "the program did not import onnxruntime. It may have ended early, use another runtime or a library "
    "with its own copy (onnxruntime-genai, sherpa-onnx), or run its models in a process that is given no PYTHONPATH",
    "opened": "the program imported onnxruntime, but opened no InferenceSession",
}
_UNATTACHED = "the recorder could not attach to the program's onnxruntime; it needs Python 3.7 or later"


@dataclass(frozen=True)
class RecordedModel:
    """`folder` holds `feeds` of the model's `runs`, in `size` bytes. They cover `kinds` branches and sizes of step."""

    model: Path
    folder: Path
    runs: int
    feeds: int
    kinds: int
    size: int


def _staged_models(staging: Path) -> list[StagedModel]:
    return [StagedModel(path.parent) for path in staging.glob("*/source.json")]


def _chosen(staged: StagedModel, limits: SampleLimits) -> list[Candidate]:
    """Return the sample of the feeds that all processes kept, and delete the other feeds."""
    candidates = staged.candidates()
    chosen = choose(candidates, limits, varying_scalars(candidates))
    names = {candidate.name for candidate in chosen}
    for candidate in candidates:
        if candidate.name not in names:
            staged.remove(candidate)
    return chosen


def prune(staging: Path, limits: SampleLimits) -> None:
    """Cut the staged feeds down to one sample. Each process keeps a whole one, so many could fill the disk."""
    for staged in _staged_models(staging):
        if len(list(staged.folder.glob("*.runs"))) > 1:
            _chosen(staged, limits)


def harvest(staging: Path, output: Path, limits: SampleLimits) -> tuple[list[RecordedModel], list[str]]:
    """Move the feeds into `output`. Return the models, in the order of their first feeds, and notes for the user."""
    notes, found = read_notes(staging), []
    staged_models = sorted(_staged_models(staging), key=lambda staged: (staged.source().path, staged.source().modified))
    for staged, name in zip(staged_models, _folder_names([staged.source() for staged in staged_models]), strict=True):
        source, chosen = staged.source(), sorted(_chosen(staged, limits), key=lambda candidate: candidate.time)
        notes += [f"{source.path or name}: {note}" for note in read_notes(staged.folder)]
        if not chosen:
            continue
        folder = _claim_folder(output, name, with_model=not source.path)
        if folder.name != name:
            notes.append(f"{output / name} is taken and was left as it is; the new feeds are in {folder}")
        model = Path(source.path) if source.path else folder.with_name(f"{folder.name}.onnx")
        if not source.path and staged.copy.exists():
            staged.copy.rename(model)
        elif not _is_unchanged(source):
            notes.append(f"{model} is gone or has changed since the program opened it; quantize the model that it was")
        found.append((chosen[0].time, _move_feeds(staged, chosen, model, folder)))
    if (staging / "unattached").exists():
        notes.append(_UNATTACHED)
    if not found:
        why = "no feed could be saved, for the reasons above" if notes else why_nothing_ran(staging)
        notes.append(f"nothing was recorded: {why}")
    return [model for _, model in sorted(found, key=lambda pair: pair[0])], notes


def take_feeds(staged: StagedModel, limits: SampleLimits, folder: Path) -> int:
    """Move one model's feeds into a new folder, and return how many there are."""
    folder.mkdir()
    chosen = sorted(_chosen(staged, limits), key=lambda candidate: candidate.time)
    return _move_feeds(staged, chosen, Path(), folder).feeds


def _folder_names(sources: Sequence[ModelSource]) -> Iterator[str]:
    """Yield a folder name for each model: its stem, then its parent folder and a number if those are needed."""
    stems = [Path(source.path).stem.lstrip(".") or f"model-{source.key[:8]}" for source in sources]
    shared, taken = Counter(stem.casefold() for stem in stems), set()
    for source, stem in zip(sources, stems, strict=True):
        base = f"{stem}-{Path(os.path.normpath(source.path)).parent.name}" if shared[stem.casefold()] > 1 else stem
        name = next(name for name in _numbered(base) if name.casefold() not in taken)
        taken.add(name.casefold())
        yield name


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _claim_folder(output: Path, name: str, *, with_model: bool) -> Path:
    """Return a new or empty folder, so that nothing of the user's is replaced or mixed with the feeds."""
    for free in _numbered(name):
        folder = output / free
        if with_model and os.path.lexists(output / f"{free}.onnx"):
            continue
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            return folder
    raise AssertionError("the numbers have no end")


def _is_unchanged(source: ModelSource) -> bool:
    try:
        return Path(source.path).stat().st_mtime_ns == source.modified
    except OSError:
        return False


def _move_feeds(staged: StagedModel, chosen: Sequence[Candidate], model: Path, folder: Path) -> RecordedModel:
    files: list[Path] = []
    for candidate in chosen:
        with suppress(FileNotFoundError):  # a process that outlives the program may have dropped it
            archive = _archive(staged.array_files(candidate), staged.folder / "feed.npz")
            files.append(archive.rename(folder / f"{len(files):04d}.npz"))
        staged.remove(candidate)
    varying = varying_scalars(chosen)
    kinds = {(candidate.traits.branch(varying), candidate.traits.sizes) for candidate in chosen}
    size = sum(file.stat().st_size for file in files)
    return RecordedModel(model, folder, max(staged.runs(), len(files)), len(files), len(kinds), size)


def _archive(arrays: Mapping[str, Path], path: Path) -> Path:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            # A ZipInfo of our own has a fixed date, so equal feeds are equal files.
            with array.open("rb") as file, archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                shutil.copyfileobj(file, entry)
    return path


def why_nothing_ran(staging: Path) -> str:
    if (staging / "unattached").exists():
        return _UNATTACHED
    missing = (reason for event, reason in _WHY_NOTHING.items() if not (staging / event).exists())
    return next(missing, "the program opened a session, but no run of it succeeded")
