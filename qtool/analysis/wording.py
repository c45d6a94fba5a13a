"""Formats numbers and names for a reader."""

from collections import Counter
from collections.abc import Iterable

from qtool.errors import printable
from qtool.metrics.goals import GoalResult
from qtool.numerics.fidelity import EXACT_DB


def shorten(name: str, width: int) -> str:
    """Cut a long name at its start, since the end tells it from its neighbours."""
    name = printable(name)
    return name if len(name) <= width else "..." + name[len(name) - max(width - 3, 1) :]


def tally(words: Iterable[str], most: int = 3) -> str:
    """Return the counts of the commonest words, such as '18 Div, 9 HardSigmoid'."""
    counts = Counter(words)
    return ", ".join(f"{n} {word}" for word, n in counts.most_common(most)) + (", ..." if len(counts) > most else "")


def amount(number: float, unit: str = "") -> str:
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if number >= 0.9995 * 10**power:
            return f"{number / 10**power:.3g} {prefix}{unit}"
    return f"{number:.0f} {unit}".strip()


def percent(part: float, whole: float = 1.0) -> str:
    """Format a share, which is shown as 0% or 100% only if it is exactly that."""
    share = 100 * part / whole if whole else 0.0
    if 0 < share < 0.1 or 99.9 < share < 100:
        return "<0.1%" if share < 1 else ">99.9%"
    return f"{share:.1f}%".replace(".0%", "%")


def in_decibels(sqnr_db: float) -> str:
    return "exact" if sqnr_db >= EXACT_DB else f"{sqnr_db:z.1f} dB"


def milliseconds(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


def interval(ends: tuple[float, float]) -> str:
    return f"{ends[0] + 0.0:.3g} to {ends[1] + 0.0:.3g}"


def scope_of(goal: GoalResult) -> str:
    """Such as 'as signs, rare answers, in batches'; empty for the first reading of the feeds as given."""
    return ", ".join(filter(None, [goal.reading and f"as {goal.reading}", goal.among, goal.batching]))
