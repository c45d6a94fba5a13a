"""CSV and TSV files as people save them: the delimiter, any title and the header are told from the content."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from qtool.data.numbers import is_missing, is_number
from qtool.data.options import DataOptions
from qtool.data.readers.tables.headers import MAX_TITLE_ROWS, find_start, lacks_row_names
from qtool.data.readers.tables.lines import TextFile
from qtool.data.readers.tables.table import Row, Table
from qtool.errors import InputError
from qtool.limits import MAX_LINE_CHARACTERS

_SAMPLED_ROWS = 200
_SAMPLED_CHARACTERS = 100_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FENCE = re.compile("```[a-z]*")  # around a table that was copied from Markdown
_SPACES = " "
_NO_DELIMITER = "\x1f"
_END = "\ufdd0"  # no text has this character; put after the last line, it lands in a cell whose quote is left open
_NO_ROW = Row(0, [])


class DelimitedTable(Table):
    def __init__(self, path: Path, known_names: Collection[str], options: DataOptions) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self.path, self._text = path, TextFile(path)
        self._tsv_has_quoting = True
        if any("\t" in line for line in itertools.islice(self._text, _SAMPLED_ROWS)):
            self._tsv_has_quoting = self._quotes_pair_up()
        self.delimiter = self._detect_delimiter(options.decimal)
        self.expects_decimal_comma = self.delimiter == ";"
        sample = list(itertools.islice(self._split(self.delimiter), _SAMPLED_ROWS))
        if not sample:
            raise InputError(path, "holds no rows", "give a file with one sample in each row")
        full_width = _usual_width(sample)
        regular = [row.cells for row in sample if len(row.cells) == full_width]
        self.numeric = {column for column in range(full_width) if _is_numeric([cells[column] for cells in regular])}
        header, start, is_ambiguous = find_start(sample, full_width, self.numeric, known_names, options)
        self._first_line = sample[start].number if start < len(sample) else sample[-1].number + 1
        self.ambiguous_header = sample[start] if is_ambiguous else None
        self.header = self._repeated_header = list(header.cells) if header else None
        if header and lacks_row_names(header, sample[start:], full_width):
            self.header = ["", *header.cells]
            if not options.decimal and self._may_be_one_column(sample[start:]):
                fact = f"'{','.join(sample[start].cells)}' could be one number, or the name of a row and a number"
                remedy = "pass --decimal comma or --decimal point, or give the header a cell for each column"
                raise InputError(self.where(sample[start]), fact, remedy)
        if header and all(map(is_number, filter(None, header.cells))):
            self._repeated_header = None  # a sample may equal it
        # Spreadsheets export empty columns around a table; they are not counted.
        body = [self.header or [], *(row.cells for row in sample[start:])]
        self.columns = [column for column in range(full_width) if any(any(cells[column:][:1]) for cells in body)]
        self._width = max(self.columns, default=0) + 1

    def __iter__(self) -> Iterator[Row]:
        for (line, cells), following in itertools.pairwise(itertools.chain(self._split(self.delimiter), [_NO_ROW])):
            is_total = following is _NO_ROW and self.numeric and _TOTAL.fullmatch(next(filter(None, cells)))
            if line < self._first_line or cells == self._repeated_header or is_total:
                continue
            if cells[-1].endswith(_END):
                raise InputError(f"{self.path}, line {line}", "opens a quote that is never closed", "close it")
            if len(cells) < self._width or any(cells[self._width :]):
                fact = f"has {len(cells)} cell(s), and the other rows have {self._width}"
                remedy = "correct or remove the line; a cell that holds the delimiter needs quotes"
                raise InputError(f"{self.path}, line {line}", fact, remedy)
            yield Row(line, cells)

    def _split(self, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
        quote = '"' if delimiter != "\t" or self._tsv_has_quoting else None
        lines = itertools.chain(self._text, [_END])
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                is_markup = _FENCE.fullmatch("".join(cells)) or (
                    line == 1 and "".join(cells).lower().startswith("sep=")
                )
                if any(cells) and raw != [_END] and not is_markup:
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}", f"is not CSV ({error})", "check its quotes") from error

    def _may_be_one_column(self, rows: Sequence[Row]) -> bool:
        """Return whether what looks like R's row names could be the whole parts of numbers with a decimal comma."""
        counts_rows = all(row.cells[0] == str(number) for number, row in enumerate(rows, 1))
        lines = itertools.islice(self._text, rows[0].number - 1, rows[-1].number)
        return not counts_rows and all(re.fullmatch(r"([0-9]+,[0-9]+)?", line.strip()) for line in lines)

    def _quotes_pair_up(self) -> bool:
        """Return whether a TSV file uses quoting. In many, a quotation mark is part of the text."""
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
        if filled and _is_spaced(filled[-2:]):
            return _SPACES
        commas_are_marks = decimal == "comma" and not any('"' in line for line in lines)
        # A title above a blank line has punctuation of its own.
        start = max((index for index, line in enumerate(lines[:-3][:MAX_TITLE_ROWS]) if not line.strip()), default=0)
        sample = "".join(lines[start:])[:_SAMPLED_CHARACTERS]
        # Commas also turn up inside numbers and sentences, so they give way to a mark that splits every line alike.
        counts = ({line.count(mark) for line in lines[start:] if line.strip()} for mark in ";|")
        skips_commas = commas_are_marks or any(len(found) == 1 and 0 not in found for found in counts)
        dialect = clevercsv.Detector().detect(sample, delimiters=list(";|" if skips_commas else ";|,"))
        delimiter = (dialect and dialect.delimiter) or (_NO_DELIMITER if commas_are_marks else ",")
        rows = list(itertools.islice(self._split(delimiter), _SAMPLED_ROWS))
        return delimiter if rows and _usual_width(rows) > 1 else _NO_DELIMITER


def _usual_width(rows: Sequence[Row]) -> int:
    """Return the commonest number of cells. In a tie the later rows win, as titles come first."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _is_numeric(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return bool(filled) and (is_number(filled[-1]) or 2 * sum(map(is_number, filled)) > len(filled))


def _is_spaced(lines: Sequence[str]) -> bool:
    """Return whether spaces separate the cells: all are numbers or quoted, as R writes them, or most are numbers."""
    rows = [re.findall(r'"[^"]*"(?!\S)|\S+', line) for line in lines]
    last = rows[-1]
    if len(last) < 2 or any(cell.endswith(",") for cell in last):
        return False
    if all(is_number(cell) or re.fullmatch(r'"[^"]*"', cell) for cell in last):
        return True
    is_regular = len(rows[0]) == len(last) and not re.search("[,;|]", "".join(lines))
    return is_regular and all(2 * sum(map(is_number, row)) > len(row) for row in rows)
