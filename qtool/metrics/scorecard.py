"""All that a model is judged by: a metric for each output, and the goals on them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from qtool.config.schema import Config
from qtool.errors import InputError
from qtool.feeds import Outputs
from qtool.metrics.classes import Classes, Probability
from qtool.metrics.goals import ACCURACY, AGREEMENT, DIVERGENCE, GOAL_TYPES, OWN, Goal, GoalType
from qtool.metrics.kinds import choose_readings, confirmed, recognize
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.recognition.clues import Clues, Evidence
from qtool.metrics.reference import Reference
from qtool.metrics.signal import Part, Signal, State

Kept = dict[str, Any]  # by metric
Tallied = dict[str, Tally]
Item = TypeVar("Item")
# How many calls of the reference it takes to tell the kinds, and how many may pass while an output stays empty.
_CLUE_CALLS, _MOST_CLUE_CALLS = 4, 64


def take_clues(items: Iterator[Item], outputs_of: Callable[[Item], Outputs]) -> list[Item]:
    """Take enough calls to recognise the outputs from. Empty outputs need more: a detector may find nothing."""
    taken: list[Item] = []
    empty: Counter[str] = Counter()
    for item in items:
        taken.append(item)
        empty.update(name for name, out in outputs_of(item).items() if isinstance(out, np.ndarray) and not out.size)
        if len(taken) >= min(_CLUE_CALLS + max(empty.values(), default=0), _MOST_CLUE_CALLS):
            break
    return taken


def stated_goals(config: Config) -> dict[GoalType, float]:
    return {known: limit for key, known in GOAL_TYPES.items() if (limit := getattr(config, key)) is not None}


class Scorecard:
    """The metrics and goals by which a model is compared with its reference.

    `readings` says how each output is read, and why. `metrics` has the headline first. `defaults` are the goals of the
    kinds, whether or not the config applies them.

    Caches can be far larger than all else, and nobody reads them, so they are compared only `with_caches`.
    """

    def __init__(
        self,
        reference: Reference,
        calls: Sequence[Call],
        state: Mapping[str, str],
        config: Config,
        own: OwnMetric | None = None,
        *,
        with_caches: bool = False,
    ) -> None:
        clues = Clues("", reference.heads, calls, state, reference.caches, reference.score_cutoff)
        self.readings, stated = choose_readings(clues, config.output_kinds), stated_goals(config)
        labelled = any(call.labels is not None for call in calls)
        for needed in (AGREEMENT, DIVERGENCE, ACCURACY):
            if needed in stated or (needed is ACCURACY and labelled):
                self._find_answers(needed, clues, config)
        self.metrics = [reading.metric for reading in self.readings]
        caches = [m for m in self.metrics if isinstance(m, State) and m.name in reference.caches]
        carried = [m for m in self.metrics if isinstance(m, State) and m.name in state]
        self.metrics = [metric for metric in self.metrics if with_caches or metric not in caches]
        self.metrics += [part for m in self.metrics if type(m) is Signal for part in reference.parts_of(m, calls)]
        self.judged = [metric for metric in self.metrics if metric not in (*caches, *carried)] or self.metrics
        self.labelled = next((metric.name for metric in self.metrics if metric.takes_labels), "") if labelled else ""
        self.metrics += [own] if own else []
        self.defaults = [
            Goal(GOAL_TYPES[key], limit, metric, default=True)
            for metric in self.judged
            for key, limit in config.kind_goals.get(metric.kind, metric.default_goals).items()
            if GOAL_TYPES[key].applies(metric)
        ]
        self.goals = [goal for known, limit in stated.items() for goal in self._stated(known, limit, own)]
        if config.default_goals and OWN not in stated:  # a goal that the user states takes the defaults' place
            covered = {goal.metric.name for goal in self.goals}
            self.goals += [goal for goal in self.defaults if goal.metric.name not in covered]

    def keep(self, wanted: Call) -> Kept:
        unlabelled = wanted._replace(labels=None)
        return {m.name: m.keep(wanted if m.name == self.labelled else unlabelled) for m in self.metrics}

    def fit(self, kept: Sequence[Kept]) -> None:
        self.metrics = [metric.fitted([one[metric.name] for one in kept]) for metric in self.metrics]

    def compare(self, kept: Kept, got: Outputs) -> Tallied:
        return {metric.name: metric.compare(kept[metric.name], got) for metric in self.metrics}

    def _find_answers(self, needed: GoalType, clues: Clues, config: Config) -> None:
        """If no output has the answers that a goal needs, read the first one that can hold classes as classes."""
        metrics = [reading.metric for reading in self.readings]
        if any(map(needed.applies, metrics)):
            return
        first, flag = metrics[0], "--labels" if needed is ACCURACY else needed.flag
        for index, metric in enumerate(metrics):
            if type(metric) is Signal and metric.name not in config.output_kinds:
                for option in recognize(replace(clues, name=metric.name), (Classes.kind, Probability.kind)):
                    if needed.applies(option.metric):
                        self.readings[index] = confirmed(option, Evidence("user", f"{flag} needs answers"))
                        return
        fact = (
            f"cannot be measured: output '{first.name}' is read as {first.kind}, and holds no classes or probabilities"
        )
        raise InputError(flag, fact, "use --min-sqnr, or say what an output holds with --output-kind NAME=KIND")

    def _stated(self, known: GoalType, limit: float, own: OwnMetric | None) -> Iterator[Goal]:
        metrics: list[Metric] = [m for m in (*self.judged, own) if m and known.applies(m)]
        if known is ACCURACY:
            metrics = [metric for metric in metrics if metric.name == self.labelled]
        if not metrics:
            raise InputError(known.flag, "applies to no output of this model", "drop it, or set --output-kind")
        return (
            Goal(known, limit, metric) for metric in metrics if known.key == "min_sqnr" or not isinstance(metric, Part)
        )


def summed(calls: Sequence[Tallied]) -> Tallied:
    """Add up the tallies of the calls that one feed led to."""
    return {name: sum((call[name] for call in calls[1:]), first) for name, first in calls[0].items()}
