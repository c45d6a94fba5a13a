"""Writing a folder so that it appears whole or not at all, and replaces nothing of the user's."""

import filecmp
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from qtool.decisions import METADATA_KEY
from qtool.errors import InputError
from qtool.files import check_writable, refusing
from qtool.graph.load import load_model
from qtool.programs.folder import ModelFolder, is_model_name


class Destination:
    def __init__(self, path: Path, source: ModelFolder) -> None:
        """Refuses a path that cannot be written, or that lies in the source."""
        self.path, self._source = path, source
        self._real, self._stale = Path(os.path.realpath(path)), set[Path]()
        with self._refusing():
            self._refuse_inside_source(path)
            self._existing = next(folder for folder in (self._real, *self._real.parents) if folder.exists())
            if not self._existing.is_dir():
                raise InputError(self._existing, "is not a folder", "give -o a folder")
            check_writable(self._existing)

    def check(self, files: Collection[Path]) -> None:
        """Refuse if one of these names is taken by anything but a copy of the source's file, or a model by qtool."""
        with self._refusing():
            for file in files:
                self._refuse_inside_source((target := self.path / file).parent)
                blocked = (folder for folder in target.parents if os.path.lexists(folder) and not folder.is_dir())
                taken = next(blocked, None) or (os.path.lexists(target) and not self._is_replaceable(file) and target)
                if taken:
                    raise _in_the_way(taken, self._source.root)

    @contextmanager
    def writing(self, copied: Collection[Path]) -> Iterator[Path]:
        """Yield a folder to write the models in. Then add the `copied` files, and move all into place."""
        work = self._existing / f".qtool-{secrets.token_hex(6)}.partial"
        new = work / "new"
        try:
            with self._refusing():
                new.mkdir(parents=True)
            yield new
            with self._refusing():
                for file in copied:
                    (new / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._source.root / file, new / file)
                    (new / file).chmod((self._source.root / file).stat().st_mode | 0o200)
                for folder in self._source.empty_folders:
                    (new / folder).mkdir(parents=True, exist_ok=True)
                if self._real.exists():
                    self._merge(new, work / "old")
                else:
                    self._real.parent.mkdir(parents=True, exist_ok=True)
                    new.rename(self._real)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def _merge(self, new: Path, old: Path) -> None:
        """Move the files in one by one, and undo every step if one fails or qtool is interrupted."""
        files = sorted(file.relative_to(new) for file in new.rglob("*") if file.is_file())
        # The name of a new model's data file comes from its content, so one of that name is the same.
        self.check([file for file in files if file in self._source.files])
        old.mkdir()
        with ExitStack() as undo:
            for number, file in enumerate(files):
                target, aside = self._real / file, old / str(number)
                for folder in reversed([folder for folder in target.parents if not folder.exists()]):
                    undo.callback(_quietly, folder.rmdir)
                    folder.mkdir()
                undo.callback(_put_back, target, aside, was_there := os.path.lexists(target))
                if was_there:
                    shutil.move(target, aside)
                shutil.move(new / file, target)
            undo.pop_all()
        for folder in self._source.empty_folders:
            with suppress(OSError):
                (self._real / folder).mkdir(parents=True)
        for stale in self._stale - {self.path / file for file in files}:
            _quietly(stale.unlink)

    def _is_replaceable(self, file: Path) -> bool:
        target = self.path / file
        files = _replaceable_files(target, self._source.root / file)
        self._stale.update(data for data in files[1:] if data.name.startswith(target.name))
        return bool(files)

    def _refuse_inside_source(self, folder: Path) -> None:
        real = Path(os.path.realpath(folder))
        if any(above.exists() and above.samefile(self._source.root) for above in (real, *real.parents)):
            fact = f"is or lies in {self._source.root}, which qtool does not touch"
            raise InputError(folder, fact, "give -o a folder beside it")

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing(self.path, "cannot be written", "free some space or choose another folder", OSError)


def refuse_if_taken(target: Path, model: Path) -> None:
    """Refuse to write a model into a folder that has a file of the user's under its name."""
    with refusing(target, "cannot be written", "choose another folder", OSError):
        if os.path.lexists(target) and model.is_file() and not _replaceable_files(target, model):
            raise _in_the_way(target, model.parent)


def _replaceable_files(target: Path, original: Path) -> tuple[Path, ...]:
    """Return the target if it is a copy of the original, or with its data if qtool wrote it. Otherwise nothing."""
    if not target.is_file():
        return ()
    if filecmp.cmp(target, original, shallow=False):
        return (target,)
    with suppress(InputError):
        if is_model_name(target) and METADATA_KEY in (earlier := load_model(target)).model.metadata_props:
            return earlier.files
    return ()


def _in_the_way(path: Path, source: Path) -> InputError:
    fact = f"is in the way, and is neither a copy from {source} nor a model that qtool wrote"
    return InputError(path, fact, "move it away, or choose another folder")


def _put_back(target: Path, aside: Path, was_there: bool) -> None:
    if os.path.lexists(aside):
        shutil.move(aside, target)
    elif not was_there:
        target.unlink(missing_ok=True)


def _quietly(action: Callable[[], None]) -> None:
    with suppress(OSError):
        action()
