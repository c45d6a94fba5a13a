"""Chooses the feeds on which the rewrites are checked: one for each shape in the data, as far as that is cheap."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from qtool.feeds import Feed, InputSpec, Workload, synthetic_feed, synthetic_feed_fits, with_and_without_optional
from qtool.graph.query import initializers, input_specs, is_constant, shape_of
from qtool.ops.layers.attention import inputs_with_head_sizes
from qtool.runtime.session import RuntimeRefusal, Session

# A checked feed runs twice, so this share of the data costs a third of a run over it.
_SHARE = 1 / 6
_ALWAYS_CHECKED = 4
# Beside that share, about a second's multiply-adds, counted as if every weight met every number of a feed.
_FREE_WORK, _WORK_OF_A_NUMBER = 5e10, 1e3
_MAX_FEEDS, _MAX_BYTES = 256, 128 << 20
_MODULI = (2, 3, 4, 5, 7, 8, 16, 32)  # of strides, windows and patches
_MAX_CONTROL_SIZE = 4


@dataclass(frozen=True, eq=False)
class _Candidate:
    feed: Feed
    traits: frozenset[Hashable]
    size: int


def choose_check_feeds(model: ir.Model, feeds: Iterable[Feed], workload: Workload) -> list[Feed]:
    """Return the first feed, the second if it continues a stream, and a choice of feeds with other shapes."""
    stream, carried = iter(feeds), set(workload.state.values())
    head = [_copy(feed) for feed in itertools.islice(stream, 2 if workload.ordered else 1)]
    if not head or not _can_vary(model):
        return head
    state = {name: array for name, array in head[0].items() if name in carried}
    seen, total = {_signature(head[0])}, 0
    kept = [_candidate(head[0])]
    for feed in stream:
        state |= {name: array for name, array in feed.items() if name in carried}
        total += _size(whole := state | feed)
        if (signature := _signature(whole)) not in seen:
            seen.add(signature)
            kept.append(_candidate(_copy(whole)))
            if len(kept) > _MAX_FEEDS or (
                len(kept) > 2 * _ALWAYS_CHECKED and 4 * sum(c.size for c in kept) > _MAX_BYTES
            ):
                kept = _most_diverse(kept, len(kept) // 2, float("inf"))
    weights = sum(tensor.size for _, tensor in initializers(model)) + _WORK_OF_A_NUMBER
    budget = max(_SHARE * (total + kept[0].size), _FREE_WORK / weights)
    return [*head, *(candidate.feed for candidate in _most_diverse(kept, len(kept), budget)[1:])]


def made_up_feeds(model: ir.Model, session: Session) -> list[Feed]:
    """Return a synthetic feed on which the model runs, if a tried length works, and one without optional inputs."""
    choices = with_and_without_optional(inputs_with_head_sizes(model))
    return [feed for specs in choices for feed in _made_up_feed(specs, session)]


def _made_up_feed(specs: tuple[InputSpec, ...], session: Session) -> list[Feed]:
    for length in (32, 224, 1):
        if not synthetic_feed_fits(specs, length):
            continue
        try:
            session.run(feed := synthetic_feed(specs, length))
        except (RuntimeRefusal, MemoryError, ValueError):
            continue
        return [feed]
    return []


def _can_vary(model: ir.Model) -> bool:
    """Return whether feeds can differ in their signature. If not, the rest of the data need not be read."""
    shapes = [shape_of(value) for value in model.graph.inputs]
    if any(shape is None or None in shape for shape in shapes) or any(map(is_constant, model.graph.inputs)):
        return True
    return any(spec.is_optional or _is_control_input(spec.dtype.kind, spec.shape or ()) for spec in input_specs(model))


def _is_control_input(kind: str, shape: tuple[int | str | None, ...]) -> bool:
    """Return whether an input is a flag or a few integers, which may give a size or choose a branch."""
    return kind in "biu" and len(shape) <= 1 and all(isinstance(n, int) and n <= _MAX_CONTROL_SIZE for n in shape)


def _signature(feed: Feed) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return each input's name and shape. The values of a control input are appended to its shape."""
    return tuple(
        (name, (*array.shape, *(array.ravel().tolist() if _is_control_input(array.dtype.kind, array.shape) else ())))
        for name, array in sorted(feed.items())
    )


def _candidate(feed: Feed) -> _Candidate:
    """Describe a feed by what makes rewrites fail: remainders, sizes of 0 and 1, magnitudes, and unequal axes."""
    traits: set[Hashable] = {frozenset(feed)}
    # Inputs of one shape, such as a decoder's caches, count once.
    for sizes, name in {sizes: name for name, sizes in reversed(_signature(feed))}.items():
        for axis, size in enumerate(sizes):
            traits.update((name, axis, modulus, size % modulus) for modulus in _MODULI)
            traits.update((name, axis, "magnitude", size.bit_length(), weight) for weight in _MODULI[:4])
        traits.add((name, *((a > b) - (a < b) for a, b in itertools.combinations(sizes, 2))))
    return _Candidate(feed, frozenset(traits), _size(feed))


def _most_diverse(candidates: list[_Candidate], count: int, budget: float) -> list[_Candidate]:
    """Choose the first feed, any that adds or omits an input, the smallest, the largest, then those with new traits."""
    chosen, varied = candidates[:1], set[str]()
    for candidate in candidates:
        if differing := (candidate.feed.keys() ^ candidates[0].feed.keys()) - varied:
            chosen.append(candidate)
            varied |= differing
    chosen = list(dict.fromkeys([*chosen, *(pick(candidates, key=lambda c: c.size) for pick in (min, max))]))
    covered = frozenset().union(*(candidate.traits for candidate in chosen))
    rest, spent = [candidate for candidate in candidates if candidate not in chosen], sum(c.size for c in chosen)
    while len(chosen) < count and (
        rest := [c for c in rest if len(chosen) < _ALWAYS_CHECKED or spent + c.size <= budget]
    ):
        rest.remove(best := max(rest, key=lambda c: (len(c.traits - covered), -c.size)))
        chosen.append(best)
        covered, spent = covered | best.traits, spent + best.size
    return chosen


def _size(feed: Feed) -> int:
    return sum(array.size for array in feed.values())


def _copy(feed: Feed) -> Feed:
    """Copy a feed, since a generator may fill the same buffer again."""
    return {name: array.copy() for name, array in feed.items()}
