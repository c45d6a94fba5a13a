"""The memory that quantizing takes, against the size of the model."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.case import Case, model_bytes
from benchmarks.growth.runs import labelled, quantize
from benchmarks.growth.synthetic import write_stack
from benchmarks.markdown import megabytes, table

HEADER = ("Preset", "Float model", "Result", "Time", "Peak memory", "Peak over model size")


def measure_weights(work: Path, gigabytes: Sequence[float], width: int, presets: Sequence[str]) -> str:
    return table(HEADER, [row for size in gigabytes for row in _rows(work, size, width, presets)])


def _rows(work: Path, gigabytes: float, width: int, presets: Sequence[str]) -> Iterator[Sequence[str]]:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        case = Case(Path(folder))
        write_stack(case, math.ceil(gigabytes * 1e9 / (4 * width**2)), width)
        yield from measured_rows(case, presets, work / f"weights-{gigabytes:g}")


def measured_rows(case: Case, presets: Sequence[str], logs: Path) -> Iterator[Sequence[str]]:
    size = model_bytes(case.model)
    for preset in presets:
        run = quantize(case, preset, Path(f"{logs}-{preset}.log"))
        cost = f"{run.seconds:.1f} s", megabytes(run.peak_bytes), f"{run.peak_bytes / size:.2f}"
        yield labelled(f"`{preset}`", run), megabytes(size), _written(case.output(preset)), *cost


def _written(model: Path) -> str:
    if not model.exists():
        return "none"
    size = model_bytes(model)
    return megabytes(size) + (", external data" if size > model.stat().st_size else "")
