"""Reports on a calibration file: each tensor's range, and whether outliers stretch it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qtool.analysis.report import CalibrationSummary, Finding, Report, TensorRange
from qtool.analysis.wording import interval, shorten
from qtool.calibration.file import read_calibration
from qtool.errors import counted
from qtool.numerics.ranges import choose_range, without_masks
from qtool.plan.sharing import ValueRange

_TAIL = 0.005  # left out of the bulk on each side
_OUTLIER_STRETCH = 8  # the bulk would keep 32 of 256 codes


def calibration_report(path: Path) -> Report:
    calibration = read_calibration(path)
    tensors = []
    for name, found in calibration.tensors.items():
        seen = float(found.low), float(found.high)
        bulk = _bulk(*found.histogram.points(), seen)
        low, high = choose_range(found.histogram, found.low, found.high)
        outliers = 0 < ValueRange(*bulk).width * _OUTLIER_STRETCH <= ValueRange(*seen).width
        tensors.append(TensorRange(name, seen, bulk, (float(low), float(high)), outliers, found.masked))
    summary = CalibrationSummary(
        calibration.model_name, calibration.fingerprint, calibration.feed_count, tuple(tensors)
    )
    return Report(
        str(path), "calibration", path.stat().st_size, findings=tuple(_findings(tensors)), calibration=summary
    )


def _bulk(values: np.ndarray, counts: np.ndarray, seen: tuple[float, float]) -> tuple[float, float]:
    """Return the range of 99% of the values. Zeros are left out: they are exact in any range, and may be most."""
    kept = (values != 0) & without_masks(values)
    if not kept.any():
        return seen
    running = np.cumsum(counts[kept], dtype=np.float64)
    low, high = np.clip(values[kept][np.searchsorted(running / running[-1], [_TAIL, 1 - _TAIL])], *seen)
    return float(low), float(high)


def _findings(tensors: list[TensorRange]) -> Iterator[Finding]:
    if stretched := [tensor for tensor in tensors if tensor.outliers]:
        stretched.sort(key=lambda tensor: ValueRange(*tensor.bulk).width / ValueRange(*tensor.seen).width)
        worst = stretched[0]
        yield Finding(
            "outliers",
            "warning",
            f"Outliers stretch the range of {counted(len(stretched), 'tensor')}",
            f"{shorten(worst.name, 40)} spans {interval(worst.seen)}, but 99% of it lies in {interval(worst.bulk)}.",
            "Check the data's preprocessing. If it is right, quantize and see whether they add most error.",
            tuple(tensor.name for tensor in stretched),
        )
    if masked := tuple(tensor.name for tensor in tensors if tensor.masked):
        cause = "They hold values such as -inf or -3.4e38, which were kept out of their ranges."
        yield Finding(
            "masked", "note", f"Mask values in {counted(len(masked), 'tensor')}", cause, "None is needed.", masked
        )
