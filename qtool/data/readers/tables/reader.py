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
from qtool.data.shapes import batch_axis, show
from qtool.errors import InputError, counted, listed
from qtool.feeds import InputSpec


class _TableFile:
    """One table, with the columns of each input and the decimal mark."""

    def __init__(self, path: Path, request: Request) -> None:
        options = request.options
        names = [*options.columns, *(spec.name for spec in request.wanted), *LABEL_NAMES]
        self.table = open_table(path, names, options)
        if row := self.table.ambiguous_header:
            fact = f"{listed(row.cells, '')} could be a header or a sample"
            raise InputError(self.table.where(row), fact, "pass --header yes or --header no, with --columns if need be")
        if not self.table.numeric and all(spec.dtype.kind != "O" for spec in request.wanted):
            raise InputError(path, "has no rows of numbers", "check the file; text needs --tokenizer")
        self.inputs = request.wanted
        self.columns = assign_columns(self.table, request)
        self.rows = sum(1 for _ in self.table)
        self.decimal = options.decimal or self._detect_decimal()

    def align_with(self, first: _TableFile) -> None:
        """Take the columns that the first file gave, wherever this file has them."""
        for name, columns in first.columns.items() if self.table.header and first.table.header else ():
            names = [first.table.name_of(column) for column in columns]
            if names != [self.table.name_of(column) for column in self.columns[name]]:
                self.columns[name] = self.table.named(*names)
                if len(set(self.columns[name])) != len(columns):
                    fact = f"lacks some columns of {first.table.path.name} ({', '.join(names[:12])})"
                    raise InputError(self.table.path, fact, "give every file the same header")

    def _detect_decimal(self) -> str:
        numeric = [column for spec in self.inputs if spec.dtype.kind != "O" for column in self.columns[spec.name]]
        ambiguous = None
        for row in self.table:
            for cell in (row.cells[column] for column in numeric):
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if (point is None) != (comma is None):
                    return "point" if comma is None else "comma"
                if point != comma and ("," in cell or self.table.expects_decimal_comma):
                    ambiguous = ambiguous or (self.table.where(row), f"'{cell}' could be {point} or {comma}")
        if ambiguous:
            raise InputError(*ambiguous, "pass --decimal point or --decimal comma")
        return "point"

    def values(self, rows: Sequence[Row], spec: InputSpec) -> np.ndarray:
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
    first, main = tables[0], request.wanted[0]
    for file in tables[1:]:
        file.align_with(first)
    window = _window(main, len(first.columns[main.name]), request)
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
            arrays = {spec.name: _shaped(file.values(rows, spec), spec) for spec in request.wanted}
            yield Item(file.table.where(rows[0]), arrays)

    names = [first.table.name_of(column) for columns in first.columns.values() for column in columns]
    shown = ", ".join(names if len(names) <= 8 else [*names[:4], "...", names[-1]])
    description = f"{counted(sum(file.rows for file in tables), 'row')}: columns {shown}"
    description += f"; windows of {window} rows every {hop}" * (window > 1)
    description += "; decimal comma" * (first.decimal == "comma")
    return Items(sum(counts), read, description, are_samples=not is_unbatched_vector(main), streams=counts)


def _window(spec: InputSpec, width: int, request: Request) -> int:
    """Return the rows in a sample: one, or the steps of a sequence model whose last axis is the columns."""
    options, axes = request.options, sample_axes(spec)
    if len(request.wanted) > 1 or len(axes) != 2 or axes[1] not in (width, None):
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
    if len(axes) == 2 and axes[1] in (values.shape[1], None):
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
