"""A gate's figure, limit and verdict in words."""

from __future__ import annotations

from qtool.analysis.report import Gate


def figure_of(gate: Gate) -> str:
    """The measured value, with as many digits as it takes to show which side of the limit it is on."""
    shortest = 2 if gate.unit == "x" else 1
    digits = next(
        (n for n in range(shortest, 12) if (round(gate.value, n) >= gate.limit) == (gate.value >= gate.limit)), 12
    )
    return _with_unit(f"{gate.value:.{digits}f}", gate)


def limit_of(gate: Gate) -> str:
    return _with_unit(f"{gate.limit:.12g}", gate)


def verdict(gate: Gate) -> str:
    where = f" on {gate.output}" if gate.output is not None else ""
    if not gate.passed and gate.value >= gate.limit and gate.bounds:
        return f"--{gate.name}: {figure_of(gate)} is not surely above {limit_of(gate)}: it may be {gate.bounds[0]:.2f}x"
    return f"--{gate.name}: {figure_of(gate)} {'meets' if gate.passed else 'is below'} {limit_of(gate)}{where}"


def _with_unit(number: str, gate: Gate) -> str:
    return f"{number} dB" if gate.unit == "dB" else number + gate.unit
