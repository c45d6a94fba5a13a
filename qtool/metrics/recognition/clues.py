"""What a recognizer is given, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from qtool.feeds import Cache
from qtool.metrics.metric import Call, Metric
from qtool.ops.patterns.heads import Ending, Head

_ROUNDING = 1e-5  # onnxruntime's Sigmoid can end a little outside its range


@dataclass(frozen=True)
class Clues:
    """What is known of the output `name`: the nodes that make it, and its values on a few calls."""

    name: str
    endings: Mapping[str, Ending]  # of all outputs
    calls: Sequence[Call]
    carried: Collection[str] = ()  # the outputs that a later call on this data reads
    cache: Cache = field(default_factory=Cache)

    def of(self, name: str) -> Self:
        return replace(self, name=name)

    @property
    def ending(self) -> Ending:
        return self.endings[self.name]

    @property
    def head(self) -> Head:
        return self.ending.head

    @property
    def values(self) -> list[Any]:
        return [call.outputs[self.name] for call in self.calls]

    @property
    def floats(self) -> list[np.ndarray]:
        """Return the output's values that are not empty, or none unless all are arrays of floats."""
        arrays = [value for value in self.values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
        return [array for array in arrays if array.size] if len(arrays) == len(self.calls) else []


class Evidence(NamedTuple):
    """Why an output is read in some way."""

    source: Literal["user", "graph", "workload", "name", "values"]
    fact: str

    @property
    def is_guess(self) -> bool:
        return self.source in ("name", "values")


class Reading(NamedTuple):
    """One way to read an output. Without `evidence`, the values allow it and nothing suggests it.

    `left_out` says what it does not compare. Unless the evidence is a guess, no other reading makes up for that.
    """

    metric: Metric
    evidence: Evidence | None = None
    left_out: str = ""

    @property
    def is_certain(self) -> bool:
        return self.evidence is not None and not self.evidence.is_guess


def in_unit_range(arrays: list[np.ndarray]) -> bool:
    """Return whether the arrays hold numbers and all lie from 0 to 1. NaN is ignored."""
    ends = [float(end.reduce(array, None)) for array in arrays if array.size for end in (np.fmin, np.fmax)]
    ends = [end for end in ends if not np.isnan(end)]
    return bool(ends) and min(ends) >= -_ROUNDING and max(ends) <= 1 + _ROUNDING
