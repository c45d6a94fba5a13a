"""Class labels for the samples of some feeds."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from qtool.data.decoding.delimited import Row, Table
from qtool.data.decoding.npy import open_arrays
from qtool.data.decoding.numbers import parse_number
from qtool.data.readers.tables import LABEL_NAMES
from qtool.errors import InputError
from qtool.feeds import Feeds

_FILE_COLUMNS = ("file", "filename", "file name", "path", "image", "name")
_CLASS_NUMBERS = "give each class as its position in the model's output, from 0"


def read_labels(path: str | os.PathLike[str], feeds: Feeds) -> np.ndarray:
    """One int64 label for each sample that the feeds give, in their order. The file covers all of the data."""
    path = Path(path)
    if path.suffix.lower() in (".npy", ".npz"):
        labels = _from_array(path)
    else:
        table = Table(path, (*LABEL_NAMES, *_FILE_COLUMNS))
        rows = list(table)
        labels = _from_rows(table, rows)
        if by_name := _match_files(table, rows, feeds):
            return labels[by_name]
    if len(labels) != feeds.sample_count:
        fact = f"holds {len(labels):,} labels, and {feeds.source} holds {feeds.sample_count:,} samples"
        raise InputError(path, fact, "give one label for each sample, in the same order")
    return labels[np.asarray(feeds.sample_order, np.int64)]


def _from_array(path: Path) -> np.ndarray:
    with open_arrays(path) as arrays:
        names = [name for name in arrays if len(arrays) == 1 or name.lower() in LABEL_NAMES]
        if len(names) != 1:
            raise InputError(path, f"does not show which array is the labels ({', '.join(arrays)})", "name it 'labels'")
        labels = arrays[names[0]][()]
    if labels.dtype.kind not in "biuf":
        raise InputError(path, "does not hold numbers", _CLASS_NUMBERS)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1).astype(np.int64)
    if (wrong := ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))).any():
        raise InputError(path, f"holds {labels[wrong][0]}, which is not a class number", _CLASS_NUMBERS)
    return labels.ravel().astype(np.int64)


def _from_rows(table: Table, rows: Sequence[Row]) -> np.ndarray:
    numeric = [column for column in table.columns if column in table.numeric]
    candidates = table.named(*LABEL_NAMES)[:1] or numeric or table.columns[-1:]
    if len(candidates) != 1:
        raise InputError(table.path, "does not show which column is the labels", "head that column 'label'")
    labels = []
    for line, cells in rows:
        cell = cells[candidates[0]]
        number = parse_number(cell.replace(",", "."), "point")
        if number is None or not 0 <= number < 2**31 or number % 1:
            raise InputError(f"{table.path}, line {line}", f"'{cell[:40]}' is not a class number", _CLASS_NUMBERS)
        labels.append(int(number))
    return np.array(labels, np.int64)


def _match_files(table: Table, rows: Sequence[Row], feeds: Feeds) -> list[int]:
    """The row of each sample, if the rows name files. A name may leave out folders and the extension."""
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
