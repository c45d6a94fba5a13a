"""What a recognizer is given, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from qtool.metrics.metric import Call, Metric
from qtool.ops.patterns.heads import Head

_ROUNDING = 1e-5  # onnxruntime's Sigmoid can end a little outside its range


@dataclass(frozen=True)
class Clues:
    """What is known of the output `name`: the nodes that make it, and its values on a few calls."""

    name: str
    heads: Mapping[str, Head]  # of all outputs
    calls: Sequence[Call]
    state: Mapping[str, str]  # the outputs that are carried into a later call
    caches: Collection[str]  # the outputs that hold a decoder's keys and values
    score_cutoff: float = 0.0  # below which a detector returns no row

    @property
    def head(self) -> Head:
        return self.heads[self.name]

    @property
    def values(self) -> list[Any]:
        return [call.outputs[self.name] for call in self.calls]

    @property
    def floats(self) -> list[np.ndarray]:
        """Return the output's values that are not empty, or none unless all are arrays of floats."""
        arrays = [value for value in self.values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
        return [array for array in arrays if array.size] if len(arrays) == len(self.calls) else []


class Evidence(NamedTuple):
    """Why an output is read in some way. Evidence from a name or from values is a guess."""

    source: Literal["user", "graph", "workload", "name", "values"]
    fact: str


class Reading(NamedTuple):
    """One way to read an output. Without `evidence`, the values allow it and nothing suggests it."""

    metric: Metric
    evidence: Evidence | None = None


def in_unit_range(arrays: list[np.ndarray]) -> bool:
    """Return whether the arrays hold numbers and all lie from 0 to 1. NaN is ignored."""
    ends = [float(end.reduce(array, None)) for array in arrays if array.size for end in (np.fmin, np.fmax)]
    ends = [end for end in ends if not np.isnan(end)]
    return bool(ends) and min(ends) >= -_ROUNDING and max(ends) <= 1 + _ROUNDING
