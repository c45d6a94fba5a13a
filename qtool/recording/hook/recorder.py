"""One process's sample of one model's feeds."""

from __future__ import annotations

import threading
import time
from typing import Hashable, Mapping, NamedTuple

import numpy as np

from .sampling import MAX_SWITCH_VALUES, VARIES, Candidate, SampleLimits, Traits, choose, digest_of, rank_of
from .staging import StagedModel, unique_name
from .tensors import Tensor, arrays_of, check_values, checksums_of, traits_of

_COUNTED_SINGLY, _COUNTED_EVERY = 1000, 100  # a write for each run would slow a long loop over a tiny model
_TIME_STEP = 1.02  # so that the time is about right even for a process that ends without warning


class Pending(NamedTuple):
    """A feed that is worth keeping, if the model accepts it."""

    candidate: Candidate
    arrays: Mapping[str, np.ndarray]


class _StepKind:
    def __init__(self, seed: int) -> None:
        self.seed, self.seen = seed, 0
        self.cutoff = 1.0  # the lowest rank that has lost its place


class Recorder:
    def __init__(self, staged: StagedModel, limits: SampleLimits) -> None:
        self.staged, self._limits = staged, limits
        self._name, self._lock = unique_name(), threading.RLock()
        self._runs, self._seconds, self._written_seconds = 0, 0.0, 0.0
        self._kept: list[Candidate] = []
        self._kinds: dict[Hashable, _StepKind] = {}
        self._values: dict[str, set[str]] = {}
        self._varying: set[str] = set()
        self.stopped = not limits.feeds  # runs are still counted

    def consider(self, tensors: Mapping[str, Tensor], copy: bool) -> Pending | None:
        """Return the feed if it belongs in the sample. Set `copy` if the coming run may overwrite its inputs."""
        traits, size = traits_of(tensors)
        with self._lock:
            self._note_values(traits)
            key = self._key(traits)
            if key not in self._kinds:
                # Seeded by the data, or many short processes would all keep the same steps.
                self._kinds[key] = _StepKind(digest_of(checksums_of(arrays_of(tensors, copy=False))))
            kind = self._kinds[key]
            kind.seen += 1
            rank = rank_of(kind.seen, kind.seed)
            if rank >= kind.cutoff:
                return None
        arrays = arrays_of(tensors, copy)
        checksums = checksums_of(arrays)
        digest = digest_of(checksums)
        if any(digest == kept.digest for kept in self._kept):
            return None
        check_values(arrays)
        return Pending(Candidate(unique_name(), traits, rank, size, checksums, digest, time.time_ns()), arrays)

    def keep(self, pending: Pending) -> None:
        """Add a feed to the sample once its run has succeeded, and delete those that it displaces."""
        with self._lock:
            offered = [*self._kept, pending.candidate]
            chosen = choose(offered, self._limits, self._varying)
            names = {candidate.name for candidate in chosen}
            if pending.candidate.name in names:
                self.staged.add(pending.candidate, pending.arrays, self._kept)
            self._kept = chosen
            digests = {candidate.digest for candidate in chosen}
            for dropped in (candidate for candidate in offered if candidate.name not in names):
                self.staged.remove(dropped)
                kind = self._kinds.get(self._key(dropped.traits))
                if kind and dropped.digest not in digests:
                    kind.cutoff = min(kind.cutoff, dropped.rank)

    def count_run(self, seconds: float) -> None:
        with self._lock:
            self._runs += 1
            self._seconds += seconds
            if self._seconds > _TIME_STEP * self._written_seconds:
                self.write_count()
            elif self._runs <= _COUNTED_SINGLY or self._runs % _COUNTED_EVERY == 0:
                self.staged.count_runs(self._name, self._runs)

    def write_count(self) -> None:
        self.staged.count_runs(self._name, self._runs)
        self.staged.count_seconds(self._name, self._seconds)
        self._written_seconds = self._seconds

    def _key(self, traits: Traits) -> Hashable:
        return traits.branch(self._varying), traits.sizes

    def _note_values(self, traits: Traits) -> None:
        for name, value in traits.scalars.items():
            if name not in self._varying:
                self._values.setdefault(name, set()).add(value)
                if len(self._values[name]) > MAX_SWITCH_VALUES:
                    self._varying.add(name)
            if name in self._varying:
                traits.scalars[name] = VARIES
