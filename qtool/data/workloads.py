"""The ways to drive a model whose calls depend on each other."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from qtool.feeds import Cache, Feed, InputSpec, Outputs, Run, Workload

_STEPS = 2  # enough to read a cache that the model filled itself, and one that it added to
_MIN_PROMPT = 6
_STEPS_IN_USE = 64  # of a generation, for each prompt


class Stream(Workload):
    """One call for each feed. A feed that lacks the state gets it from the call before."""

    ordered = True

    def episodes(self, run: Run, feeds: Iterable[Feed]) -> Iterator[list[tuple[Feed, Outputs]]]:
        carried: Feed = {}
        for partial in feeds:
            feed = carried | partial
            outputs = run(feed)
            carried = {target: outputs[source] for source, target in self.state.items()}
            yield [(feed, outputs)]

    def carried(self, feeds: Iterable[Feed]) -> frozenset[str]:
        continuing = next((feed for feed in feeds if not feed.keys() >= {*self.state.values()}), None)
        return frozenset(of for of, to in self.state.items() if continuing is not None and to not in continuing)


class Decoder(Workload):
    """A language model with a cache, which `state` maps from output to input.

    A feed with an empty cache is a text. Its last tokens are taken one by one, each model on its own cache, after the
    others as a prompt. Any other feed is one call as it stands.
    """

    def episodes(self, run: Run, feeds: Iterable[Feed]) -> Iterator[list[tuple[Feed, Outputs]]]:
        for feed in feeds:
            if not (ends := self._ends_of_calls(feed)):
                yield [(feed, run(feed))]
                continue
            episode: list[tuple[Feed, Outputs]] = []
            caches: Feed = {}
            for start, stop in itertools.pairwise([0, *ends]):
                call = {name: _token_slice(name, array, ends[-1], start, stop) for name, array in feed.items()} | caches
                episode.append((call, outputs := run(call)))
                # A step gives back nothing for the encoder's keys and values, which do not change.
                caches |= {to: outputs[of] for of, to in self.state.items() if not start or "encoder" not in to}
            yield episode

    def carried(self, feeds: Iterable[Feed]) -> frozenset[str]:
        return frozenset(self.state if any(map(self._ends_of_calls, feeds)) else ())

    def _ends_of_calls(self, feed: Feed) -> range:
        """Return the token at which each of a text's calls ends, or nothing for a feed that is one call."""
        ids = _token_ids(feed)
        if ids is None or not self._is_prompt(feed) or (length := ids.shape[1]) < 2:
            return range(0)
        return range(length - (_STEPS if length >= _MIN_PROMPT + _STEPS else 1), length + 1)

    def phase_of(self, feed: Feed) -> tuple[str, int] | None:
        ids = _token_ids(feed)
        return None if ids is None else ("prompt" if self._is_prompt(feed) else "step", ids.size)

    def in_use(self, feeds: Sequence[Feed], calls: Sequence[Feed]) -> list[float] | None:
        phases = [(self.phase_of(call) or ("", 0))[0] for call in calls]
        # Feeds that hold steps come from a real program, whose answers may be far shorter.
        if {*phases} != {"prompt", "step"} or not all(map(self._is_prompt, feeds)):
            return None
        return [(_STEPS_IN_USE if phase == "step" else 1) / phases.count(phase) for phase in phases]

    def _is_prompt(self, feed: Feed) -> bool:
        return not any(feed[name].size for name in self.state.values() if name in feed and "encoder" not in name)


def _token_ids(feed: Feed) -> np.ndarray | None:
    return next((a for name, a in feed.items() if re.fullmatch("(decoder_)?input_ids", name) and a.ndim == 2), None)


def _token_slice(name: str, array: np.ndarray, length: int, start: int, stop: int) -> np.ndarray:
    """Return the part of an input that a call on the tokens from `start` to `stop` takes."""
    if array.dtype == bool and array.size == 1 and "cache" in name:  # a merged export's choice of branch
        return np.full_like(array, start > 0)
    if "encoder" in name or array.dtype.kind == "f" or array.shape[-1:] != (length,):
        return array
    return np.ascontiguousarray(array[..., 0 if "mask" in name else start : stop])


def workload_of(state: Mapping[str, str], inputs: Sequence[InputSpec] = (), outputs: Sequence[str] = ()) -> Workload:
    """Return how to drive a model: as a stream if the user gave a `state`, or as a decoder if it has a cache."""
    cache = Cache.of(inputs, outputs)
    if state:
        return Stream(state, cache)
    return Decoder(cache.fed_back, cache) if cache.fed_back else Workload(cache=cache)
