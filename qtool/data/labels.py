"""Class labels for the samples of some feeds."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from qtool.data.find import is_content
from qtool.data.items import log
from qtool.data.numbers import parse_number
from qtool.data.options import DataOptions
from qtool.data.readers.arrays.npy import open_arrays
from qtool.data.readers.tables import open_table
from qtool.data.readers.tables.columns import LABEL_NAMES, ColumnRoles
from qtool.data.readers.tables.table import Row, Table, name_key
from qtool.errors import InputError, counted, listed
from qtool.feeds import Feeds

_FROM_FOLDERS = "folders"
_FILE_COLUMNS = ("file", "filename", "file name", "path", "image", "name")
_ID_NAME = re.compile(
    r"(?!(class|label|category|target)_?(id|idx|index)$)(.*_|image|sample|row)?(ids?|idx|index|indices)"
)
_CLASS_NUMBERS = "give each class as its position in the model's output, from 0"
_HEAD_LABEL = "give a column of class numbers, and head it 'label'"


def read_labels(path: str | os.PathLike[str], feeds: Feeds) -> np.ndarray:
    """Return an int64 label for each sample that the feeds give, in their order. The file covers all of the data.

    The path "folders" takes them from the folders of the data.
    """
    path, order = Path(path), np.asarray(feeds.sample_order, np.int64)
    if str(path) == _FROM_FOLDERS and not path.is_file():
        return _from_folders(feeds, feeds.class_count)[order]
    by_name = []
    if path.suffix.lower() in (".npy", ".npz"):
        labels = _from_array(path)
    else:
        table = open_table(path, (*LABEL_NAMES, *_FILE_COLUMNS), DataOptions())
        rows = list(table)
        labels = _from_rows(table, rows, names_files=bool(feeds.sample_files))
        by_name = _match_files(table, rows, feeds)
    if not by_name and len(labels) != feeds.sample_count:
        fact = f"holds {len(labels):,} labels, and {feeds.source} holds {feeds.sample_count:,} samples"
        raise InputError(path, fact, "give one label for each sample, in the same order")
    _check_range(labels, feeds.class_count, path)
    return labels[by_name or order]


def _check_range(labels: np.ndarray, classes: int | None, source: object) -> None:
    """Refuse a label that the output cannot have: it would count as a wrong answer of both models."""
    if classes and labels.max(initial=0) >= classes:
        fact = f"holds the label {labels.max()}, and the model's output has the classes 0 to {classes - 1}"
        from_one = labels.min() > 0 and labels.max() == classes
        raise InputError(source, fact, "subtract 1 if the labels count from 1" if from_one else _CLASS_NUMBERS)


def _from_folders(feeds: Feeds, classes: int | None) -> np.ndarray:
    """Label each file by its folder. Folders are numbered in the order of their names, as in torchvision."""
    subject, root = f"--labels {_FROM_FOLDERS}", Path(os.path.expanduser(feeds.source))  # noqa: PTH111 (never raises)
    remedy = "give --data a folder with one folder of files for each class, or give a file of labels"
    if not (feeds.sample_files and root.is_dir()):
        raise InputError(subject, f"{feeds.source} is not a folder in which each sample is a file", remedy)
    names = sorted(entry.name for entry in root.iterdir() if entry.is_dir() and is_content(entry.name))
    if loose := next((file for file in feeds.sample_files if file.parent == root), None):
        raise InputError(subject, f"{loose} is in no class's folder", remedy)
    if len(names) < 2 or classes not in (None, len(names)):
        fact = f"{root} has {counted(len(names), 'folder')} ({listed(names)})"
        fact += f", and the model has {classes} classes" if classes else ""
        raise InputError(subject, fact, f"{remedy}; an empty folder keeps the place of a class without samples")
    numbers = {name: number for number, name in enumerate(names)}
    if all(map(str.isdecimal, names)) and (moved := next((name for name in names if int(name) != numbers[name]), None)):
        log.warning("%s sorts the names as text, so the folder '%s' is class %d", subject, moved, numbers[moved])
    log.info("labels: %s", listed((f"{name} is {number}" for name, number in numbers.items()), ""))
    return np.array([numbers[file.relative_to(root).parts[0]] for file in feeds.sample_files], np.int64)


def _from_array(path: Path) -> np.ndarray:
    with open_arrays(path) as arrays:
        names = [name for name in arrays if len(arrays) == 1 or name.lower() in LABEL_NAMES]
        if len(names) != 1:
            raise InputError(path, f"does not show which array is the labels ({listed(arrays)})", "name it 'labels'")
        if _ID_NAME.fullmatch(name_key(names[0])):
            raise InputError(path, f"holds only ids ('{names[0]}'), and no labels", "name the class numbers 'labels'")
        labels = arrays[names[0]][()]
    if labels.dtype.kind not in "biuf":
        raise InputError(path, "does not hold numbers", _CLASS_NUMBERS)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1).astype(np.int64)
    if (wrong := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        raise InputError(path, f"holds {labels[wrong][0]}, which is not a class number", _CLASS_NUMBERS)
    return labels.ravel().astype(np.int64)


def _label_column(table: Table, names_files: bool) -> int:
    roles = ColumnRoles(table)
    if named := table.named(*LABEL_NAMES):
        if roles.is_ambiguous(named[0]):
            fact = f"has a column '{table.name_of(named[0])}' that may be the labels or a feature"
            raise InputError(table.path, fact, _HEAD_LABEL)
        return named[0]
    numeric = [column for column in table.columns if column in table.numeric]
    ids = roles.unnamed | roles.indexes
    ids |= {column for column in numeric if _ID_NAME.fullmatch(name_key(table.heading(column)))}
    if len(table.columns) > 1 and not names_files and roles.counts_rows(table.columns[0]):
        ids.add(table.columns[0])
    candidates = [column for column in numeric if column not in ids]
    if numeric and not candidates:
        fact = f"has no numbers but the ids in column {listed(map(table.name_of, numeric))}"
        raise InputError(table.path, fact, _HEAD_LABEL)
    if len(candidates) > 1 or not table.columns:
        raise InputError(table.path, "does not show which column is the labels", "head that column 'label'")
    return (candidates or table.columns)[-1]


def _from_rows(table: Table, rows: Sequence[Row], *, names_files: bool) -> np.ndarray:
    column = _label_column(table, names_files)
    labels = []
    for row in rows:
        cell = row.cells[column]
        number = parse_number(cell.replace(",", "."), "point")
        if number is None or not 0 <= number < 2**31 or number % 1:
            raise InputError(table.where(row), f"'{cell[:40]}' is not a class number", _CLASS_NUMBERS)
        labels.append(int(number))
    return np.array(labels, np.int64)


def _match_files(table: Table, rows: Sequence[Row], feeds: Feeds) -> list[int]:
    """Return the row of each sample, if the rows name files. A name may leave out folders and the extension."""
    columns = table.named(*_FILE_COLUMNS) or [column for column in table.columns if column not in table.numeric]
    if not (columns and feeds.sample_files):
        return []
    rows_of: dict[tuple[str, ...], list[int]] = {}
    for index, row in enumerate(rows):
        rows_of.setdefault(_parts(row.cells[columns[0]]), []).append(index)
    matches = []
    for position in feeds.sample_order:
        file = feeds.sample_files[position].absolute()
        spellings = _parts(str(file)), _parts(str(file.with_suffix("")))
        endings = (parts[start:] for parts in spellings for start in range(len(parts)))
        found = next((rows_of[ending] for ending in endings if ending in rows_of), [])
        if len(found) != 1:
            fact = f"has {len(found) or 'no'} rows for {feeds.sample_files[position]}"
            raise InputError(table.path, fact, "give each file one row, with its folder if names repeat")
        matches.append(found[0])
    return matches


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts
