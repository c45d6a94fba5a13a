"""Reading text as people save it, and writing files so that an earlier one is never lost."""

import functools
import logging
import os
import re
import secrets
import stat
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from qtool.errors import InputError
from qtool.limits import MAX_CONFIG_BYTES

logger = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs"
_MAX_CAUSE = 120  # characters
_MAX_MESS_RATIO = 1  # the default of 0.2 takes a table full of units and symbols for a wrong guess


def cause_of(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


@contextmanager
def refusing(
    subject: object, fact: str, remedy: str, errors: type[BaseException] | tuple[type[BaseException], ...] = Exception
) -> Iterator[None]:
    """Turn these errors into an InputError that gives their cause. Decoders raise many kinds for a damaged file."""
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except errors as error:
        cause = cause_of(error) if isinstance(error, OSError) else " ".join(str(error).split())
        raise InputError(subject, f"{fact} ({cause[:_MAX_CAUSE]})", remedy) from error


def encoding_of(sample: bytes, path: Path) -> str:
    """Return the encoding of some whole lines of a text file. Any but Unicode is a guess, and gets a warning."""
    if b"\0" not in sample:
        with suppress(UnicodeDecodeError):
            sample.decode()
            return "utf-8"
    import charset_normalizer

    # A few accents suit dozens of code pages equally well, so the commonest encodings are asked about first.
    likely = ["utf_16", "utf_16_le", "utf_16_be"] if b"\0" in sample else ["utf_16", "cp1252"]
    guess = functools.partial(charset_normalizer.from_bytes, sample, preemptive_behaviour=False)
    best = (guess(cp_isolation=likely, threshold=_MAX_MESS_RATIO) or guess()).best()
    # A stray NUL can make text pass for UTF-16, which then has none of the file's line breaks.
    lost_lines = best and not best.bom and b"\n" in sample and "\n" not in str(best)
    if best is None or "\0" in str(best) or lost_lines:
        fact = "is not a text file, or has a stray NUL byte" if b"\0" in sample else "is not a text file"
        raise InputError(path, fact, "check that it is the right file, and save it as UTF-8")
    if not best.encoding.startswith("utf"):
        logger.warning("%s is not UTF-8, and is read as %s; save it as UTF-8 if that is wrong", path, best.encoding)
    return best.encoding


def read_text(path: Path, limit: int) -> str:
    """Return a whole text file, without its byte-order mark and with plain line endings."""
    with refusing(path, "cannot be read", "check the path", OSError), path.open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        raise InputError(path, f"is larger than the limit of {limit >> 20} MB", "check that it is the right file")
    text = raw.decode(encoding_of(raw, path)).removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, newest_version: int, remedy: str) -> dict[str, Any]:
    """Return the content of a config or a price file, unless its format is newer than `newest_version`."""
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        fact = f"is not valid TOML ({error})"
        if number := re.search(r"\(at line (\d+), column \d+\)$", str(error)):
            line = text.split("\n")[int(number[1]) - 1]
            fact += f": {line[:80]!r}"  # repr shows what an editor hides, such as a no-break space
        raise InputError(path, fact, remedy) from error
    if isinstance(version := document.get("version"), int) and version > newest_version:
        raise InputError(path, f"has format version {version}, and this qtool reads {newest_version}", "upgrade qtool")
    return document


@contextmanager
def opened(path: Path, remedy: str = "check the path and the file") -> Iterator[BinaryIO]:
    """Open a regular file for reading, and turn any failure to read it into an InputError."""
    with refusing(path, "cannot be read", remedy, OSError):
        if stat.S_ISDIR(mode := path.stat().st_mode):
            raise InputError(path, "is a folder", remedy)
        if not stat.S_ISREG(mode):
            raise InputError(path, "is not a regular file", "save it in a file, as it is read more than once")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(path, "is a Git LFS pointer, not the file itself", "run `git lfs pull`")
            file.seek(0)
            yield file


def read_head(path: Path, size: int, remedy: str) -> bytes:
    with opened(path, remedy) as file:
        return file.read(size)


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before the long work starts, an output that cannot be written or would replace an input."""
    inputs = tuple(inputs)
    with refusing(path, "cannot be written", "choose another output path", OSError):
        target = _real(path)
        for real in map(_real, inputs):
            nested = real in target.parents or target in real.parents
            if real == target or (nested and not real.exists() and not target.exists()):
                raise _overwrites(path)
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(path, "is not a regular file", "give the output a file name")
            # Hard links, and file systems that ignore letter case.
            if any(os.path.exists(source) and path.samefile(source) for source in inputs):  # noqa: PTH110 (never raises)
                raise _overwrites(path)
        if target.is_dir():
            raise InputError(path, "is not a regular file", "give the output a file name")
        folder = next(parent for parent in target.parents if parent.exists())
        for name in target.relative_to(folder).parts:
            (folder / name).exists()  # raises for a name that is too long
        check_writable(folder)


def check_page(path: Path) -> None:
    """Refuse to overwrite a file that is not a web page, as `--html model.onnx` would."""
    if path.suffix.lower() not in (".html", ".htm") and path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(14).lower().startswith(b"<!doctype html"):
                raise InputError(path, "exists and is not a web page", "give --html a name that ends in .html")


def check_writable(folder: Path) -> None:
    """Raise OSError unless a file can be created in the folder."""
    # On Windows, `tempfile` takes a denied permission for a name in use, and tries 2**31 others.
    probe = _partial_file_in(folder)
    try:
        probe.touch(exist_ok=False)
    finally:
        probe.unlink(missing_ok=True)


def _partial_file_in(folder: Path) -> Path:
    return folder / f".qtool-{secrets.token_hex(6)}.partial"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a loop of links


def _overwrites(path: Path) -> InputError:
    return InputError(path, "is also an input or another output, and would be overwritten", "choose another path")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` only once it is whole."""
    target = _real(path)
    partial = _partial_file_in(target.parent)
    remedy = "free some space or choose another path; an earlier file there is untouched"
    with refusing(path, "cannot be written", remedy, OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))
