"""Which metric judges an output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtool.metrics.metric import Metric, Probability

METRICS = (Probability(), Metric())


def metric_for(outputs: Sequence[Any]) -> Metric:
    return next(metric for metric in METRICS if metric.suits(outputs))
