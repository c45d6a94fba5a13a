"""Text files of any size, a line at a time, however they were saved."""

import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from qtool.errors import InputError
from qtool.files import encoding_of, opened
from qtool.limits import MAX_LINE_CHARACTERS

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20


class TextFile:
    """Iterates over lines, each with "\\n" as its ending, and with accents composed however they were stored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._encoding = encoding_of(_encoding_sample(path), path)

    def __iter__(self) -> Iterator[str]:
        with opened(self.path) as file, io.TextIOWrapper(file, self._encoding, errors="replace") as text:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    fact = f"has a line past the limit of {MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(self.path, fact, "put one sample on each line")
                # Joined files have a byte-order mark at each seam, and DOS programs end a file with Ctrl-Z.
                yield unicodedata.normalize("NFC", line.lstrip("\ufeff").rstrip("\x1a"))


def _encoding_sample(path: Path) -> bytes:
    """Return the file's first block of lines that is not plain ASCII, as only that can show the encoding."""
    with opened(path) as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            if b"\0" in block:
                return block + file.read(len(block) % 2)  # UTF-16 has two bytes to a line break
            if not block.isascii():
                return block
    return b""


def at_positions(items: Iterable[T], positions: Sequence[int]) -> Iterator[T]:
    """Yield the items at the given positions, which ascend."""
    remaining, passed = iter(items), 0
    for position in positions:
        yield from itertools.islice(remaining, position - passed, position - passed + 1)
        passed = position + 1
