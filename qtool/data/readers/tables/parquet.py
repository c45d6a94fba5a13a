"""Parquet files, read a batch of rows at a time by the optional `pyarrow` package."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qtool.data.readers.tables.table import Row, Table
from qtool.errors import InputError
from qtool.files import opened, refusing

_BATCH_ROWS = 256


class ParquetTable(Table):
    """Gives cells as text, which keeps every digit. A column of lists becomes a column for each place in them."""

    row_noun = "row"

    def __init__(self, path: Path) -> None:
        self.path, self.header, self.numeric = path, [], set()
        self._lengths: dict[str, int | None] = {}  # of the fields that are read; None for one that is no list
        with self._open() as file:
            from pyarrow import types

            list_tests = types.is_list, types.is_large_list, types.is_fixed_size_list
            number_tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
            first = next(file.iter_batches(1), None)
            if first is None or not first.num_rows:
                raise InputError(path, "holds no rows", "give a file with one sample in each row")
            vectors = {}
            for name, cells in zip(first.schema.names, first.columns, strict=True):
                kind = getattr(cells.type, "value_type", cells.type)  # of a list or a categorical column
                is_list = any(test(cells.type) for test in list_tests)
                is_number = any(test(kind) for test in number_tests)
                is_text = "string" in str(kind) and not types.is_nested(kind)
                if not (is_number or (not is_list and (is_text or types.is_temporal(kind)))):
                    continue
                length = self._lengths[name] = len(cells[0].as_py() or ()) if is_list else None
                names = [name] if length is None else [f"{name}[{place}]" for place in range(length)]
                vectors[name] = list(range(len(self.header), len(self.header) + len(names)))
                self.numeric.update(vectors[name] if is_number else ())
                self.header += names
        self.columns, self.vectors = list(range(len(self.header))), vectors

    def __iter__(self) -> Iterator[Row]:
        numbers = itertools.count(1)
        with self._open() as file:
            import pyarrow

            for batch in file.iter_batches(_BATCH_ROWS, columns=list(self._lengths)):
                text, texts = pyarrow.large_string(), pyarrow.large_list(pyarrow.large_string())
                fields = [batch[name].cast(text if length is None else texts) for name, length in self._lengths.items()]
                for values in zip(*(field.to_pylist() for field in fields), strict=True):
                    yield self._row(next(numbers), values)

    def _row(self, number: int, values: tuple[Any, ...]) -> Row:
        cells: list[str | None] = []
        for length, value in zip(self._lengths.values(), values, strict=True):
            # A list of another length is missing, which matters only if the model takes its column.
            cells += [value] if length is None else value if len(value or ()) == length and value else [None] * length
        return Row(number, [cell or "" for cell in cells])

    @contextmanager
    def _open(self) -> Iterator[Any]:
        remedy = "install qtool with its extra 'parquet', or run: pip install pyarrow"
        with refusing(self.path, "needs the package 'pyarrow'", remedy, ImportError):
            import pyarrow.parquet
        fact, damage = "is damaged or is not a Parquet file", (pyarrow.ArrowException, OSError, UnicodeError, KeyError)
        with opened(self.path) as file, refusing(self.path, fact, "save or copy it again", damage):
            yield pyarrow.parquet.ParquetFile(file)
