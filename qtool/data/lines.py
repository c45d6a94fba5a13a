"""Text files of any size, a line at a time, however they were saved."""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from qtool.data.discover import opened
from qtool.data.items import log
from qtool.errors import InputError
from qtool.files import encoding_of
from qtool.limits import MAX_LINE_CHARACTERS

T = TypeVar("T")


class TextFile:
    """Iterates over lines, each with "\\n" as its ending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding = _detect_encoding(path)

    def __iter__(self) -> Iterator[str]:
        with opened(self.path) as file, io.TextIOWrapper(file, self._encoding, errors="replace") as text:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    fact = f"has a line past the limit of {MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(self.path, fact, "put one sample on each line")
                # Joined files have a byte-order mark at each seam, and DOS programs end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")


def _detect_encoding(path: Path) -> str:
    with opened(path) as file:
        head = file.read(4096)
        if (announced := encoding_of(head)) == "utf-16":
            return announced
        if b"\0" in head:
            for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
                if high_bytes.count(0) > 0.9 * len(high_bytes) and head.count(0) < 0.6 * len(head):
                    return encoding
            raise InputError(path, "is not a text file", "check that it is the right file, and save it as UTF-8")
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for chunk in itertools.chain([head], iter(lambda: file.read(1 << 20), b""), [b""]):
                decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError:
            log.warning("%s is not UTF-8, and is read as Windows-1252; save it as UTF-8 if that is wrong", path)
            return "cp1252"
    return announced


def at_positions(items: Iterable[T], positions: Sequence[int]) -> Iterator[T]:
    """The items at ascending positions."""
    remaining, passed = iter(items), 0
    for position in positions:
        yield from itertools.islice(remaining, position - passed, position - passed + 1)
        passed = position + 1
