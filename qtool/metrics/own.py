"""The user's own metric: a function of both models' outputs and the feed, for which higher is better."""

import copy
import math
import numbers
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qtool.data.scripts import output_to_stderr
from qtool.errors import InputError
from qtool.feeds import Feed, Outputs
from qtool.metrics.metric import Call, Metric, Tally

MetricFunction = Callable[[Outputs, Outputs, Feed], Any]
_CONTRACT = (
    "it is called as function(outputs, reference, feed), with three dicts of arrays, and must return a finite number"
)


@dataclass(frozen=True)
class OwnMetric(Metric):
    """Scores outputs with the user's function. `name` is what the user called it."""

    function: MetricFunction
    model_outputs: tuple[str, ...]

    kind = "metric"
    has_sqnr = False

    def keep(self, wanted: Call) -> tuple[Call, float]:
        call = wanted._replace(outputs={name: wanted.outputs[name] for name in self.model_outputs})
        return call, self._score(call.outputs, call, "the float model")

    def compare(self, kept: tuple[Call, float], got: Outputs) -> Tally:
        wanted, before = kept
        after = self._score(got, wanted, "a quantized model")
        return Tally(scored=1, before=before, after=after, drop_at_risk=before - after)

    def _score(self, outputs: Outputs, wanted: Call, whose: str) -> float:
        subject = f"--metric {self.name}"
        try:
            # Copies, because the same arrays are compared again and again.
            with output_to_stderr():  # standard output is for results
                score = self.function(*map(copy.deepcopy, (outputs, wanted.outputs, wanted.feed)))
        except (Exception, SystemExit) as error:
            inside = traceback.extract_tb(error.__traceback__)[1:2]
            where = "".join(f" in line {frame.lineno}" for frame in inside)
            fact = f"raised {type(error).__name__}{where} on {whose} ({_one_line(str(error), 200)})"
            raise InputError(subject, fact, _CONTRACT) from error
        if isinstance(score, np.ndarray | np.generic) and score.size == 1:
            score = score.item()
        if not isinstance(score, numbers.Real) or not math.isfinite(score):
            raise InputError(subject, f"returned {_one_line(repr(score), 60)} for {whose}", _CONTRACT)
        return float(score)


def _one_line(text: str, most: int) -> str:
    return " ".join(text.split())[:most]
