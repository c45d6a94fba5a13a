"""Outputs in which every number counts: signals, their parts, and state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.padding import real_key
from qtool.numerics.fidelity import ErrorMeter, as_array, folded, outsized

FLOOR_DB = 20.0  # the error is a tenth of the signal
# Most of a row's logits belong to classes that nobody reads, and a model can keep its answers at 15 dB.
LOGITS_FLOOR_DB = 10.0
_LONG_ROW, _SKETCH_WIDTH = 2048, 512


class KeptSignal(NamedTuple):
    values: Any
    counted: np.ndarray | None  # the entries that are neither padding nor another part's
    outsized: np.ndarray | None


@dataclass(frozen=True)
class Signal(Metric):
    """Values that dwarf the others would hide all error beside them, so `Outsized` judges those apart."""

    bounded: bool = False  # all of it lies from 0 to 1

    kind = "signal"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB}
    counts_every_number = True

    def counted(self, wanted: Call) -> np.ndarray | None:
        return real_entries(wanted.outputs, self.outputs[0])

    def keep(self, wanted: Call) -> Any:
        values = wanted.outputs[self.outputs[0]]
        if not isinstance(values, np.ndarray):
            return KeptSignal(values, None, None)
        return KeptSignal(values, self.counted(wanted), outsized(values))

    def compare(self, kept: Any, got: Outputs) -> Tally:
        wanted, found = kept.values, got[self.outputs[0]]
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind in "iu":  # levels, such as pixels, and not classes
            wanted, found = wanted.astype(np.float64), found.astype(np.float64)
        if isinstance(wanted, np.ndarray) and np.shape(found) == wanted.shape:
            counted = kept.counted
            if kept.outsized is not None:  # one that has lost its size is all noise here too
                large = kept.outsized & ((found == wanted) | (found / 2 * np.sign(wanted) > np.abs(wanted) / 4))
                counted = ~large if counted is None else counted & ~large
            if counted is not None:
                wanted, found = wanted[counted], found[counted]
        error = loss = ErrorMeter.of(wanted, found)
        if self.bounded:  # probabilities err only where the model hesitates; their roots show the other errors too
            loss = ErrorMeter.of(*(np.sqrt(np.sqrt(np.abs(side, dtype=np.float32))) for side in (wanted, found)))
        zeros = not error.signal and bool(np.isfinite(as_array(wanted).astype(float, copy=False)).any())
        return Tally(error.signal, error.noise, loss.noise, loss.signal, zeros)


@dataclass(frozen=True)
class Outsized(Signal):
    """The values that dwarf the others, each against its own size. They may be masks, or prices beside counts."""

    def keep(self, wanted: Call) -> tuple[tuple[int, ...], np.ndarray, np.ndarray] | None:
        values, real, large = super().keep(wanted)
        if large is None:
            return None
        large = large if real is None else large & real
        return values.shape, large, values[large]

    def compare(self, kept: Any, got: Outputs) -> Tally:
        if kept is None or np.shape(got[self.name]) != kept[0]:  # the signal counts a changed shape
            return Tally()
        wanted, found = kept[2].astype(np.float64), got[self.name][kept[1]]
        with np.errstate(all="ignore"):
            errors = np.where(found == wanted, 0, np.nan_to_num(found / wanted - 1, nan=1.0, posinf=1.0, neginf=1.0))
        noise = max(float(np.square(errors).sum()), len(wanted) * ErrorMeter.of(wanted, found).ratio)
        return Tally(len(wanted), noise, noise, len(wanted))


class _Sketch(NamedTuple):
    shape: tuple[int, ...]
    real: np.ndarray | None
    sums: np.ndarray
    power: float


@dataclass(frozen=True)
class RawScores(Signal):
    """Scores that are taken for classes, as plain numbers. Long rows are kept as sketches, to save memory."""

    def keep(self, wanted: Call) -> KeptSignal | _Sketch:
        kept, real = super().keep(wanted), wanted.outputs.get(real_key(self.name))
        values = kept.values
        is_long = isinstance(values, np.ndarray) and values.ndim > 1 and values.shape[-1] > _LONG_ROW
        if not is_long or kept.outsized is not None:
            return kept
        rows = values if real is None else values[real]
        return _Sketch(values.shape, real, folded(rows, _SKETCH_WIDTH), float(np.square(rows, dtype=np.float32).sum()))

    def compare(self, kept: KeptSignal | _Sketch, got: Outputs) -> Tally:
        if isinstance(kept, KeptSignal):
            return super().compare(kept, got)
        found, power = got[self.name], kept.power if np.isfinite(kept.power) else ErrorMeter.of(kept.sums, []).signal
        if found.shape != kept.shape:
            return Tally(power, power, power, power)
        noise = ErrorMeter.of(kept.sums, folded(found if kept.real is None else found[kept.real], _SKETCH_WIDTH)).noise
        return Tally(power, noise, noise, power)


@dataclass(frozen=True)
class RawTokenScores(RawScores):
    """The same where the graph shows a vocabulary, which justifies the floor of logits."""

    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": LOGITS_FLOOR_DB}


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


@dataclass(frozen=True, kw_only=True)
class Columns(Signal):
    """Some places along the last axis, whose values are far smaller than those of the others."""

    places: tuple[int, ...]

    def counted(self, wanted: Call) -> np.ndarray:
        shape, real = wanted.outputs[self.name].shape, super().counted(wanted)
        own = np.broadcast_to(np.isin(np.arange(shape[-1]), self.places), shape)
        return own if real is None else own & real


@dataclass(frozen=True)
class State(Signal):
    """An output that a later call reads. If the workload makes that call, only that call's outputs are judged."""

    kind = "state"


def real_entries(outputs: Outputs, name: str) -> np.ndarray | None:
    """Return where an output of the reference is not padding, or None if none of it is."""
    values, real = outputs[name], outputs.get(real_key(name))
    return None if real is None else np.broadcast_to(np.expand_dims(real, (*range(2, values.ndim),)), values.shape)


def origins_key(output: str) -> str:
    """Return the key under which a reference call holds the source of each element of a joined output."""
    return f"{output}\0origins"
