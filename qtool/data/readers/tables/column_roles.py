"""Which columns of a table are an index or the labels. A name suggests it, and the values have to bear it out."""

from __future__ import annotations

import itertools
import re

from qtool.data.readers.tables.numbers import number_of
from qtool.data.readers.tables.table import Table, name_key

LABEL_NAMES = ("label", "labels", "target", "class", "y")
INDEX_NAMES = ("index", "id", "idx", "Unnamed: 0", "__index_level_0__")

_CERTAIN_LABELS = ("label", "labels")  # the other names are also given to features
_SAMPLED_ROWS = 200
_FEW_CLASSES = 10


class ColumnRoles:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._rows = list(itertools.islice(table, _SAMPLED_ROWS))
        self.unnamed = {column for column in table.columns[:1] if table.header and not table.heading(column)}
        self.indexes = set(table.named(*INDEX_NAMES))
        self.labels = set(table.named(*LABEL_NAMES))
        self._others = sorted(table.numeric.intersection(table.columns) - self.unnamed - self.indexes)

    def values(self, column: int) -> list[float]:
        return [number_of(row.cells[column]) for row in self._rows]

    def counts_rows(self, column: int) -> bool:
        values = self.values(column)
        return len(values) > 1 and values[0] in (0, 1) and all(b == a + 1 for a, b in itertools.pairwise(values))

    def is_doubtful(self, column: int) -> bool:
        """Whether a column that is named like an index or a label could as well be a feature."""
        if column not in self._table.numeric:
            return False
        if column in self.indexes:
            values = self.values(column)
            return not self._is_whole(column) or (column != self._table.columns[0] and len(set(values)) < len(values))
        name, last = name_key(self._table.heading(column)), self._others[-1]
        if name == "y" and self._table.named("x") and len(self._others) > 2:
            return True
        if column == last or name in _CERTAIN_LABELS:
            return False
        return self._could_be_labels(last) or not (column == self._others[0] or self._is_whole(column))

    def _is_whole(self, column: int) -> bool:
        return all(value % 1 == 0 for value in self.values(column))

    def _could_be_labels(self, column: int) -> bool:
        """A few whole numbers, under a name that is not one of a numbered series such as pixel783."""
        is_numbered = re.search(r"[0-9]\W*$", self._table.heading(column))
        return not is_numbered and self._is_whole(column) and len(set(self.values(column))) <= _FEW_CLASSES
