"""What the user's program made of the models, in words."""

from collections.abc import Iterator

from qtool.analysis.wording import milliseconds
from qtool.errors import counted
from qtool.programs.agreement import ChangedLine
from qtool.programs.criteria import Asked, ProgramResult, Timing
from qtool.render.fidelity import between

_SHOWN_CHANGES, _SHOWN_VARYING = 3, 2
_WIDTH, _CONTEXT = 66, 16  # characters of a line, and of those before its first change


def program_facts(program: ProgramResult | None) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each figure."""
    if program is None or program.failure:
        return
    if program.agreement is not None:
        unchanged = f"{program.agreement:.1f}% of {program.count:,} {program.compare} unchanged"
        tolerance = "" if program.tolerance is None else f", with numbers within {program.tolerance:g}"
        yield "program", unchanged + between(program.agreement_interval, ".1f") + tolerance
    if score := program.score:
        yield "score", f"{'none' if score.model is None else f'{score.model:g}'} (float: {score.reference:g})"
    if timing := Timing.of(program):
        yield "speed", f"{timing.speedup:.2f}x in onnxruntime, {times_of(timing)}"


def program_caveats(program: ProgramResult | None) -> Iterator[tuple[str, str]]:
    if program and program.failure:
        yield "program", f"it {program.failure} on these models"
    if program and program.varying_lines:
        examples = ", ".join(f"'{_cut(line)}'" for line in program.varying[:_SHOWN_VARYING])
        where = counted(program.varying_lines, "line")
        yield "varies", f"two float runs differ in {where}, and the starred parts do not count: {examples}"


def times_of(timing: Timing) -> str:
    sides = timing.reference_seconds, timing.seconds
    return " -> ".join(f"{side:,.1f} s" if max(sides) >= 1 else milliseconds(1000 * side) for side in sides)


def judged_line(program: ProgramResult) -> str:
    """Say what `quantize` held the program to."""
    if not program.judges:
        return "by each model's goals; the program has none: add --min-agreement, or --score and --max-metric-drop"
    limits = [f"{program.min_agreement:g}% of its {program.compare}"] if program.min_agreement is not None else []
    limits += [f"a score drop of {s.max_drop:g}"] if (s := program.score) and s.max_drop is not None else []
    verdict = f"the program {'meets' if program.passed else 'is held to'} {' and '.join(limits)}"
    return f"{verdict}, after {program.runs} runs on this work; gate on other work with `qtool inspect`"


def change_lines(program: ProgramResult | None) -> Iterator[str]:
    """Yield the first few changed lines as a diff does."""
    for change in program.changes[:_SHOWN_CHANGES] if program else ():
        yield from (f"{sign} {text}" for sign, text in zip("-+", _around_change(change), strict=True) if text)
    if program and program.changed_lines > _SHOWN_CHANGES:
        yield f"and {counted(program.changed_lines - _SHOWN_CHANGES, 'more line')}"


def program_misses(program: ProgramResult | None) -> Iterator[str]:
    if program is None or program.passed:
        return
    if program.failure:
        yield f"the program {program.failure} on these models"
        return
    if not program.agrees:
        figure = f"{program.agreement:.2f}% of its {program.compare}"
        yield f"the program keeps {figure}, and --min-agreement is {program.min_agreement:g}"
    if (score := program.score) and not score.holds:
        fact = "prints no score" if score.drop is None else f"loses {score.drop:.4g} of its score"
        yield f"the program {fact}, and --max-metric-drop is {score.max_drop:g}"


def run_line(run: Asked, unit: str) -> str:
    figures = [f"{run.agreement:.1f}% of {unit} unchanged"] if run.agreement is not None else []
    figures += [f"score {run.score:g}"] if run.score is not None else []
    estimate = f"at about {1 / max(run.time, 1e-9):.2f}x speed and {run.size:.2f}x size"
    return f"{'passed' if run.passed else 'missed'} {estimate}: {run.failure or ', '.join(figures)}"


def _around_change(change: ChangedLine) -> list[str]:
    """Return both lines, without a long start that they share."""
    sides = change.reference or "", change.model or ""
    shared = next(
        (at for at, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), min(map(len, sides))
    )
    start = shared - _CONTEXT if max(map(len, sides)) > _WIDTH and shared > 2 * _CONTEXT else 0
    return [_cut("..." * bool(start) + side[start:]) if side else "" for side in sides]


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."
