"""The texts in a file: one a line, in JSON Lines, or in a column of a table."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qtool.data.options import DataOptions
from qtool.data.readers.tables import TABLE_SUFFIXES, open_table
from qtool.data.readers.tables.lines import TextFile
from qtool.data.readers.tables.table import Table
from qtool.errors import InputError, nearest

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_USUAL_FIELDS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2")),
    *(("question", "context"), ("question", "sentence"), ("query", "passage")),
    *(("text",), ("sentence",), ("content",), ("prompt",), ("review",), ("question",), ("query",)),
)
_CHOOSE = "name one with --columns, or two for pairs of texts"


class Sentence(NamedTuple):
    where: str
    texts: tuple[str, ...]  # one, or a pair


class Sentences:
    """Iterates over the texts that are not blank."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        columns = options.columns
        if len(columns) > 2:
            raise InputError("--columns", f"names {len(columns)} columns of text", "name one, or two for pairs")
        self._path, self.fields = path, tuple(columns)
        suffix = path.suffix.lower()
        if suffix in JSON_SUFFIXES:
            self._text, self._read = TextFile(path), self._from_json
        elif suffix in TABLE_SUFFIXES or columns or options.header:
            self._table = open_table(path, [*columns, *(name for names in _USUAL_FIELDS for name in names)], options)
            self._columns = self._table.select(columns) if columns else _text_columns(self._table)
            self.fields, self._read = tuple(map(self._table.name_of, self._columns)), self._from_table
        else:
            self._text, self._read = TextFile(path), self._from_lines

    def __iter__(self) -> Iterator[Sentence]:
        for where, texts in self._read():
            if any(stripped := tuple(text.strip() for text in texts)):
                yield Sentence(where, stripped)

    def _from_lines(self) -> Iterator[tuple[str, Sequence[str]]]:
        return ((f"{self._path}, line {number}", [line]) for number, line in enumerate(self._text, 1))

    def _from_table(self) -> Iterator[tuple[str, Sequence[str]]]:
        for row in self._table:
            yield self._table.where(row), [row.cells[column] for column in self._columns[:2]]

    def _from_json(self) -> Iterator[tuple[str, Sequence[str]]]:
        for where, record in self._records():
            if isinstance(record, dict):
                self.fields = self.fields or _text_fields(record, where)
                if missing := [name for name in self.fields if name not in record]:
                    raise InputError(where, f"has no field '{missing[0]}'", nearest(missing[0], record, _CHOOSE))
                record = ["" if record[name] is None else record[name] for name in self.fields]
            texts = record if isinstance(record, list) else [record]
            if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
                raise InputError(where, "is not a text or a pair of texts", 'write lines such as {"text": "..."}')
            yield where, [text.encode(errors="replace").decode() for text in texts]  # JSON allows lone surrogates

    def _records(self) -> Iterator[tuple[str, Any]]:
        first = next(filter(None, map(str.strip, self._text)), "")
        is_one_list = first.startswith("[") and (self._path.suffix.lower() == ".json" or not first.endswith("]"))
        if is_one_list:
            records = _parse("".join(self._text), self._path)
            return ((f"{self._path}, item {number}", record) for number, record in enumerate(records, 1))
        return ((where, _parse(line, where)) for where, (line,) in self._from_lines() if line.strip())


def _parse(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: {text[error.pos :][:20]!r}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(where, f"is not JSON ({cause})", "write one JSON object on each line") from error


def _text_fields(record: dict[str, Any], where: str) -> tuple[str, ...]:
    by_lower_case = {name.lower(): name for name in record}
    for names in _USUAL_FIELDS:
        if set(names) <= by_lower_case.keys():
            return tuple(by_lower_case[name] for name in names)
    if len(texts := [name for name, value in record.items() if isinstance(value, str)]) == 1:
        return tuple(texts)
    raise InputError(where, f"does not show which field is the text ({', '.join(record)})", _CHOOSE)


def _text_columns(table: Table) -> list[int]:
    for names in _USUAL_FIELDS:
        if len(found := table.named(*names)) == len(names):
            return found
    if len(words := [column for column in table.columns if column not in table.numeric]) == 1:
        return words
    listed = ", ".join(map(table.name_of, table.columns))
    raise InputError(table.path, f"does not show which column is the text ({listed})", _CHOOSE)
