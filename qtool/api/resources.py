"""Refusing a large model at once if the memory or the disks cannot suffice, and not after minutes of work."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from qtool.errors import InputError, file_size
from qtool.graph.load import ModelFile
from qtool.graph.query import initializers
from qtool.runtime import streamed

# The bytes for each weight that no run can do with less than. 4 bits need the least.
_MEMORY, _SCRATCH, _RESULT = 1.5, 1.0, 0.53
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_resources(source: ModelFile, output: Path) -> None:
    weights = sum(tensor.size for _, tensor in initializers(source.model) if tensor.dtype.is_floating_point())
    if 4 * weights < streamed.STREAMED_BYTES:
        return
    folder, scratch = next(filter(Path.is_dir, output.absolute().parents)), Path(tempfile.gettempdir())
    shared = _RESULT if folder.stat().st_dev == scratch.stat().st_dev else 0
    needs = (
        (_MEMORY, _free_memory(), "of memory", "close other programs, or use a larger machine"),
        (_RESULT, shutil.disk_usage(folder).free, f"in {folder}", "free some space or write the result elsewhere"),
        (_SCRATCH + shared, shutil.disk_usage(scratch).free, f"in {scratch}", "free some space or set TMPDIR"),
    )
    for each, free, where, remedy in needs:
        if each * weights > free:
            fact = f"needs at least {file_size(round(each * weights))} {where}, and {file_size(free)} is free"
            raise InputError(source.path, fact, remedy)


def _free_memory() -> int:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    with suppress(OSError, ValueError):  # there is no container, or it has no limit
        return min(free, int(_CONTAINER_LIMIT.read_text()))
    return free
