"""CSV and TSV files as people save them: the delimiter, any title and the header are told from the content."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qtool.data.decoding.lines import TextFile
from qtool.data.decoding.numbers import is_missing, is_number
from qtool.errors import InputError, nearest
from qtool.limits import MAX_LINE_CHARACTERS

_SAMPLED_ROWS = 200
_MOST_TITLE_ROWS = 20
_SAMPLED_CHARACTERS = 100_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_SPACES = " "
_NO_DELIMITER = "\x1f"
_END = "\ufdd0"  # no text has this character; put after the last line, it lands in a cell whose quote is left open


class Row(NamedTuple):
    line: int
    cells: list[str]


_NO_ROW = Row(0, [])


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Table:
    """Iterates over the rows of data. `known_names` help to find the header where no column holds numbers."""

    def __init__(self, path: Path, known_names: Collection[str] = (), *, decimal: str | None = None) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self.path, self._text = path, TextFile(path)
        self._tsv_has_quoting = True
        if any("\t" in line for line in itertools.islice(self._text, _SAMPLED_ROWS)):
            self._tsv_has_quoting = self._quotes_pair_up()
        self.delimiter = self._detect_delimiter(decimal)
        sample = list(itertools.islice(self._split(self.delimiter), _SAMPLED_ROWS))
        if not sample:
            raise InputError(path, "holds no rows", "give a file with one sample in each row")
        full_width = _usual_width(sample)
        regular = [row.cells for row in sample if len(row.cells) == full_width]
        self.numeric = {column for column in range(full_width) if _is_numeric([cells[column] for cells in regular])}
        header, start = self._find_start(sample, full_width, {_key(name) for name in known_names if not name.isdigit()})
        self._first_line = sample[start].line if start < len(sample) else sample[-1].line + 1
        self.header = header.cells if header else None
        # Spreadsheets export empty columns around a table; they are not counted.
        body = [row.cells for row in sample[start - bool(header) :]]
        self.columns = [column for column in range(full_width) if any(any(cells[column:][:1]) for cells in body)]
        self._width = max(self.columns, default=0) + 1

    def __iter__(self) -> Iterator[Row]:
        for (line, cells), following in itertools.pairwise(itertools.chain(self._split(self.delimiter), [_NO_ROW])):
            is_total = following is _NO_ROW and self.numeric and _TOTAL.fullmatch(next(filter(None, cells)))
            if line < self._first_line or cells == self.header or is_total:
                continue
            if cells[-1].endswith(_END):
                raise InputError(f"{self.path}, line {line}", "opens a quote that is never closed", "close it")
            if len(cells) < self._width or any(cells[self._width :]):
                fact = f"has {len(cells)} cell(s), and the other rows have {self._width}"
                remedy = "mend or remove the line; a cell that holds the delimiter needs quotes"
                raise InputError(f"{self.path}, line {line}", fact, remedy)
            yield Row(line, cells)

    def name_of(self, column: int) -> str:
        name = self.header[column] if self.header and column < len(self.header) else ""
        return name or str(self.columns.index(column) + 1)

    def named(self, *names: str) -> list[int]:
        """The columns with these names, in this order, whatever their letter case."""
        headed = [column for column in self.columns if self.header and column < len(self.header)]
        found = []
        for name in names:
            exact = [column for column in headed if self.name_of(column) == name]
            found += (exact or [column for column in headed if _key(self.name_of(column)) == _key(name)])[:1]
        return found

    def select(self, wishes: Sequence[str]) -> list[int]:
        """The columns that --columns asks for: names, numbers from 1, and ranges such as 2-5."""
        chosen = []
        for wish in wishes:
            span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", wish)
            if found := self.named(wish):
                chosen += found
            elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(self.columns):
                chosen += self.columns[int(span[1]) - 1 : int(span[2] or span[1])]
            else:
                remedy = nearest(wish, map(self.name_of, self.columns))
                raise InputError("--columns", f"{self.path} has no column '{wish}'", remedy)
        return chosen

    def _split(self, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
        quote = '"' if delimiter != "\t" or self._tsv_has_quoting else None
        lines = itertools.chain(self._text, [_END])
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if any(cells) and raw != [_END] and not (line == 1 and cells[0].lower().startswith("sep=")):
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}", f"is not CSV ({error})", "check its quotes") from error

    def _quotes_pair_up(self) -> bool:
        """Many TSV files use no quoting, and then a quotation mark is part of the text."""
        try:
            rows = sum(1 for _ in self._split("\t", strict=True))
        except InputError:
            return False
        tabs = Counter(line.count("\t") for line in self._text if line.strip())
        return len(tabs) > 1 or rows == tabs.total()

    def _detect_delimiter(self, decimal: str | None) -> str:
        import clevercsv

        lines = list(itertools.islice(self._text, _SAMPLED_ROWS))
        filled = [line for line in lines if line.strip()]
        if 2 * sum("\t" in line for line in filled) >= max(len(filled), 1):
            return "\t"
        words = filled[-1].split() if filled else []
        if len(words) > 1 and all(is_number(word) and word[-1] != "," for word in words):
            return _SPACES
        commas_are_marks = decimal == "comma" and not any('"' in line for line in lines)
        # A title above a blank line has punctuation of its own.
        start = max((index for index, line in enumerate(lines[:-3][:_MOST_TITLE_ROWS]) if not line.strip()), default=0)
        sample = "".join(lines[start:])[:_SAMPLED_CHARACTERS]
        dialect = clevercsv.Detector().detect(sample, delimiters=list(";|" if commas_are_marks else ";|,"))
        delimiter = (dialect and dialect.delimiter) or (_NO_DELIMITER if commas_are_marks else ",")
        rows = list(itertools.islice(self._split(delimiter), _SAMPLED_ROWS))
        return delimiter if rows and _usual_width(rows) > 1 else _NO_DELIMITER

    def _find_start(self, sample: Sequence[Row], width: int, known: set[str]) -> tuple[Row | None, int]:
        """The header, if there is one, and the index of the first row of data."""
        top = sample[:_MOST_TITLE_ROWS]
        if _is_numbered_header(sample):
            return sample[0], 1
        before_data = list(itertools.takewhile(lambda row: not self._looks_like_data(row.cells, width), top))
        most_filled = max(sum(map(bool, row.cells)) for row in sample)
        wide = [index for index, row in enumerate(before_data) if 2 * sum(map(bool, row.cells)) > most_filled]
        for index in wide:
            if known & set(map(_key, top[index].cells)):
                return top[index], index + 1
        for index in reversed(wide):
            labels = [cell for column, cell in enumerate(top[index].cells) if column in self.numeric]
            if not all(map(is_missing, labels)) and 2 * sum(map(is_number, labels)) < len(labels):
                return top[index], index + 1
        titles = itertools.takewhile(lambda row: _is_title(row.cells, width), before_data)
        return None, len(list(titles))

    def _looks_like_data(self, cells: Sequence[str], width: int) -> bool:
        return (
            bool(self.numeric)
            and len(cells) >= width - 1
            and all(column < len(cells) and is_number(cells[column]) for column in self.numeric)
        )


def _usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells. In a tie the later rows win, as titles come first."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return bool(filled) and (is_number(filled[-1]) or 2 * sum(map(is_number, filled)) > len(filled))


def _is_title(cells: Sequence[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    return not is_number(filled[0]) and (len(cells) != width or (width > 1 and len(filled) == 1))


def _is_numbered_header(sample: Sequence[Row]) -> bool:
    """pandas heads unnamed columns 0, 1, 2. Above rows of fractions, that is no sample."""
    cells = sample[0].cells[1:] if not sample[0].cells[0] else sample[0].cells
    counts_up = len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
    return counts_up and len(sample) > 1 and not any(row.cells[-1].lstrip("-").isdigit() for row in sample[1:])
