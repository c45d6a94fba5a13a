"""Telling the header of a delimited file from a title above it and the data below it."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from qtool.data.numbers import is_missing, is_number, number_of
from qtool.data.options import DataOptions
from qtool.data.readers.tables.table import Row, name_key

MAX_TITLE_ROWS = 20

_UNIT = re.compile(r"-|%|\[.*\]|\(.*\)")
_MIN_COUNTING_COLUMNS = 8  # no sample counts up from 0 through so many columns, unless the others do too
_MIN_ROWS_TO_COMPARE = 3


class Start(NamedTuple):
    header: Row | None
    data: int  # the index of the first row of data
    is_ambiguous: bool = False  # that row may be a header of numbers


def find_start(
    sample: Sequence[Row], width: int, numeric: set[int], known: Collection[str], options: DataOptions
) -> Start:
    """Find the header and the first row of data among a file's first rows. `known` are likely column names."""

    def looks_like_data(cells: Sequence[str]) -> bool:
        numbers = (column < len(cells) and is_number(cells[column]) for column in numeric)
        return bool(numeric) and len(cells) >= width - 1 and all(numbers)

    top = sample[:MAX_TITLE_ROWS]
    before_data = list(itertools.takewhile(lambda row: not looks_like_data(row.cells), top))
    first = len(list(itertools.takewhile(lambda row: _is_title(row.cells, width), before_data)))
    if options.header == "no":
        return Start(None, first)
    most_filled = max(sum(map(bool, row.cells)) for row in sample)
    # The header of an index column is empty.
    wide = [index for index, row in enumerate(before_data) if 2 * (1 + sum(map(bool, row.cells[1:]))) > most_filled]
    if not wide and len(before_data) == 1 and lacks_row_names(top[0], sample[1:], width):
        wide = [0]
    known = {name_key(name) for name in known if not is_number(name)}
    units = {index for index, row in enumerate(before_data) if index - 1 in wide and _holds_units(row.cells, numeric)}
    for index in wide:
        if known & set(map(name_key, top[index].cells)):
            return Start(top[index], index + 1 + (index + 1 in units))
    for index in reversed(wide):
        if index in units and any(map(_UNIT.fullmatch, filter(None, top[index].cells))):
            continue
        labels = [cell for column, cell in enumerate(top[index].cells) if column in numeric]
        if not all(map(is_missing, labels)) and 2 * sum(map(is_number, labels)) < len(labels):
            return Start(top[index], index + 1 + (index + 1 in units))
    if first == len(sample):
        return Start(None, first)
    is_header = options.header == "yes" or _is_header_of_numbers(
        sample[first], sample[first + 1 :], numeric, options.columns
    )
    return Start(sample[first], first + 1) if is_header else Start(None, first, is_ambiguous=is_header is None)


def lacks_row_names(header: Row, rows: Sequence[Row], width: int) -> bool:
    """Return whether the header is R's, which has no cell above the first column, where R names each row."""
    names = [row.cells[0] for row in rows]
    are_names = len(set(names)) == len(names) and all(name.isdigit() or not is_number(name) for name in names)
    return len(header.cells) == width - 1 and are_names and any(row.cells[-1] for row in rows)


def _holds_units(cells: Sequence[str], numeric: set[int]) -> bool:
    """Return whether a row below the header has words or dashes above the numbers, and no text of its own."""
    return (
        bool(numeric)
        and all(
            not cell or _UNIT.fullmatch(cell) or (column in numeric and not is_missing(cell))
            for column, cell in enumerate(cells)
        )
        and not any(map(is_number, cells))
    )


def _is_title(cells: Sequence[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    return not is_number(filled[0]) and (len(cells) != width or (width > 1 and len(filled) == 1))


def _is_header_of_numbers(first: Row, rows: Sequence[Row], numeric: set[int], requested: Sequence[str]) -> bool | None:
    """Return whether a first row of numbers is a header, or None if that is ambiguous.

    pandas heads unnamed columns 0, 1, 2, and people head them with years or wavelengths.
    """
    positions = {str(number + 1) for number in range(len(first.cells))}
    if set(requested) & set(first.cells) - positions:
        return True
    columns = [column for column in sorted(numeric) if column < len(first.cells) and is_number(first.cells[column])]
    numbers = [number_of(first.cells[column]) for column in columns]
    below = [[number_of(row.cells[column]) for column in columns] for row in rows if len(row.cells) >= len(first.cells)]
    has_word = len(columns) < len(numeric)  # a word, or nothing, stands above a column of numbers
    is_plain = all(first.cells[column].isdigit() for column in columns)
    counts_from_zero = is_plain and numbers == list(range(len(numbers)))
    if not (numbers and below and _is_ordered(numbers)):
        return False
    if len(numbers) == 1:
        return counts_from_zero and has_word and not first.cells[0]
    above_fractions = is_plain and not any(
        row.cells[columns[-1]].lstrip("-").isdigit() for row in rows if len(row.cells) > columns[-1]
    )
    is_series = len(numbers) > 2 and _is_evenly_spaced(numbers) and not any(map(_is_evenly_spaced, below))
    if counts_from_zero and (above_fractions or has_word or (is_series and len(numbers) >= _MIN_COUNTING_COLUMNS)):
        return True
    if is_series and is_plain and (has_word or counts_from_zero):
        return has_word or None
    if len(below) < _MIN_ROWS_TO_COMPARE or (len(numbers) == 2 and not (is_plain and numbers[1] == numbers[0] + 1)):
        return False
    is_outlier = all(_is_far_from(value, column) for value, *column in zip(numbers, *below, strict=True))
    return None if is_outlier or (is_series and above_fractions) else False


def _is_ordered(numbers: Sequence[float]) -> bool:
    steps = [second - first for first, second in itertools.pairwise(numbers)]
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _is_evenly_spaced(numbers: Sequence[float]) -> bool:
    steps = [second - first for first, second in itertools.pairwise(numbers)]
    return _is_ordered(numbers) and max(steps) - min(steps) <= 1e-6 * abs(steps[0])


def _is_far_from(value: float, column: Sequence[float]) -> bool:
    low, high = min(column), max(column)
    return value < low - (high - low) or value > high + (high - low)
