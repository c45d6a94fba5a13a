"""The sentences of the data folder."""

from pathlib import Path


def read_sentences(data: Path) -> tuple[list[str], list[str]]:
    """Those for calibration, and those for evaluation."""
    calibration, evaluation = (
        [row.partition("\t")[0] for row in (data / "sst2" / name).read_text(encoding="utf-8").splitlines()]
        for name in ("calibration.tsv", "dev.tsv")
    )
    return calibration, evaluation
