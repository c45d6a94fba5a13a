"""Leaving in float what int8 would slow down: by the cost model, or by the clock."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from qtool.config.schema import FLOAT, Choice, Choices
from qtool.feeds import Feed
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.progress import track
from qtool.runtime.session import Session
from qtool.runtime.timing import alternate
from qtool.search.candidates import Candidates
from qtool.search.regions import Regions, Switch
from qtool.targets.target import Target

_SLOWER = "int8 would not be faster here, counting the passes that convert to it and back"
_TIMED_SLOWER = "int8 was not faster here when timed on the CPU that made this model"
# From a CPU on which int8 kernels are nearly free, to one on which they never pay.
_INT8_FACTORS = (1.0, 0.01, 0.35, 0.6, 1.5, 2.2, 1e3)
_CLEARLY_FASTER = 1.02


class SpeedModel:
    """Nodes for which the user set a path stay as they are."""

    def __init__(
        self, candidates: Candidates, requested: Choices, sizes: Sizes, target: Target, *, decides: bool
    ) -> None:
        self._candidates, self._decides = candidates, decides
        self._work = {name: multiply_adds(known.node, sizes) for name, known in candidates.info.items()}
        self.regions = Regions(candidates.info, candidates.plan(requested), sizes, target)
        self.pinned = {name for name, choice in requested.nodes.items() if choice.path}
        self._held = self.pinned if decides else self.regions.leaders
        self._int8_factor, self._reason = 1.0, _SLOWER

    def switches(self, floats: Collection[str] = ()) -> set[Switch]:
        return self.regions.fastest(floats, self._held, self._int8_factor)

    def costs_of(self, groups: Iterable[Collection[str]], floats: Collection[str]) -> Iterator[float]:
        """The share of the time that it costs to move each group of nodes to float, with `floats` there already."""
        on = self.switches(floats)
        time, work = self.regions.time(on) or 1.0, sum(self._work.values()) or 1.0
        for nodes in groups:
            cost = self.regions.time_lost(on, nodes) / time
            # Where prices have no say, no layer counts as faster in float.
            yield cost if self._decides else max(cost, sum(self._work[name] for name in nodes) / work)

    def settle(self, choices: Choices, floats: Mapping[str, Choice]) -> Choices:
        """The choices with `floats` in float, each for its reason, and all else that is then faster in float."""
        on = self.switches(floats)
        off = [name for name in dict.fromkeys(self.regions.leaders.values()) if Switch(name) not in on]
        reasons = dict.fromkeys(off, Choice(reason=self._reason)) | dict(floats)

        def in_float(names: list[str]) -> dict[str, Choice]:
            # What moves for its noise keeps its weights whole, even if they were only stored in 8 bits.
            whole = {name: False for name in floats if choices.of(name).store}
            return {name: Choice(FLOAT, store=whole.get(name)).over(reasons[name]) for name in names}

        # Layers first: most other nodes follow by the rules, and need no word.
        choices = choices.with_nodes(in_float([name for name in reasons if self._candidates.info[name].layer]))
        nodes = self._candidates.plan(choices).nodes
        return choices.with_nodes(in_float([name for name in reasons if nodes[name].int8]))

    def time_candidates(self, choices: Choices, feeds: Sequence[Feed], threads: int) -> None:
        """Run what the cost model would choose for quicker and slower int8 kernels, and keep the winner's view."""
        self._reason = _TIMED_SLOWER
        tried: list[Choices] = []
        best: tuple[float, Session] | None = None
        for factor in track(_INT8_FACTORS, "timing candidates", len(_INT8_FACTORS)):
            self._int8_factor = factor
            if (candidate := self.settle(choices, {})) in tried:
                continue
            tried.append(candidate)
            session = Session(self._candidates.build(self._candidates.plan(candidate)), threads)
            times = alternate([best[1], session], feeds, seconds=4, rounds=15) if best else None
            if best is None or (times is not None and np.median(times[:, 0] / times[:, 1]) > _CLEARLY_FASTER):
                best = factor, session
        self._int8_factor = best[0] if best else 1.0
