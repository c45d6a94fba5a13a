"""Parquet files, read a batch of rows at a time by the optional `pyarrow` package."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from qtool.data.readers.tables.table import Row, Table, Vector
from qtool.errors import InputError
from qtool.files import opened, refusing

_BATCH_ROWS = 256
_BATCH_NUMBERS = 1 << 22


@dataclass(frozen=True)
class _Field:
    """A column of the file. `twin` counts the earlier ones of its name."""

    name: str
    twin: int
    is_array: bool

    def of(self, batch: Any) -> Any:
        return batch.column(batch.schema.get_all_field_indices(self.name)[self.twin])


class ParquetTable(Table):
    """Gives cells as text, which keeps every digit. An array in a row also counts as a column for each of its numbers.

    Nothing is converted until it is asked for, so a column that the model does not take cannot fail.
    """

    row_noun = "row"

    def __init__(self, path: Path) -> None:
        self.path, self.header, self.numeric, self.vectors = path, [], set(), {}
        self.places: list[tuple[_Field, int]] = []  # for each column, its field and its position in that field's array
        with self._open() as file:
            from pyarrow import types

            if not file.metadata.num_rows:
                raise InputError(path, "holds no rows", "give a file with one sample in each row")
            schema, apart = file.schema_arrow, []
            for index, (name, kind) in enumerate(zip(schema.names, schema.types, strict=True)):
                depth, leaf = _nesting(kind)
                field = _Field(name, schema.names[:index].count(name), depth > 0)
                is_text = "string" in str(leaf) and not types.is_nested(leaf)
                if not depth and (_is_number(leaf) or is_text or types.is_temporal(leaf)):
                    self.numeric.update([len(self.header)] * _is_number(leaf))
                    self._add(field, [name])
                elif depth and _is_number(leaf) and (first := _first_array(file, field)):
                    row, shape = first
                    if depth == 1 and not row and _is_list(kind) and not field.twin:
                        self.numeric.update(self._add(field, [f"{name}[{at}]" for at in range(shape[0])], shape))
                    elif not field.twin:
                        apart.append((field, shape))
        self.columns = list(range(len(self.header)))
        self._read = dict.fromkeys(field for field, _ in self.places)
        for field, shape in apart:
            self._add(field, [field.name] * math.prod(shape), shape)

    def _add(self, field: _Field, names: list[str], shape: tuple[int, ...] = ()) -> list[int]:
        columns = list(range(len(self.places), len(self.places) + len(names)))
        self.places += [(field, place) for place in range(len(names))]
        self.header = [*(self.header or ()), *names]
        if field.is_array:
            self.vectors = {**self.vectors, field.name: Vector(field.name, columns, shape)}
        return columns

    def include(self, columns: Collection[int]) -> None:
        self._read |= dict.fromkeys(self.places[column][0] for column in columns)

    def __iter__(self) -> Iterator[Row]:
        numbers, names = itertools.count(1), list(dict.fromkeys(field.name for field in self._read))
        width = 1 + sum(len(self.vectors[name].columns) for name in names if name in self.vectors)
        with self._open() as file:
            for batch in file.iter_batches(max(1, min(_BATCH_ROWS, _BATCH_NUMBERS // width)), columns=names):
                texts: dict[_Field, list[Any]] = {}
                for index in range(batch.num_rows):
                    yield Row(next(numbers), _Cells(self, batch, index, texts))

    def array(self, row: Row, vector: Vector) -> np.ndarray | None:
        cells = cast(_Cells, row.cells)
        return _array_at(self.places[vector.columns[0]][0].of(cells.batch), cells.row)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        remedy = "install qtool with its extra 'parquet', or run: pip install pyarrow"
        with refusing(self.path, "needs the package 'pyarrow'", remedy, ImportError):
            import pyarrow.parquet
        fact, damage = "is damaged or is not a Parquet file", (pyarrow.ArrowException, OSError, UnicodeError, KeyError)
        with opened(self.path) as file, refusing(self.path, fact, "save or copy it again", damage):
            yield pyarrow.parquet.ParquetFile(file)


class _Cells(Sequence[str]):
    """One row of a batch. `texts` holds the fields that were converted, for all its rows."""

    def __init__(self, table: ParquetTable, batch: Any, row: int, texts: dict[_Field, list[Any]]) -> None:
        self._table, self.batch, self.row, self._texts = table, batch, row, texts

    def __len__(self) -> int:
        return len(self._table.places)

    def __getitem__(self, column: Any) -> Any:
        field, place = self._table.places[column]
        if field not in self._texts:
            where = f"{self._table.path}, column '{field.name}'"
            with refusing(where, "cannot be read", "save it as numbers or text, or choose others with --columns"):
                self._texts[field] = self._as_text(field)
        value = self._texts[field][self.row]
        return (value and value[place] if field.is_array else value) or ""

    def _as_text(self, field: _Field) -> list[Any]:
        import pyarrow

        column = field.of(self.batch)
        if not field.is_array:
            column = column.cast(pyarrow.float32()) if pyarrow.types.is_float16(column.type) else column
            return list(column.cast(pyarrow.large_string()).to_pylist())
        # Among other columns, an array of another size counts as missing.
        size, arrays = len(self._table.vectors[field.name].columns), (_array_at(column, i) for i in range(len(column)))
        return [None if array is None or array.size != size else list(map(str, array.flat)) for array in arrays]


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return any(test(kind) for test in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean))


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    views = types.is_list_view, types.is_large_list_view
    return any(test(kind) for test in (types.is_list, types.is_large_list, types.is_fixed_size_list, *views))


def _nesting(kind: Any) -> tuple[int, Any]:
    """Return how many lists deep a type's values lie, and their type. A tensor type is stored as lists."""
    from pyarrow import types

    if _is_list(stored := getattr(kind, "storage_type", kind)):
        depth, leaf = _nesting(stored.value_type)
        return depth + 1, leaf
    return 0, kind.value_type if types.is_dictionary(kind) else kind


def _first_array(file: Any, field: _Field) -> tuple[int, tuple[int, ...]] | None:
    """Return the first row that has an array with numbers in it, and the shape of that array."""
    rows = 0
    for batch in file.iter_batches(16, columns=[field.name]):
        column = field.of(batch)
        for index in range(len(column)) if column.null_count < len(column) else ():
            if (array := _array_at(column, index)) is not None and array.size:
                return rows + index, array.shape
        rows += len(column)
    return None


def _array_at(column: Any, row: int) -> np.ndarray | None:
    """Return a row's array, with NaN for a missing number. None if it has none, or if its lists differ in length."""
    import pyarrow.compute

    values, shape = column.slice(row, 1), list[int]()
    while _is_list((values := getattr(values, "storage", values)).type):
        lengths = pyarrow.compute.list_value_length(values).unique().to_pylist() or [0]
        if len(lengths) > 1 or lengths[0] is None:
            return None
        shape += lengths
        values = values.flatten()
    if pyarrow.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    array = values.to_numpy(zero_copy_only=False)
    array = array.astype(float) if array.dtype == object else array
    if getattr(column.type, "extension_name", "") != "arrow.fixed_shape_tensor":
        return np.asarray(array.reshape(shape))
    return np.asarray(
        array.reshape(column.type.shape).transpose(column.type.permutation or range(len(column.type.shape)))
    )
