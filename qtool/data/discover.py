"""Finding the data files under a path."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from qtool.errors import InputError
from qtool.files import cause_of

_CLUTTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
_LFS_POINTER = b"version https://git-lfs"


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10, whatever the letter case and the file system's way of storing accents."""
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", text).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def files_under(folder: Path) -> list[Path]:
    """Every file at any depth, in natural order, less hidden files and what file managers leave behind."""
    found: list[Path] = []
    visited = set()

    def refuse(error: OSError) -> None:
        raise InputError(error.filename, f"cannot be read ({cause_of(error)})", "check its permissions")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        unseen = (name for name in folders if os.path.realpath(Path(parent, name)) not in visited)
        folders[:] = sorted(filter(_is_content, unseen))
        found.extend(Path(parent, name) for name in names if _is_content(name))
    return sorted(found, key=lambda path: [natural_key(part) for part in path.relative_to(folder).parts])


def _is_content(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A data file, open for reading. Failing to read it is the user's to fix."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(path, "is not a regular file", "save the data in a file, as it is read more than once")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(path, "is a Git LFS pointer, not the data", "run 'git lfs pull'")
            file.seek(0)
            yield file
    except OSError as error:
        raise InputError(path, f"cannot be read ({cause_of(error)})", "check the path and the file") from error
