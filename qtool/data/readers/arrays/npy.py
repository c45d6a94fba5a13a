"""Reading .npy and .npz files a slice at a time, so that their size does not matter. Nothing is unpickled."""

import math
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np

from qtool.data.shapes import Shape, check_size
from qtool.errors import InputError
from qtool.files import opened, refusing
from qtool.limits import MAX_UNPACKED_BYTES

_CHUNK = 1 << 20
_SAVE_NUMBERS = "save plain numeric arrays with np.save or np.savez, one file each if their shapes differ"


class StoredArray:
    """An array in an open file. Slices are cheapest in ascending order, as a compressed file cannot jump."""

    def __init__(
        self, file: IO[bytes], file_size: int, path: Path, reopen: Callable[[], IO[bytes]] | None = None
    ) -> None:
        self._file, self._path, self._reopen = file, path, reopen
        with _refusing_damage(path), warnings.catch_warnings(action="ignore"):
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            parse = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, self._is_fortran, dtype = parse(file)
        self.shape: Shape = shape
        self.dtype: np.dtype = dtype
        self._start = file.tell()
        if dtype.hasobject:
            raise InputError(path, "holds a pickled array, which qtool never loads", _SAVE_NUMBERS)
        if dtype.kind == "V" or not dtype.itemsize:
            raise InputError(path, "holds records, not a plain array", _SAVE_NUMBERS)
        if min(shape, default=0) < 0 or self._start + math.prod(shape) * dtype.itemsize > file_size:
            raise InputError(path, f"is cut short of its shape {list(shape)}", "save or copy it again")

    def __getitem__(self, index: int | tuple[()]) -> np.ndarray:
        """Read one slice along the first axis, or all of the array for `()`."""
        if isinstance(index, tuple):
            return self._whole
        if self._is_fortran:
            return np.asarray(self._whole[index])
        return self._read(index * math.prod(self.shape[1:]), self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray:
        return self._read(0, self.shape[::-1]).T if self._is_fortran else self._read(0, self.shape)

    def _read(self, skipped: int, shape: Shape) -> np.ndarray:
        check_size(shape, self.dtype.itemsize, self._path)
        with _refusing_damage(self._path):
            if skipped and self._reopen:
                # Some releases of Python 3.12 and 3.13 seek from where another member of the archive left the
                # file (cpython#127847), so a member that skips ahead gets a file of its own.
                self._file, self._reopen = self._reopen(), None
            self._file.seek(self._start + skipped * self.dtype.itemsize)
            content = bytearray()
            while missing := math.prod(shape) * self.dtype.itemsize - len(content):
                if not (chunk := self._file.read(min(missing, _CHUNK))):
                    raise EOFError("it ends early")
                content += chunk
            return np.frombuffer(content, self.dtype).reshape(shape)


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Yield the file's arrays by name. The one array of a .npy file is `arr_0`, as it would be in a .npz file."""
    with opened(path) as file, ExitStack() as stack:
        head = file.read(2)
        file.seek(0)
        if head.startswith(b"\x80"):
            raise InputError(path, "is a pickle, which qtool never loads", _SAVE_NUMBERS)
        if head != b"PK":
            yield {"arr_0": StoredArray(file, path.stat().st_size, path)}
            return

        def reopen(member: zipfile.ZipInfo) -> IO[bytes]:
            own = stack.enter_context(zipfile.ZipFile(stack.enter_context(path.open("rb"))))
            return stack.enter_context(own.open(member))

        with _refusing_damage(path):
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                fact = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GB"
                raise InputError(path, fact, "a few hundred samples are enough; save fewer")
            arrays = {
                member.filename[:-4]: StoredArray(
                    stack.enter_context(archive.open(member)), member.file_size, path, partial(reopen, member)
                )
                for member in members
            }
        if not arrays:
            raise InputError(path, "holds no arrays", _SAVE_NUMBERS)
        yield arrays


def _refusing_damage(path: Path) -> AbstractContextManager[None]:
    return refusing(path, "is damaged or is not a numpy file", "save it again with np.save or np.savez")
