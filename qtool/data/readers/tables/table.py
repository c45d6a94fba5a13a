"""Rows and columns, whatever file holds them."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError, nearest


class Row(NamedTuple):
    number: int
    cells: Sequence[str]


class Vector(NamedTuple):
    """A Parquet column with an array in each row. `shape` is that of the first, which has a number for each column."""

    name: str
    columns: list[int]
    shape: tuple[int, ...]


def name_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


class Table(ABC):
    """Iterates over the rows of data. A column is its position in a row's cells."""

    path: Path
    header: list[str] | None
    columns: list[int]
    numeric: set[int]
    vectors: Mapping[str, Vector] = {}  # only those of flat lists are among `columns`
    row_noun = "line"
    expects_decimal_comma = False
    ambiguous_header: Row | None = None  # a first row of numbers that is taken as data, and may be the header

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def include(self, columns: Collection[int]) -> None:  # noqa: B027 (most tables read all their columns)
        """Make the rows hold these columns, even if they are not among `columns`."""

    def array(self, row: Row, vector: Vector) -> np.ndarray | None:
        """Return the array that a row has for one of `vectors`, if any."""
        return None

    def vector_of(self, columns: Sequence[int]) -> Vector | None:
        return next((vector for vector in self.vectors.values() if vector.columns == columns), None)

    def where(self, row: Row) -> str:
        return f"{self.path}, {self.row_noun} {row.number}"

    def heading(self, column: int) -> str:
        return self.header[column] if self.header and column < len(self.header) else ""

    def name_of(self, column: int) -> str:
        return self.heading(column) or str(self.columns.index(column) + 1)

    def named(self, *names: str) -> list[int]:
        """Return the columns with these names, in this order, whatever their letter case."""
        return [column for name in names for column in self._with_heading(name)[:1]]

    def columns_for(self, name: str) -> list[int]:
        """Return the columns that a name stands for: one, all those of a Parquet array, or none."""
        if len(found := self._with_heading(name)) > 1:
            numbers = " and ".join(str(self.columns.index(column) + 1) for column in found)
            raise InputError(self.path, f"has '{name}' above the columns {numbers}", "give numbers to --columns")
        return found or (self.vectors[name].columns if name in self.vectors else [])

    def select(self, requested: Sequence[str]) -> list[int]:
        """Return the columns that --columns asks for: names, numbers from 1, and ranges such as 2-5."""
        chosen = []
        for word in requested:
            span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
            if found := self.columns_for(word):
                chosen += found
            elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(self.columns):
                chosen += self.columns[int(span[1]) - 1 : int(span[2] or span[1])]
            else:
                remedy = nearest(word, [*map(self.name_of, self.columns), *self.vectors])
                raise InputError("--columns", f"{self.path} has no column '{word}'", remedy)
        return chosen

    def _with_heading(self, name: str) -> list[int]:
        exact = [column for column in self.columns if self.heading(column) == name]
        return exact or [column for column in self.columns if name_key(self.heading(column)) == name_key(name)]
