"""Markdown tables, and their place in a page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

START, END = "<!-- results:start -->", "<!-- results:end -->"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.{1 if count < 1e7 else 0}f} MB"


def place(text: str, page: Path) -> None:
    """Replace what stands between the markers, which are appended to a page that has none."""
    content = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    if START not in content:
        content += f"\n{START}\n{END}\n"
    before, _, rest = content.partition(START)
    _, closed, after = rest.partition(END)
    if not closed:
        raise SystemExit(f"error: {page} has no {END} after {START}; add it and use --redraw")
    page.write_text(f"{before}{START}\n{text}\n{END}{after}", encoding="utf-8")
