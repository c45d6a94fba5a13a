"""Tables, whether in delimited text or in Parquet."""

from collections.abc import Collection
from pathlib import Path

from qtool.data.options import DataOptions
from qtool.data.readers.tables.delimited import DelimitedTable
from qtool.data.readers.tables.parquet import ParquetTable
from qtool.data.readers.tables.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *PARQUET_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".text", ".dat")  # a table, or a text on each line


def open_table(path: Path, known_names: Collection[str], options: DataOptions) -> Table:
    """Open a table by its suffix. `known_names` help to find the header where no column holds numbers."""
    return ParquetTable(path) if path.suffix.lower() in PARQUET_SUFFIXES else DelimitedTable(path, known_names, options)
