"""Puts a gate's figure, limit and verdict into words."""

from qtool.analysis.report import Gate

_DIGITS = {"%": 1, "dB": 1, "x": 2, "points": 2}


def _figure_of(gate: Gate) -> str:
    """Format the measured value, with as many digits as it takes to show which side of the limit it is on."""
    form, fewest = ("f", _DIGITS[gate.unit]) if gate.unit in _DIGITS else ("g", 3)
    within = gate.passed or _is_within(gate.value, gate)
    texts = [f"{gate.value:z.{digits}{form}}" for digits in range(fewest, 13)]
    return _with_unit(next((text for text in texts if _is_within(float(text), gate) == within), texts[-1]), gate)


def verdict(gate: Gate) -> str:
    start, limit = f"--{gate.name}: {_figure_of(gate)}", _with_unit(f"{gate.limit:.12g}", gate)
    if not gate.passed and _is_within(gate.value, gate) and gate.bounds:
        return f"{start} is not surely above {limit}: it may be {gate.bounds[0]:.2f}{gate.unit}"
    where = f" on {gate.output}" if gate.output is not None else ""
    where += f" ({gate.scope})" if gate.scope else ""
    return f"{start} {'meets' if gate.passed else 'is below' if gate.is_floor else 'is above'} {limit}{where}"


def _is_within(figure: float, gate: Gate) -> bool:
    return figure >= gate.limit if gate.is_floor else figure <= gate.limit


def _with_unit(number: str, gate: Gate) -> str:
    return number + gate.unit if len(gate.unit) < 2 else f"{number} {gate.unit}"
