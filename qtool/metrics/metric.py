"""What a metric is, and the plainest one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qtool.numerics.fidelity import ErrorMeter


@dataclass(frozen=True)
class Tally:
    """One call's comparison. `error` gives the SQNR, and `loss` steers the search."""

    error: ErrorMeter
    loss: ErrorMeter


class Metric:
    """For a signal: every number counts by its square."""

    def suits(self, outputs: Sequence[Any]) -> bool:
        return True

    def compare(self, wanted: Any, got: Any) -> Tally:
        error = _meter(wanted, got)
        return Tally(error, error)


class Probability(Metric):
    """Probabilities err only where the model hesitates. Their roots show the error in the others too."""

    def suits(self, outputs: Sequence[Any]) -> bool:
        floats = all(isinstance(output, np.ndarray) and output.dtype.kind == "f" for output in outputs)
        return floats and all(output.min(initial=0) >= 0 and output.max(initial=0) <= 1 for output in outputs)

    def compare(self, wanted: Any, got: Any) -> Tally:
        roots = (np.sqrt(np.sqrt(np.abs(side, dtype=np.float32))) for side in (wanted, got))
        return Tally(_meter(wanted, got), _meter(*roots))


def _meter(wanted: Any, got: Any) -> ErrorMeter:
    meter = ErrorMeter()
    meter.add(wanted, got)
    return meter
