"""Checks that two float models give the same outputs. To save memory, outputs are kept as sketches."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs, Workload
from qtool.graph.query import op_of
from qtool.numerics.fidelity import ErrorMeter, as_array
from qtool.numerics.sketch import Sketch
from qtool.passes.standard.half_precision import half_types, rounds_to_bfloat16
from qtool.runtime.session import RuntimeRefusal, Session, for_few_runs
from qtool.runtime.streamed import open_session

# Two float models agree far better than this; a wrong rewrite, or even int8, far worse.
EQUAL_DB, _EQUAL_HALF_DB, _EQUAL_BFLOAT_DB, _EQUAL_LABELS_DB = 60, 40, 30, 20
_RANKING = ("TopK", "NonMaxSuppression")


@dataclass(frozen=True)
class Expected:
    """A model's outputs on complete feeds. If the model ranks, they are sorted first, since near ties can swap."""

    feeds: tuple[Feed, ...]
    outputs: tuple[Mapping[str, Sketch], ...]
    floor: float
    ranks: bool

    @classmethod
    def of(cls, model: ir.Model, session: Session, feeds: Sequence[Feed], workload: Workload) -> Expected:
        """Run the model. Only a failure on the first feed raises RuntimeRefusal: later stages report the others."""
        ranks = any(op_of(node) in _RANKING for node in model.graph.all_nodes())
        whole: list[Feed] = []
        sketches = []
        head = 2 if workload.ordered else 1
        # A second call shows the model with a state that is not empty.
        first = itertools.islice(workload.calls(session.run, feeds[:head]), 2)
        for calls in (first, *(Workload().calls(session.run, [feed]) for feed in feeds[head:])):
            try:
                for feed, outputs in calls:
                    whole.append(feed)
                    sketches.append(_sketches(outputs, ranks))
            except RuntimeRefusal:
                if not whole:
                    raise
        return cls(tuple(whole), tuple(sketches), _floor(model), ranks)

    def shapes(self) -> dict[str, set[tuple[int, ...]]]:
        return {name: {each[name].shape for each in self.outputs} for first in self.outputs[:1] for name in first}

    def is_met_by(self, model: ir.Model, threads: int) -> bool:
        try:
            session = open_session(model, threads, for_few_runs)
            pairs = zip(self.feeds, self.outputs, strict=True)
            return all(self._same(wanted, _sketches(session.run(feed), self.ranks)) for feed, wanted in pairs)
        except RuntimeRefusal:
            return False

    def _same(self, wanted: Mapping[str, Sketch], got: Mapping[str, Sketch]) -> bool:
        for name, sketch in wanted.items():
            if sketch.shape != got[name].shape:
                return False
            meter = ErrorMeter()
            meter.add(sketch.values, got[name].values)
            if meter.sqnr_db < (self.floor if sketch.values.dtype.kind == "f" else _EQUAL_LABELS_DB):
                return False
        return True


def _floor(model: ir.Model) -> float:
    """The rewritten model lacks the rounding of activations to 16 bits."""
    halves = half_types(model)
    if ir.DataType.BFLOAT16 in halves and rounds_to_bfloat16(model):
        return _EQUAL_BFLOAT_DB
    return _EQUAL_HALF_DB if ir.DataType.FLOAT16 in halves else EQUAL_DB


def _sketches(outputs: Outputs, ranks: bool) -> dict[str, Sketch]:
    arrays = {name: as_array(output) for name, output in outputs.items()}
    return {name: Sketch.of(np.sort(a, axis=None).reshape(a.shape) if ranks else a) for name, a in arrays.items()}
