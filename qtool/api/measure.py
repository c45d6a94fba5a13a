"""`qtool.measure`, which the command of that name calls."""

import os
from dataclasses import dataclass
from pathlib import Path

from qtool.files import check_output, write_text
from qtool.progress import stage
from qtool.runtime.cpu import cpu_name
from qtool.targets.detect import nearest_class
from qtool.targets.measure import TIMING, measure_target


@dataclass(frozen=True)
class MeasureResult:
    """`int8_speedup` is that of a large matrix product. `nearest` is the class that `--target auto` picks here."""

    output: Path
    cpu: str
    int8_speedup: float
    nearest: str


def measure(output: str | os.PathLike[str]) -> MeasureResult:
    """Time made-up kernels on one core of this CPU, and write their prices to `output`, for `quantize(target=...)`.

    Raises InputError if the output cannot be written.
    """
    check_output(path := Path(output))
    with stage(TIMING, 1):
        target = measure_target(cpu_name() or "measured")
    write_text(path, "# Written by `qtool measure`. Prices are nanoseconds on one core.\n" + target.to_toml())
    return MeasureResult(path, target.name, target.int8_speedup, nearest_class().name)
