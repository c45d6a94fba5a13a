"""All that a model is judged by: the metrics of each output, and the goals on them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qtool.config.schema import Config
from qtool.errors import InputError, Refuse, nearest, refuse
from qtool.feeds import Outputs
from qtool.metrics.classes import Classes
from qtool.metrics.embedding import KEPT_NEIGHBOURS, Embedding
from qtool.metrics.goals import (
    ACCURACY,
    AGREEMENT,
    DIVERGENCE,
    GOAL_TYPES,
    NEIGHBOURS,
    NEIGHBOURS_BY_AGREEMENT,
    OWN,
    RARE_AGREEMENT,
    SQNR,
    VERY_RARE_AGREEMENT,
    Goal,
    GoalType,
)
from qtool.metrics.kinds import read_outputs, recognize
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.recognition.clues import Clues, Evidence, Reading
from qtool.metrics.reference import Reference
from qtool.metrics.signal import Signal, State
from qtool.metrics.yes_no import Probability, Sides

Kept = dict[Hashable, Any]  # by the key of each metric
Tallied = dict[Hashable, Tally]
Item = TypeVar("Item")
# How many calls of the reference it takes to tell the kinds, and how many may pass while an output stays empty.
_CLUE_CALLS, _MOST_CLUE_CALLS = 4, 64
# All changes fall on the rare answers, so these may change this many times as often as answers in general.
_RARE_CHANGES = 2.5
_SET_KIND = "drop it, or set --output-kind"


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


class Guess(NamedTuple):
    fact: str
    flag: str  # that settles it


def _is_guessed(reading: Reading) -> bool:
    return not reading.is_certain and not reading.metric.aspect and reading.metric.kind != Signal.kind


class Scorecard:
    """The metrics and goals by which a model is compared with its reference.

    `readings` says how each output is read, and why. `metrics` has the headline first. `defaults` are the goals of the
    kinds, whether or not the config applies them.

    `carried` has the outputs that later calls read. A carried cache can be far larger than all else and has no goal, so
    it is compared only `with_caches`. `unused` gets the error for a kind or a goal that no output takes.
    """

    def __init__(
        self,
        reference: Reference,
        calls: Sequence[Call],
        carried: Collection[str],
        config: Config,
        own: OwnMetric | None = None,
        *,
        with_caches: bool = False,
        unused: Refuse = refuse,
    ) -> None:
        clues, stated = Clues("", reference.endings, calls, carried, reference.cache), stated_goals(config)
        labelled = any(call.labels is not None for call in calls)
        self.padding = reference.padding.evidence  # it fills as the reference runs
        kinds = {name: kind for name, kind in config.output_kinds.items() if name in clues.endings}
        for name in (name for name in config.output_kinds if name not in kinds):
            unused(InputError(f"--output-kind {name}", "names no output of the model", nearest(name, clues.endings)))
        self.readings = read_outputs(clues, kinds, reference.joins, {})
        for needed in (AGREEMENT, DIVERGENCE, ACCURACY, NEIGHBOURS):
            is_needed = needed in stated or (needed is ACCURACY and labelled)
            is_met = any(needed.applies(r.metric) for r in self.readings if not isinstance(r.metric, Sides))
            if is_needed and not is_met and unused is refuse:
                self.readings = read_outputs(clues, kinds, reference.joins, self._hint(needed, clues, kinds))
            elif is_needed and not is_met:  # among several models, the goal is no sign of what this one's output holds
                unused(InputError(needed.flag, "applies to no output of these models", _SET_KIND))
                del stated[needed]
        self.judged = [r.metric for r in self.readings if not (isinstance(r.metric, State) and r.left_out)]
        self.metrics = [
            r.metric
            for r in self.readings
            if with_caches or r.metric.name not in reference.cache.fed_back or r.metric in self.judged
        ]
        self.labelled = next((metric for metric in self.metrics if metric.takes_labels), None) if labelled else None
        self.metrics += [own] if own else []
        self.defaults = [goal for metric in self.judged for goal in _default_goals(metric, config)]
        self.goals: list[Goal] = []
        for known, limit in stated.items():
            if not (goals := list(self._stated(known, limit, own, stated))):
                unused(InputError(known.flag, "applies to no output of this model", _SET_KIND))
            self.goals += goals
        if config.default_goals and OWN not in stated:
            self.goals += [goal for goal in self.defaults if not self._is_replaced(goal)]

    def keep(self, wanted: Call) -> Kept:
        unlabelled, labelled = wanted._replace(labels=None), self.labelled and self.labelled.key
        return {m.key: m.keep(wanted if m.key == labelled else unlabelled) for m in self.metrics}

    def fit(self, kept: Sequence[Kept]) -> None:
        self.metrics = [metric.fitted([one[metric.key] for one in kept]) for metric in self.metrics]

    def compare(self, kept: Kept, got: Outputs) -> Tallied:
        return {metric.key: metric.compare(kept[metric.key], got) for metric in self.metrics}

    def reading_of(self, metric: Metric) -> Reading | None:
        return next((reading for reading in self.readings if reading.metric.key == metric.key), None)

    def guess_behind(self, metric: Metric) -> Guess | None:
        """Return the guess by which the metric's output is more than a plain signal, if there is one."""
        own = [reading for reading in self.readings if metric.outputs[0] in reading.metric.outputs]
        first, evidence = own[0][:2] if own else (metric, None)
        if evidence is None or type(first) is Signal or not any(_is_guessed(reading) for reading in own):
            return None
        kinds = "|".join(dict.fromkeys([*(reading.metric.kind for reading in own), Signal.kind]))
        return Guess(
            f"'{first.name}' is read as {first.kind}, since {evidence.fact}", f"--output-kind {first.name}={kinds}"
        )

    def _hint(self, needed: GoalType, clues: Clues, kinds: Mapping[str, str]) -> dict[str, Reading]:
        """Return a reading with the answers that a goal needs, of the first plain signal that can hold them."""
        first, flag = self.readings[0].metric, "--labels" if needed is ACCURACY else needed.flag
        wanted = (Embedding.kind,) if needed is NEIGHBOURS else (Classes.kind, Probability.kind)
        for metric in (reading.metric for reading in self.readings):
            if type(metric) is Signal and metric.name not in kinds:
                for option in recognize(clues.of(metric.name), wanted):
                    if needed.applies(option.metric):
                        return {metric.name: option._replace(evidence=Evidence("values", f"{flag} needs such answers"))}
        holds = "vectors" if needed is NEIGHBOURS else "classes or probabilities"
        fact = f"cannot be measured: output '{first.name}' is read as {first.kind}, and holds no {holds}"
        raise InputError(flag, fact, "use --min-sqnr, or say what an output holds with --output-kind NAME=KIND")

    def _stated(
        self, known: GoalType, limit: float, own: OwnMetric | None, stated: Collection[GoalType]
    ) -> Iterator[Goal]:
        metrics: list[Metric] = [m for m in (*self.judged, own) if m and known.applies(m)]
        if known is ACCURACY:
            metrics = [metric for metric in metrics if metric is self.labelled]
        for metric in metrics:
            yield Goal(known, limit, metric)
            if known is AGREEMENT and RARE_AGREEMENT.applies(metric):
                # Where the background is nearly all, the user's limit can only be meant for the other answers.
                yield Goal(VERY_RARE_AGREEMENT, limit, metric)
                yield Goal(RARE_AGREEMENT, _limit_on_rare(limit), metric)
            # An embedding's agreement is a cosine, and no int8 model keeps as many neighbours as cosines reach percent.
            if known is AGREEMENT and NEIGHBOURS.applies(metric) and NEIGHBOURS not in stated:
                yield Goal(NEIGHBOURS_BY_AGREEMENT, min(limit, KEPT_NEIGHBOURS), metric)

    def _is_replaced(self, default: Goal) -> bool:
        """Return whether a stated goal takes this one's place.

        It does so for all of an output only where the user must have meant that output, whatever the guesses are.
        """
        stated, name = [goal for goal in self.goals if not goal.default], default.metric.name
        for goal in (goal for goal in stated if goal.metric.name == name):
            reading = self.reading_of(goal.metric)
            is_sole = all(other.metric.name == name for other in stated if other.type.key == goal.type.key)
            is_meant = goal.type is SQNR or is_sole or bool(reading and reading.is_certain)
            is_part = default.metric.aspect and default.metric.has_sqnr and not goal.type.applies(default.metric)
            if goal.type.key == default.type.key or (is_meant and not is_part):
                return True
        return False


def _default_goals(metric: Metric, config: Config) -> Iterator[Goal]:
    for key, limit in config.kind_goals.get(metric.kind, metric.default_goals).items():
        if GOAL_TYPES[key].applies(metric):
            yield Goal(GOAL_TYPES[key], limit, metric, default=True)
        if key == AGREEMENT.key and RARE_AGREEMENT.applies(metric):
            yield Goal(RARE_AGREEMENT, _limit_on_rare(limit), metric, default=True)


def _limit_on_rare(limit: float) -> float:
    return max(round(100 - _RARE_CHANGES * (100 - limit), 6), 0)


def summed(calls: Sequence[Tallied]) -> Tallied:
    """Add up the tallies of the calls that one feed led to."""
    return {name: sum((call[name] for call in calls[1:]), first) for name, first in calls[0].items()}
