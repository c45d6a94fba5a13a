"""Scoring candidates against the float model's outputs, with the parts of a joined output scored apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs, Workload
from qtool.graph.query import name_of
from qtool.metrics.kinds import metric_for
from qtool.numerics.fidelity import ErrorMeter, decibels
from qtool.ops.patterns.joins import joined_from, origins
from qtool.runtime.session import Session
from qtool.runtime.trace import Tracer

_LEAST_MARGIN, _MOST_MARGIN = 1.12, 2.0  # 0.5 and 3 dB
_LIKE_MAGNITUDE = 4  # parts within this factor of each other are judged as one


@dataclass(frozen=True)
class Evaluation:
    """Noise power over signal power, for each output and each part of a joined one.

    `noise` is on the feeds kept aside. `least` is what the floor applies to: that with a small margin, or the noise
    on all feeds if that is more. A few feeds can make most of the noise: `upper` adds the uncertainty that this
    brings, and `steady` gives such feeds less say, to compare two candidates.
    """

    noise: dict[str, float]
    least: dict[str, float]
    upper: dict[str, float]
    steady: dict[str, float]

    @property
    def doubt(self) -> float:
        """How many dB two equally good candidates can differ by."""
        output = max(self.upper, key=self.upper.__getitem__)
        return 0.3 + (decibels(self.least[output]) - decibels(self.upper[output])) / 3

    @property
    def priority(self) -> dict[str, float]:
        return self.upper if any(self.upper.values()) else dict.fromkeys(self.noise, 1.0)

    def gain_over(self, other: Evaluation) -> float:
        """In dB, with the noisiest outputs counting most."""
        gains = {name: decibels(self.steady[name]) - decibels(other.steady[name]) for name in self.steady}
        weights = {name: self.noise[name] + other.noise[name] + 1e-20 for name in self.noise}
        return sum(gains[name] * weight for name, weight in weights.items()) / sum(weights.values())


class Evaluator:
    """The first `aside` feeds had no part in the ranges. The others can only count against a candidate."""

    def __init__(self, model: ir.Model, feeds: Sequence[Feed], aside: int, workload: Workload, threads: int) -> None:
        self.feeds, self.aside, self.workload, self.threads = feeds, aside, workload, threads
        joined = {name_of(value): found for value in model.graph.outputs if (found := joined_from(value))}
        tracer = Tracer(model, {name_of(value) for found in joined.values() for value in found}, threads)
        self._wanted: list[Outputs] = []
        self._labels: list[dict[str, np.ndarray]] = []
        shapes: dict[str, tuple[int, ...]] = {}

        def run(feed: Feed) -> Outputs:
            return tracer.run(feed, lambda name, array: shapes.update({name: array.shape}))

        for _, outputs in workload.calls(run, feeds):
            self._wanted.append(outputs)
            self._labels.append({name: origins(found[0], found, shapes) for name, found in joined.items()})
        self._parts = {name: self._group_parts(name, found) for name, found in joined.items()}
        self.names = [*self._wanted[0], *(part for parts in self._parts.values() for part in parts)]
        self._metrics = {name: metric_for([wanted[name] for wanted in self._wanted]) for name in self._wanted[0]}

    def score(self, model: ir.Model, count: int) -> Evaluation:
        """On the first `count` feeds."""
        plain: dict[str, list[ErrorMeter]] = {name: [] for name in self.names}
        smooth: dict[str, list[ErrorMeter]] = {name: [] for name in self.names}
        for output, name, wanted, got in self._pairs(Session(model, self.threads), count):
            tally = self._metrics[output].compare(wanted, got)
            plain[name].append(tally.error)
            smooth[name].append(tally.loss)
        noise = {name: _ratio(meters[: self.aside]) for name, meters in plain.items()}
        least = {name: max(noise[name] * _LEAST_MARGIN, _ratio(meters)) for name, meters in plain.items()}
        upper = {name: max(least[name], _ratio(meters) * _uncertainty(meters)) for name, meters in plain.items()}
        return Evaluation(noise, least, upper, {name: _ratio(meters, power=0.5) for name, meters in smooth.items()})

    def _pairs(self, session: Session, count: int) -> Iterator[tuple[str, str, Any, Any]]:
        results = self.workload.calls(session.run, self.feeds[:count])
        for (_, got), wanted, labels in zip(results, self._wanted, self._labels, strict=False):
            for name, output in wanted.items():
                yield name, name, output, got[name]
                for part, members in self._parts.get(name, {}).items():
                    if np.shape(got[name]) == output.shape:
                        chosen = np.isin(labels[name], members)
                        yield name, part, output[chosen], got[name][chosen]

    def _group_parts(self, output: str, values: list[ir.Value]) -> dict[str, list[int]]:
        power, count = np.zeros(len(values)), np.zeros(len(values))
        for wanted, labels in zip(self._wanted, self._labels, strict=True):
            squares = np.square(np.nan_to_num(wanted[output], posinf=0, neginf=0), dtype=np.float64)
            power += np.bincount(labels[output].ravel(), squares.ravel(), len(values))
            count += np.bincount(labels[output].ravel(), minlength=len(values))
        groups: dict[str, list[int]] = {}
        least = math.inf
        for magnitude, index in sorted(
            ((math.sqrt(power[i] / count[i]), i) for i in np.flatnonzero(power)), reverse=True
        ):
            if magnitude < least:
                least, members = magnitude / _LIKE_MAGNITUDE, groups.setdefault(f"{output} ({values[index].name})", [])
            members.append(int(index))
        return groups if len(groups) > 1 else {}


def _ratio(meters: list[ErrorMeter], power: float = 1) -> float:
    if not meters:
        return 0.0
    noise = float(np.mean([meter.noise**power for meter in meters])) ** (1 / power)
    return ErrorMeter(float(np.mean([meter.signal for meter in meters])), noise).ratio


def _uncertainty(meters: list[ErrorMeter]) -> float:
    """Two standard errors of the mean noise, as a factor. A single feed says little."""
    noise = np.array([meter.noise for meter in meters])
    if len(noise) < 2 or not noise.any():
        return _MOST_MARGIN
    return float(np.clip(1 + 2 * noise.std(ddof=1) / noise.mean() / math.sqrt(len(noise)), _LEAST_MARGIN, _MOST_MARGIN))
