"""The folder that holds one float model, its feeds and its task."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    """`task` names a reader in benchmarks.agreement."""

    task: str
    calibration: Iterable[Feed]
    evaluation: Iterable[Feed]


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def calibration(self) -> Path:
        return self.folder / "calib"

    @property
    def evaluation(self) -> Path:
        return self.folder / "eval"

    @property
    def task_file(self) -> Path:
        return self.folder / "task.json"

    @property
    def task(self) -> str:
        return json.loads(self.task_file.read_text())["task"]

    def output(self, tool: str) -> Path:
        return self.folder / "compare" / f"{tool}.onnx"

    def store(self, workload: Workload) -> None:
        _write_feeds(self.calibration, workload.calibration)
        _write_feeds(self.evaluation, workload.evaluation)
        # Last, because this file marks the folder as complete.
        self.task_file.write_text(json.dumps({"task": workload.task}))


def read_feeds(folder: Path) -> Iterator[Feed]:
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            yield dict(arrays)


def model_bytes(model: Path) -> int:
    """Counts external data too, which every tool here names after the model."""
    return sum(path.stat().st_size for path in (model, *model.parent.glob(f"{model.name}*.data")))


def _write_feeds(folder: Path, feeds: Iterable[Feed]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number:04}.npz", **feed)
