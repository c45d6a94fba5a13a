"""The comparison as Markdown."""

from collections.abc import Iterator, Sequence

from benchmarks.environment import describe
from benchmarks.markdown import megabytes, table
from benchmarks.results import QTOOL, Comparison, Row

HEADER = ("Model", "Tool", "Speed-up", "Agreement", "SQNR", "Size", "Time to quantize", "Peak memory")


def render(comparisons: Sequence[Comparison]) -> str:
    """One table for each thread count and environment, so that no figure stands under the wrong CPU."""
    groups: dict[str, list[Sequence[str]]] = {}
    for comparison in comparisons:
        groups.setdefault(conditions(comparison), []).extend(_lines(comparison))
    return "\n\n".join(f"{caption}:\n\n{table(HEADER, lines, text_columns=2)}" for caption, lines in groups.items())


def conditions(comparison: Comparison) -> str:
    threads = "1 thread" if comparison.threads == 1 else f"{comparison.threads} threads"
    return f"Inference with {threads} on {describe(comparison.environment)}"


def _lines(comparison: Comparison) -> Iterator[Sequence[str]]:
    baseline = f"{comparison.float_ms:.4g} ms", "", "", megabytes(comparison.float_bytes), "", ""
    yield f"**{comparison.model}**", "float", *baseline
    for row in comparison.rows:
        tool = f"**{row.tool}**" if row.tool == QTOOL else row.tool
        remark = row.failure or ("reports a missed floor" if row.missed_floor else None)
        cost = f"{row.seconds:.1f} s", megabytes(row.peak_bytes)
        yield "", f"{tool}: {remark}" if remark else tool, *_scores(row), *cost


def _scores(row: Row) -> Sequence[str]:
    if (score := row.score) is None:
        return [""] * 4
    sqnr = "broken" if score.sqnr_db is None else f"{score.sqnr_db:.1f} dB"
    return f"{score.speedup:.2f}x", f"{score.agreement:.2f}%", sqnr, f"{score.size_ratio:.0%}"
