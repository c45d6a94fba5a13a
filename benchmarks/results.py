"""The figures of a comparison, and their JSON file."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

QTOOL = "qtool"
Environment = dict[str, str]


@dataclass(frozen=True)
class Score:
    """`sqnr_db` is None if an output was not finite or changed its shape."""

    speedup: float
    agreement: float
    sqnr_db: float | None
    size_ratio: float


@dataclass(frozen=True)
class Row:
    """One tool on one model: it ends with either a score or a failure."""

    tool: str
    seconds: float
    peak_bytes: int
    score: Score | None = None
    failure: str | None = None
    missed_floor: bool = False


@dataclass(frozen=True)
class Comparison:
    model: str
    threads: int
    task: str
    feeds: int
    float_ms: float
    float_bytes: int
    environment: Environment
    rows: list[Row]


def load(path: Path) -> list[Comparison]:
    entries = json.loads(path.read_text()) if path.exists() else []
    return [Comparison(**entry | {"rows": [_row(row) for row in entry["rows"]]}) for entry in entries]


def save(comparisons: Sequence[Comparison], path: Path) -> None:
    """By way of a draft, so that an interrupted run keeps the models that it finished."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps([asdict(comparison) for comparison in comparisons], indent=1, allow_nan=False) + "\n")
    draft.replace(path)


def _row(fields: dict) -> Row:
    return Row(**fields | {"score": fields["score"] and Score(**fields["score"])})
