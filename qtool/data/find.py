"""The first step: which reader a path is for, and which of a folder's files are the data."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from qtool.data.items import Reader, log
from qtool.data.readers import READERS
from qtool.data.request import CUSTOM_READER, Request
from qtool.errors import InputError, counted, nearest
from qtool.files import cause_of, read_head

_SYSTEM_FILES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
_UNSUPPORTED = {
    ".heic .heif .svg .dng .cr2 .nef .psd": "convert the images to JPEG or PNG",
    ".m4a .aac .wma": "convert the audio to WAV or FLAC",
    ".zip .tar .gz .tgz .bz2 .xz .7z .rar": "unpack it first",
    ".pkl .pickle .pt .pth .joblib": "qtool never loads a pickle, so save the arrays with np.savez",
    ".xlsx .xls .ods .feather .arrow": "save the table as CSV or Parquet",
}
_REMEDY_FOR = {suffix: remedy for suffixes, remedy in _UNSUPPORTED.items() for suffix in suffixes.split()}
_GENERAL_REMEDY = (
    f"give .npy or .npz arrays, images, sound, or .txt, .jsonl, .csv or .parquet files, or {CUSTOM_READER}"
)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|labels?|classes|vocab|merges)\.(txt|csv|tsv|npy)", re.IGNORECASE)


def find_data(root: Path, request: Request) -> tuple[Reader, list[Path]]:
    """Return the reader for a file or a folder, and the files that it is to read, in order."""
    try:
        root.stat()
    except FileNotFoundError:
        raise InputError(root, "does not exist", _similar_path(root)) from None
    except OSError as error:
        raise InputError(root, f"cannot be read ({cause_of(error)})", "check the path") from error
    return _reader_of_folder(root, request) if root.is_dir() else (_reader_of_file(root, request), [root])


def _similar_path(path: Path) -> str:
    try:
        return nearest(path.name, (sibling.name for sibling in path.parent.iterdir()), "check the path")
    except OSError:
        return "check the path"


def _reader_by_suffix(path: Path, request: Request) -> Reader | None:
    suffix = path.suffix.lower()
    return next((reader for reader in READERS if suffix in reader.suffixes and reader.claims(path, request)), None)


def _reader_of_file(path: Path, request: Request) -> Reader:
    if reader := _reader_by_suffix(path, request):
        return reader
    head = read_head(path, 16, "check the path and the file")
    if reader := next((reader for reader in READERS if head.startswith(reader.signatures)), None):
        return reader
    raise InputError(path, "is not in a format that qtool reads", _REMEDY_FOR.get(path.suffix.lower(), _GENERAL_REMEDY))


def _reader_of_folder(folder: Path, request: Request) -> tuple[Reader, list[Path]]:
    """Return the reader of the commonest format in a folder, and its files."""
    everything = _files_under(folder)
    if not everything:
        raise InputError(folder, "holds no data: it is empty", _GENERAL_REMEDY)
    input_names = {spec.name for spec in request.inputs}
    groups: dict[Reader, list[Path]] = {reader: [] for reader in READERS}
    for path in everything:
        is_stray = _NOT_DATA.fullmatch(path.name) and path.stem not in input_names
        if not is_stray and (reader := _reader_by_suffix(path, request)) and reader.is_data(path):
            groups[reader].append(path)
    unreadable = [path for path in everything if path.suffix.lower() in _REMEDY_FOR]
    found = [reader for reader in READERS if groups[reader]]
    if not found:
        suffix = Counter(path.suffix.lower() for path in unreadable or everything).most_common(1)[0][0]
        fact = f"holds no data that qtool reads, only files such as {(unreadable or everything)[0].name}"
        raise InputError(folder, fact, _REMEDY_FOR.get(suffix, _GENERAL_REMEDY))
    # Text beside images or arrays is their labels or captions, however many files there are, unless it has a tokenizer.
    candidates = [reader for reader in found if reader.may_be_labels == bool(request.options.tokenizer)] or found
    chosen = max(candidates, key=lambda reader: len(groups[reader]))
    if skipped := [*unreadable, *(path for reader in candidates if reader is not chosen for path in groups[reader])]:
        others = counted(len(skipped), "other file")
        log.warning("%s is read as %s; skipping %s, such as %s", folder, chosen.name, others, skipped[0].name)
    return chosen, groups[chosen]


def _natural_key(text: str) -> tuple[list[str | int], str]:
    """Return a key that sorts 2 before 10, and ignores letter case and how the file system stores accents."""
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", text).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def _files_under(folder: Path) -> list[Path]:
    """Return every file at any depth in natural order, except hidden files and those of file managers."""
    found: list[Path] = []
    visited = set()

    def refuse(error: OSError) -> None:
        raise InputError(error.filename, f"cannot be read ({cause_of(error)})", "check its permissions")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        unseen = (name for name in folders if os.path.realpath(Path(parent, name)) not in visited)
        folders[:] = sorted(filter(is_content, unseen))
        found.extend(Path(parent, name) for name in names if is_content(name))
    return sorted(found, key=lambda path: [_natural_key(part) for part in path.relative_to(folder).parts])


def is_content(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES
