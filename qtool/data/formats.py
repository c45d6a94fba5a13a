"""Telling which format a file or folder holds, and which of a folder's files are the data."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from qtool.data.discover import files_under, opened
from qtool.data.items import CUSTOM_READER, Request, counted, log
from qtool.errors import InputError, nearest
from qtool.files import cause_of

_SUFFIXES = {
    "ONNX tensors": ".pb",
    "arrays": ".npy .npz",
    "images": ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .ppm .pgm .pbm .pnm .tga",
    "audio": ".wav .wave",
    "lines": ".txt .text .csv .tsv .tab .dat .jsonl .ndjson",
}
_UNSUPPORTED = {
    ".heic .heif .svg .dng .cr2 .nef .psd": "convert the images to JPEG or PNG",
    ".mp3 .flac .ogg .opus .m4a .aac .aiff": "convert the audio to WAV",
    ".zip .tar .gz .tgz .bz2 .xz .7z .rar": "unpack it first",
    ".pkl .pickle .pt .pth .joblib": "qtool never loads a pickle, so save the arrays with np.savez",
    ".xlsx .xls .ods .parquet .feather .arrow": "save the table as CSV",
}
_KIND_OF = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_REMEDY_FOR = {suffix: remedy for suffixes, remedy in _UNSUPPORTED.items() for suffix in suffixes.split()}
_SIGNATURES = {b"\x93NUMPY": "arrays", b"\x89PNG": "images", b"\xff\xd8\xff": "images"}
_GENERAL_REMEDY = f"give .npy or .npz arrays, images, .wav, .txt, .jsonl or .csv files, or {CUSTOM_READER}"
_NOT_DATA = re.compile(r"(readme|licen[cs]e|labels?|classes|vocab|merges)\.(txt|csv|tsv|npy)", re.IGNORECASE)
_INPUT_TENSOR = re.compile(r"input_[0-9]+\.pb", re.IGNORECASE)


def find_data(root: Path, request: Request) -> tuple[str, list[Path]]:
    """The format, and its files in order."""
    try:
        root.stat()
    except FileNotFoundError:
        raise InputError(root, "does not exist", _similar_path(root)) from None
    except OSError as error:
        raise InputError(root, f"cannot be read ({cause_of(error)})", "check the path") from error
    kind, files = _in_folder(root, request) if root.is_dir() else (_of_file(root), [root])
    if kind == "lines":
        kind = "text" if _takes_text(files, request) else "tables"
    return kind, files


def _similar_path(path: Path) -> str:
    try:
        return nearest(path.name, (sibling.name for sibling in path.parent.iterdir()), "check the path")
    except OSError:
        return "check the path"


def _of_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if kind := "lines" if suffix == ".json" else _KIND_OF.get(suffix):
        return kind
    with opened(path) as file:
        head = file.read(8)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    raise InputError(path, "is not in a format that qtool reads", _REMEDY_FOR.get(suffix, _GENERAL_REMEDY))


def _in_folder(folder: Path, request: Request) -> tuple[str, list[Path]]:
    everything = files_under(folder)
    input_names = {spec.name for spec in request.inputs}
    groups: dict[str, list[Path]] = {kind: [] for kind in _SUFFIXES}
    for path in everything:
        kind = _KIND_OF.get(path.suffix.lower())
        is_stray = _NOT_DATA.fullmatch(path.name) and path.stem not in input_names
        if kind and not is_stray and (kind != "ONNX tensors" or _INPUT_TENSOR.fullmatch(path.name)):
            groups[kind].append(path)
    unreadable = [path for path in everything if path.suffix.lower() in _REMEDY_FOR]
    # Text beside images or arrays is their labels or captions, however many files there are.
    lines = groups.pop("lines")
    chosen = max(groups, key=lambda kind: len(groups[kind]))
    if lines and (request.options.tokenizer or not groups[chosen]):
        return "lines", lines
    if not groups[chosen]:
        if not everything:
            raise InputError(folder, "holds no data: it is empty", _GENERAL_REMEDY)
        suffix = Counter(path.suffix.lower() for path in unreadable or everything).most_common(1)[0][0]
        fact = f"holds no data that qtool reads, only files such as {(unreadable or everything)[0].name}"
        raise InputError(folder, fact, _REMEDY_FOR.get(suffix, _GENERAL_REMEDY))
    if skipped := [*unreadable, *(path for kind, paths in groups.items() if kind != chosen for path in paths)]:
        others = counted(len(skipped), "other file")
        log.warning("%s is read as %s; skipping %s, such as %s", folder, chosen, others, skipped[0].name)
    return chosen, groups[chosen]


def _takes_text(files: list[Path], request: Request) -> bool:
    wanted = request.wanted
    takes_tokens = any(spec.name in ("input_ids", "attention_mask") for spec in wanted)
    takes_strings = len(wanted) == 1 and wanted[0].dtype.kind == "O"
    is_json = files[0].suffix.lower() in (".json", ".jsonl", ".ndjson")
    return bool(request.options.tokenizer) or takes_tokens or takes_strings or is_json
