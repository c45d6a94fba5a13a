"""Compares a model's outputs with the reference's, by the scorecard that `quantize` uses."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qtool.analysis.execution.inspected import InspectedModel, running_on
from qtool.analysis.fidelity.changes import ChangeLog
from qtool.analysis.fidelity.comparison import ChangedAnswer, OutputError
from qtool.analysis.fidelity.distance import Distance
from qtool.analysis.fidelity.regrouped import Regrouped
from qtool.config.schema import Config
from qtool.data.regroup import shapes_of
from qtool.errors import InputError, Refuse, refuse
from qtool.feeds import Feed, Feeds, Outputs, Run
from qtool.graph.load import ModelFile
from qtool.metrics.assessment import Assessment, assess
from qtool.metrics.batches import Sampled
from qtool.metrics.classes import Classes
from qtool.metrics.detections import Detections
from qtool.metrics.metric import Call
from qtool.metrics.own import OwnMetric
from qtool.metrics.reference import Reference
from qtool.metrics.scorecard import Scorecard, Tallied, summed, take_clues
from qtool.metrics.signal import real_entries
from qtool.numerics.fidelity import as_array
from qtool.passes.padding.packing import zeroes_padding
from qtool.progress import track

Episode = list[tuple[Feed, Outputs]]


@dataclass(frozen=True)
class Criteria:
    """What the user asked to judge by. `labels` has one for each sample that the feeds give."""

    config: Config
    own: OwnMetric | None = None
    labels: np.ndarray | None = None
    unused: Refuse = refuse


def compare_outputs(
    inspected: InspectedModel, original: ModelFile, feeds: Feeds, criteria: Criteria
) -> tuple[Assessment, tuple[OutputError, ...], tuple[ChangedAnswer, ...], tuple[str, ...]]:
    """Also return the flag that settles each guess that a missed goal rests on."""
    skips = criteria.config.skip_padding or zeroes_padding(inspected.model)
    reference = Reference(original.model, inspected.threads, skip_padding=skips)
    pairs = _episode_pairs(feeds, (reference.run, original.path), (inspected.session.run, inspected.path))
    first = take_clues(pairs, lambda pair: pair[1][0][1])
    clues = [Call(*wanted[0], criteria.labels) for _, wanted, _ in first]
    carried = feeds.workload.carried(feeds)
    scorecard = Scorecard(
        reference, clues, carried, criteria.config, criteria.own, with_caches=True, unused=criteria.unused
    )
    del clues
    labels, log = _LabelQueue(scorecard, criteria.labels), ChangeLog(scorecard, feeds)
    # Rows that are matched as a set have no distance number by number.
    as_set = {
        name
        for r in scorecard.readings
        if r.is_certain and isinstance(r.metric, Detections)
        for name in r.metric.outputs
    }
    distances = {
        name: Distance()
        for name, ending in reference.endings.items()
        if name not in as_set and not (as_set and ending.follows_selection)
    }
    regrouped = Regrouped(inspected, reference, scorecard, feeds)
    tallied: list[Tallied] = []
    for given, wanted, got in itertools.chain((first.pop(0) for _ in range(len(first))), pairs):
        calls = [Call(feed, outputs, labels.take(outputs)) for feed, outputs in wanted]
        kept, tallies = [scorecard.keep(call) for call in calls], []
        for call, own, (_, outputs) in zip(calls, kept, got, strict=True):
            tallies.append(scorecard.compare(own, outputs))
            for name, distance in distances.items():
                distance.add(call.outputs[name], outputs[name], real_entries(call.outputs, name))
        log.add(calls[0], tallies)
        tallied.append(summed(tallies))
        regrouped.add(Sampled(given, kept, shapes_of([call.outputs for call in calls], reference.endings)), tallied[-1])
    labels.check_all_taken()

    found = regrouped.added_to(assess(scorecard, tallied))
    errors = tuple(
        OutputError(
            **vars(output),
            cosine=distances[output.name].cosine if output.name in distances else None,
            max_error=distances[output.name].largest if output.name in distances else None,
            compared=bool(output.answers or any(reading.sqnr_db is not None for reading in output.readings)),
        )
        for output in found.outputs
    )
    missed = {goal.output for goal in found.goals if not goal.passed}
    guesses = (scorecard.guess_behind(metric) for metric in scorecard.judged if metric.name in missed)
    return found, errors, log.changes(), tuple(dict.fromkeys(guess.flag for guess in guesses if guess))


def _episode_pairs(feeds: Feeds, *models: tuple[Run, Path]) -> Iterator[tuple[Feed, Episode, Episode]]:
    """Yield each feed with both models' calls, reading the data once. Each keeps its own state, so drift shows."""
    current: list[Feed] = []

    def stream(run: Run, path: Path) -> Iterator[Episode]:
        with running_on(path, feeds):
            yield from feeds.workload.episodes(run, (current[0] for _ in itertools.count()))

    streams = [stream(*model) for model in models]
    for feed in track(feeds, "Comparing outputs", feeds.count):
        current[:] = [feed]
        yield feed, next(streams[0]), next(streams[1])


class _LabelQueue:
    """Gives each call as many labels as it has answers."""

    def __init__(self, scorecard: Scorecard, labels: np.ndarray | None) -> None:
        self._metric, self._left = scorecard.labelled, labels

    def take(self, outputs: Outputs) -> np.ndarray | None:
        if self._metric is None or self._left is None:
            return None
        output = outputs[self._metric.name]
        count = len(self._metric.rows(output)) if isinstance(self._metric, Classes) else as_array(output).size
        taken, self._left = self._left[:count], self._left[count:]
        return taken

    def check_all_taken(self) -> None:
        if self._metric is not None and self._left is not None and len(self._left):
            fact = f"output '{self._metric.name}' gives no answer for the last {len(self._left):,} labels"
            raise InputError("--labels", fact, "use labels with a classifier only")
