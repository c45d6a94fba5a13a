"""CSV and TSV rows as data, for models with one input for all columns or one input for each."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.decoding.delimited import Row, Table
from qtool.data.decoding.lines import TEXT_SUFFIXES, at_positions
from qtool.data.decoding.numbers import is_missing, parse_number
from qtool.data.items import Item, Items, Reader, counted
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, show
from qtool.errors import InputError
from qtool.feeds import InputSpec

LABEL_NAMES = ("label", "labels", "target", "class", "y")

_INDEX_NAMES = ("index", "id", "idx", "Unnamed: 0")


class _Sheet:
    """One file, with the columns of each input and its decimal mark settled."""

    def __init__(self, path: Path, request: Request) -> None:
        options = request.options
        self.table = Table(path, [*options.columns, *(spec.name for spec in request.wanted)], decimal=options.decimal)
        if not self.table.numeric and all(spec.dtype.kind != "O" for spec in request.wanted):
            raise InputError(path, "has no rows of numbers", "check the file; text needs --tokenizer")
        self.inputs = request.wanted
        self.columns = _assign_columns(self.table, request)
        self.rows = sum(1 for _ in self.table)
        self.decimal = options.decimal or self._detect_decimal()

    def align_with(self, first: _Sheet) -> None:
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
        doubtful = None
        for row in self.table:
            for cell in (row.cells[column] for column in numeric):
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if (point is None) != (comma is None):
                    return "point" if comma is None else "comma"
                if point != comma and ("," in cell or self.table.delimiter == ";"):
                    doubtful = doubtful or (row.line, f"'{cell}' could be {point} or {comma}")
        if doubtful:
            remedy = "pass --decimal point or --decimal comma"
            raise InputError(f"{self.table.path}, line {doubtful[0]}", doubtful[1], remedy)
        return "point"

    def values(self, rows: Sequence[Row], spec: InputSpec) -> np.ndarray:
        if spec.dtype.kind == "O":
            return np.array([[row.cells[column] for column in self.columns[spec.name]] for row in rows], object)
        return np.array([[self._number(row, column) for column in self.columns[spec.name]] for row in rows])

    def _number(self, row: Row, column: int) -> float:
        cell = row.cells[column]
        if (number := parse_number(cell, self.decimal)) is not None:
            return number
        where = f"{self.table.path}, line {row.line}, column '{self.table.name_of(column)}'"
        if is_missing(cell):
            fact = f"holds '{cell}', not a finite number" if cell else "is empty"
            raise InputError(where, fact, "fill it in as you do in production, or remove the row")
        fact = f"'{cell[:40]}' is not a number with a decimal {self.decimal}"
        raise InputError(where, fact, "write a plain number, or choose other columns with --columns")


def read_tables(root: Path, files: Sequence[Path], request: Request) -> Items:
    sheets = [_Sheet(path, request) for path in files]
    first, lead = sheets[0], request.wanted[0]
    for sheet in sheets[1:]:
        sheet.align_with(first)
    window = _window(lead, len(first.columns[lead.name]), request)
    hop = request.options.hop or window
    counts = [max(0, (sheet.rows - window) // hop + 1) for sheet in sheets]
    if not any(counts):
        fact = f"has {counted(first.rows, 'row')} of data, and one sample takes {window}"
        raise InputError(first.table.path, fact, "give more rows")

    def windows() -> Iterator[tuple[_Sheet, list[Row]]]:
        for sheet in sheets:
            recent: collections.deque[Row] = collections.deque(maxlen=window)
            for seen, row in enumerate(sheet.table, 1):
                recent.append(row)
                if seen >= window and (seen - window) % hop == 0:
                    yield sheet, list(recent)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for sheet, rows in at_positions(windows(), positions):
            arrays = {spec.name: _shaped(sheet.values(rows, spec), spec) for spec in request.wanted}
            yield Item(f"{sheet.table.path}, line {rows[0].line}", arrays)

    names = [first.table.name_of(column) for columns in first.columns.values() for column in columns]
    listed = ", ".join(names if len(names) <= 8 else [*names[:4], "...", names[-1]])
    description = f"{counted(sum(sheet.rows for sheet in sheets), 'row')}: columns {listed}"
    description += f"; windows of {window} rows every {hop}" * (window > 1)
    description += "; decimal comma" * (first.decimal == "comma")
    batched = not _is_bare_vector(lead)
    return Items(sum(counts), read, description, batched, streams=counts, sizes=() if batched else [1] * sum(counts))


def _is_bare_vector(spec: InputSpec) -> bool:
    """Whether the input is one sample's features, with no batch axis."""
    return bool(spec.shape and len(spec.shape) == 1 and isinstance(spec.shape[0], int) and spec.shape[0] > 1)


def _sample_axes(spec: InputSpec) -> list[int | None]:
    if spec.shape is None:
        return [None]
    axes = [size if isinstance(size, int) else None for size in spec.shape]
    return axes if _is_bare_vector(spec) else [size for axis, size in enumerate(axes) if axis != batch_axis(spec)]


def _widths(spec: InputSpec) -> list[int]:
    """The numbers of columns that suit the input: a whole sample, or one step of a sequence. None listed means any."""
    axes = _sample_axes(spec)
    if axes.count(None) == 1 and (len(axes) == 1 or axes == [1, None]):
        return []
    whole = math.prod(size or 1 for size in axes)
    return list(dict.fromkeys([whole, axes[1] or whole] if len(axes) == 2 else [whole]))


def _assign_columns(table: Table, request: Request) -> dict[str, list[int]]:
    wanted, wishes = request.wanted, request.options.columns
    if len(wanted) > 1 and not wishes and table.header:
        if len(by_name := table.named(*(spec.name for spec in wanted))) == len(wanted):
            choices = [by_name]
        else:
            missing = next(spec.name for spec in wanted if not table.named(spec.name))
            remedy = f"name the columns in the order of the inputs with --columns, or add --fill {missing}=VALUE"
            raise InputError(table.path, f"has no column for the input '{missing}'", remedy)
    else:
        choices = [table.select(wishes)] if wishes else _likely_features(table)
    if len(wanted) == 1:
        widths = _widths(wanted[0])
        if columns := next((choice for choice in choices if choice and (not widths or len(choice) in widths)), None):
            return {wanted[0].name: columns}
    else:
        each = [(_widths(spec) or [1])[0] for spec in wanted]
        widths = [sum(each)]
        if remaining := next((iter(choice) for choice in choices if len(choice) in widths), None):
            return {spec.name: list(itertools.islice(remaining, n)) for spec, n in zip(wanted, each, strict=True)}
    found = choices[0] if wishes else table.columns
    takes = ", ".join(f"'{spec.name}' {show(spec.shape)}" for spec in wanted)
    names = ", ".join(map(table.name_of, found[:12]))
    fact = f"gives {counted(len(found), 'column')} ({names}), and the model takes {takes}"
    raise InputError(table.path, fact, "choose the features with --columns; text needs --tokenizer")


def _likely_features(table: Table) -> list[list[int]]:
    """Sets of columns to try in turn: without those that are plainly an index, a label or words, then with them."""
    unnamed = [table.columns[0]] if table.header and table.columns and not table.header[table.columns[0]] else []
    indexes = {*unnamed, *table.named(*_INDEX_NAMES)}
    labels, words = set(table.named(*LABEL_NAMES)), set(table.columns) - table.numeric
    left_out = (indexes | labels | words, indexes | labels, indexes | words, indexes)
    # An unnamed first column is never a feature: taking it would shift every other by one.
    return [[column for column in table.columns if column not in out] for out in (*left_out, set(unnamed))]


def _window(spec: InputSpec, width: int, request: Request) -> int:
    """Rows in a sample: one, or the steps of a sequence model whose last axis is the columns."""
    options, axes = request.options, _sample_axes(spec)
    if len(request.wanted) > 1 or len(axes) != 2 or axes[1] not in (width, None):
        if options.window or options.hop:
            fact = f"needs one input of [batch, steps, columns], and '{spec.name}' is {show(spec.shape)}"
            raise InputError("--window" if options.window else "--hop", fact, "drop the flag")
        return 1
    if axes[0] and options.window not in (None, axes[0]):
        raise InputError("--window", f"the input '{spec.name}' takes exactly {axes[0]} steps", "drop the flag")
    if not (axes[0] or options.window or options.state):
        raise InputError(
            spec.name, f"{show(spec.shape)} takes any number of rows at once", "say how many with --window"
        )
    return axes[0] or options.window or 1


def _shaped(values: np.ndarray, spec: InputSpec) -> np.ndarray:
    axes = _sample_axes(spec)
    shape = [size or 1 for size in axes]
    if len(axes) == 2 and axes[1] in (values.shape[1], None):
        shape = list(values.shape)
    elif math.prod(shape) != values.size:
        shape = [values.size]
    sample = values.reshape(shape)
    return sample if spec.shape == () or _is_bare_vector(spec) else np.expand_dims(sample, batch_axis(spec))


TABLES = Reader("tables", read_tables, TEXT_SUFFIXES, ("columns", "decimal", "window", "hop"), annotates=True)
