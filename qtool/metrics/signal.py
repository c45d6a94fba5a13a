"""Outputs in which every number counts: signals, the parts of joined ones, embeddings and state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.padding import real_key
from qtool.numerics.fidelity import ErrorMeter, as_array, mask_entries

FLOOR_DB = 20.0  # the error is a tenth of the signal


class _KeptSignal(NamedTuple):
    values: Any
    counted: np.ndarray | None  # the entries that are neither padding nor another part's
    masks: np.ndarray | None


@dataclass(frozen=True)
class Signal(Metric):
    bounded: bool = False  # all of it lies from 0 to 1

    kind = "signal"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB}

    def counted(self, wanted: Call) -> np.ndarray | None:
        values = wanted.outputs[self.outputs[0]]
        real = wanted.outputs.get(real_key(self.outputs[0]))
        return None if real is None else np.broadcast_to(np.expand_dims(real, (*range(2, values.ndim),)), values.shape)

    def keep(self, wanted: Call) -> _KeptSignal:
        values = wanted.outputs[self.outputs[0]]
        if not isinstance(values, np.ndarray):
            return _KeptSignal(values, None, None)
        return _KeptSignal(values, self.counted(wanted), mask_entries(values))

    def compare(self, kept: _KeptSignal, got: Outputs) -> Tally:
        wanted, found = kept.values, got[self.outputs[0]]
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind in "iu":  # levels, such as pixels, and not classes
            wanted, found = wanted.astype(np.float64), found.astype(np.float64)
        if isinstance(wanted, np.ndarray) and np.shape(found) == wanted.shape:
            counted = kept.counted
            if kept.masks is not None:  # a mask that is still one is no signal; one that is lost is all noise
                intact = kept.masks & ((found == wanted) | (found / 2 * np.sign(wanted) > np.abs(wanted) / 4))
                counted = ~intact if counted is None else counted & ~intact
            if counted is not None:
                wanted, found = wanted[counted], found[counted]
        error = loss = ErrorMeter.of(wanted, found)
        if self.bounded:  # probabilities err only where the model hesitates; their roots show the other errors too
            loss = ErrorMeter.of(*(np.sqrt(np.sqrt(np.abs(side, dtype=np.float32))) for side in (wanted, found)))
        zeros = not error.signal and bool(np.isfinite(as_array(wanted).astype(float, copy=False)).any())
        return Tally(error.signal, error.noise, loss.noise, loss.signal, zeros)


@dataclass(frozen=True, kw_only=True)
class Part(Signal):
    """Some of the tensors that an output is joined from. Small scores must not hide behind large boxes."""

    whole: str
    members: tuple[int, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.whole,)

    def counted(self, wanted: Call) -> np.ndarray:
        own, real = np.isin(wanted.outputs[origins_key(self.whole)], self.members), super().counted(wanted)
        return own if real is None else own & real


@dataclass(frozen=True)
class Embedding(Signal):
    """Vectors along the last axis. Their agreement is their mean cosine similarity."""

    kind = "embedding"
    answers_are = "vectors"

    def compare(self, kept: _KeptSignal, got: Outputs) -> Tally:
        tally, wanted, found = super().compare(kept, got), kept.values, got[self.name]
        real = slice(None) if kept.counted is None else kept.counted[..., 0]
        finite = np.isfinite(wanted[real]).all(-1) & bool(wanted.size)
        tally.answers = tally.changed = int(finite.sum())
        if found.shape == wanted.shape:
            a, b = (side[real][finite].astype(np.float32) for side in (wanted, found))
            lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
            cosines = np.where(lengths > 0, (a * b).sum(-1) / np.maximum(lengths, 1e-30), (a == b).all(-1))
            tally.changed = float(np.sum(1 - np.nan_to_num(cosines).clip(0, 1), dtype=np.float64))
        tally.at_risk = tally.changed
        return tally


@dataclass(frozen=True)
class State(Signal):
    """An output that a later call reads. If the workload makes that call, only that call's outputs are judged."""

    kind = "state"


def origins_key(output: str) -> str:
    """Return the key under which a reference call holds the source of each element of a joined output."""
    return f"{output}\0origins"
