"""Markdown tables, and their place in a page."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.{1 if count < 1e7 else 0}f} MB"


def place(text: str, page: Path, name: str = "results") -> None:
    """Replace what stands between the markers, which are appended to a page that has none."""
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    content = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    if start not in content:
        content += f"\n{start}\n{end}\n"
    before, _, rest = content.partition(start)
    _, closed, after = rest.partition(end)
    if not closed:
        raise SystemExit(f"error: {page} has no {end} after {start}; add it and use --redraw")
    page.write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")
