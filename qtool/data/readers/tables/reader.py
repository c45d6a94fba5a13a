"""The rows of CSV, TSV and Parquet files as data, for models with one input for all columns or one input for each."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.items import Item, Items, Reader
from qtool.data.numbers import is_missing, parse_number
from qtool.data.readers.tables import TABLE_SUFFIXES, TEXT_SUFFIXES, open_table
from qtool.data.readers.tables.columns import LABEL_NAMES, assign_columns, is_unbatched_vector, sample_axes
from qtool.data.readers.tables.lines import at_positions
from qtool.data.readers.tables.table import Row
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, fits, show
from qtool.errors import InputError, counted, listed
from qtool.feeds import Feed, InputSpec


class _TableFile:
    """One table, with the columns of each input and the decimal mark."""

    def __init__(self, path: Path, request: Request) -> None:
        options = request.options
        names = [*options.columns, *(spec.name for spec in request.usable), *LABEL_NAMES]
        self.table = open_table(path, names, options)
        if row := self.table.ambiguous_header:
            fact = f"{listed(row.cells, '')} could be a header or a sample"
            raise InputError(self.table.where(row), fact, "pass --header yes or --header no, with --columns if need be")
        if not (self.table.numeric or self.table.vectors) and all(spec.dtype.kind != "O" for spec in request.usable):
            raise InputError(path, "has no rows of numbers", "check the file; text needs --tokenizer")
        self.columns = assign_columns(self.table, request)
        self.inputs = [spec for spec in request.usable if spec.name in self.columns]
        self.table.include([column for columns in self.columns.values() for column in columns])
        self.rows = sum(1 for _ in self.table)
        self.decimal = options.decimal or self._detect_decimal()

    def align_with(self, first: _TableFile) -> None:
        """Take the columns that the first file gave, wherever this file has them."""
        for name, columns in first.columns.items() if self.table.header and first.table.header else ():
            names = first.names_of(columns)
            if name in self.columns and names != self.names_of(self.columns[name]):
                whole = first.table.vector_of(columns)
                self.columns[name] = self.table.columns_for(whole.name) if whole else self.table.named(*names)
                self.table.include(self.columns[name])
                if not self.columns[name] or not (whole or len(set(self.columns[name])) == len(columns)):
                    fact = f"lacks some columns of {first.table.path.name} ({', '.join(names[:12])})"
                    raise InputError(self.table.path, fact, "give every file the same header")

    def names_of(self, columns: Sequence[int]) -> list[str]:
        vector = self.table.vector_of(columns)
        return [vector.name] if vector else [self.table.name_of(column) for column in columns]

    def _detect_decimal(self) -> str:
        chosen = (self.columns[spec.name] for spec in self.inputs if spec.dtype.kind != "O")
        numeric = [column for columns in chosen if not self.table.vector_of(columns) for column in columns]
        ambiguous = None
        for row in self.table if numeric else ():
            for cell in (row.cells[column] for column in numeric):
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if (point is None) != (comma is None):
                    return "point" if comma is None else "comma"
                if point != comma and ("," in cell or self.table.expects_decimal_comma):
                    ambiguous = ambiguous or (self.table.where(row), f"'{cell}' could be {point} or {comma}")
        if ambiguous:
            raise InputError(*ambiguous, "pass --decimal point or --decimal comma")
        return "point"

    def sample(self, rows: Sequence[Row]) -> Feed:
        """Return the inputs that these rows give. Empty cells leave an optional input out."""
        given = [spec for spec in self.inputs if not (spec.is_optional and self._is_empty(rows, spec))]
        return {spec.name: _shaped(self._values(rows, spec), spec) for spec in given or self.inputs}

    def _is_empty(self, rows: Sequence[Row], spec: InputSpec) -> bool:
        if vector := self.table.vector_of(columns := self.columns[spec.name]):
            return all(self.table.array(row, vector) is None for row in rows)
        return not any(row.cells[column] for row in rows for column in columns)

    def _values(self, rows: Sequence[Row], spec: InputSpec) -> np.ndarray:
        """Return an array whose first axis is the rows."""
        if vector := self.table.vector_of(self.columns[spec.name]):
            arrays: list[np.ndarray] = []
            for row in rows:
                array = self.table.array(row, vector)
                if array is None or not array.size or (arrays and array.shape != arrays[0].shape):
                    where = f"{self.table.where(row)}, column '{vector.name}'"
                    raise InputError(where, "is empty, or has lists of unequal lengths", "fill it, or remove the row")
                arrays.append(array)
            return np.array(arrays)
        if spec.dtype.kind == "O":
            return np.array([[row.cells[column] for column in self.columns[spec.name]] for row in rows], object)
        return np.array([[self._number(row, column) for column in self.columns[spec.name]] for row in rows])

    def _number(self, row: Row, column: int) -> float:
        cell = row.cells[column]
        if (number := parse_number(cell, self.decimal)) is not None:
            return number
        where = f"{self.table.where(row)}, column '{self.table.name_of(column)}'"
        if is_missing(cell):
            fact = f"holds '{cell}', not a finite number" if cell else "is empty"
            raise InputError(where, fact, "fill it in as you do in production, or remove the row")
        fact = f"'{cell[:40]}' is not a number with a decimal {self.decimal}"
        raise InputError(where, fact, "write a plain number, or choose other columns with --columns")


def read_tables(root: Path, files: Sequence[Path], request: Request) -> Items:
    tables = [_TableFile(path, request) for path in files]
    first, main = tables[0], tables[0].inputs[0]
    for file in tables[1:]:
        file.align_with(first)
    window = _window(first, request)
    hop = request.options.hop or window
    counts = [max(0, (file.rows - window) // hop + 1) for file in tables]
    if not any(counts):
        fact = f"has {counted(first.rows, 'row')} of data, and one sample takes {window}"
        raise InputError(first.table.path, fact, "give more rows")

    def windows() -> Iterator[tuple[_TableFile, list[Row]]]:
        for file in tables:
            recent: collections.deque[Row] = collections.deque(maxlen=window)
            for seen, row in enumerate(file.table, 1):
                recent.append(row)
                if seen >= window and (seen - window) % hop == 0:
                    yield file, list(recent)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for file, rows in at_positions(windows(), positions):
            yield Item(file.table.where(rows[0]), file.sample(rows))

    names = [name for columns in first.columns.values() for name in first.names_of(columns)]
    shown = ", ".join(names if len(names) <= 8 else [*names[:4], "...", names[-1]])
    description = f"{counted(sum(file.rows for file in tables), 'row')}: columns {shown}"
    description += f"; windows of {window} rows every {hop}" * (window > 1)
    description += "; decimal comma" * (first.decimal == "comma")
    given = {name for file in tables for name in file.columns}
    return Items(sum(counts), read, description, are_samples=not is_unbatched_vector(main), streams=counts, given=given)


def _window(file: _TableFile, request: Request) -> int:
    """Return the rows in a sample: one, or the steps of a sequence model whose last axis is the columns."""
    spec = file.inputs[0]
    options, axes, columns = request.options, sample_axes(spec), file.columns[spec.name]
    is_tensor = (vector := file.table.vector_of(columns)) is not None and len(vector.shape) > 1
    if len(file.inputs) > 1 or is_tensor or len(axes) != 2 or axes[1] not in (len(columns), None):
        if options.window or options.hop:
            fact = f"needs one input of [batch, steps, columns], and '{spec.name}' is {show(spec.shape)}"
            raise InputError("--window" if options.window else "--hop", fact, "drop the flag")
        return 1
    if axes[0] and options.window not in (None, axes[0]):
        raise InputError("--window", f"the input '{spec.name}' takes exactly {axes[0]} steps", "drop the flag")
    if not (axes[0] or options.window or options.state):
        fact = f"{show(spec.shape)} takes any number of rows at once"
        raise InputError(spec.name, fact, "say how many with --window")
    return axes[0] or options.window or 1


def _shaped(values: np.ndarray, spec: InputSpec) -> np.ndarray:
    axes = sample_axes(spec)
    shape = [size or 1 for size in axes]
    if values.ndim > 2:
        # A tensor's axes may be flattened or lack those of size 1, but a reshape must never stand in for a transpose.
        own = [size for size in values.shape if size != 1]
        if (
            spec.shape is None
            or fits(values.shape[1:], axes)
            or [size for size in shape if size != 1] not in (own, [values.size])
        ):
            shape = list(values.shape[1:])
    elif len(axes) == 2 and axes[1] in (values.shape[1], None):
        shape = list(values.shape)
    elif math.prod(shape) != values.size:
        shape = [values.size]
    sample = values.reshape(shape)
    return sample if spec.shape == () or is_unbatched_vector(spec) else np.expand_dims(sample, batch_axis(spec))


TABLES = Reader(
    "tables",
    read_tables,
    (*TEXT_SUFFIXES, *TABLE_SUFFIXES),
    ("columns", "header", "decimal", "window", "hop"),
    may_be_labels=True,
)
