"""The cost of calibration as the feeds multiply."""

import sys
from pathlib import Path

from PIL import Image

from benchmarks.growth.runs import labelled, run_qtool
from benchmarks.markdown import megabytes, table


def measure_feeds(work: Path, model: Path, photos: Path, counts: list[int], mean: str, std: str) -> str:
    available = sum(path.suffix.lower() in Image.registered_extensions() for path in photos.rglob("*"))
    if available < max(counts):
        sys.exit(f"error: {photos} holds {available} images, fewer than {max(counts)}; lower --feeds")
    command = ["calibrate", model.resolve(), "--data", photos.resolve(), "--mean", mean, "--std", std]
    output = work / "photos.calibration"
    runs = [run_qtool([*command, "--max-feeds", str(n), "-o", output], work / f"feeds-{n}.log") for n in counts]
    output.unlink(missing_ok=True)
    rows = [
        (
            labelled(f"{count:,}", run),
            f"{run.seconds:.1f} s",
            f"{run.seconds / runs[0].seconds:.2f}",
            megabytes(run.peak_bytes),
            f"{run.peak_bytes / runs[0].peak_bytes:.2f}",
        )
        for count, run in zip(counts, runs, strict=True)
    ]
    return table(("Feeds", "Time to calibrate", "Ratio", "Peak memory", "Ratio"), rows)
