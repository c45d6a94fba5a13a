"""The float model cut into segments, with the tensors at each cut kept for a few feeds.

A probe then builds only the segments that it changes, starts from the kept tensors, and runs the segments after it
on sessions that stay open. It neither loads the whole model nor computes what comes before its layers.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from qtool.feeds import Feed, Outputs
from qtool.graph.pieces import cut_points, piece
from qtool.graph.query import RANDOM_OPS, bodies, constant, is_constant, name_of
from qtool.ops.sizes import Sizes
from qtool.runtime.memory import weight_bytes
from qtool.runtime.session import Session, without_arena
from qtool.runtime.streamed import StreamedSession, is_streamed

_SEGMENTS = 12  # more save little, and each cut costs the fusions across it
_KEPT_BYTES = 128 << 20
_HELD_BYTES = 512 << 20  # a larger model has the weights of one segment in memory at a time


class Segments:
    """`outputs` are those that a run must give. `seconds` has each node's time in float."""

    def __init__(
        self,
        model: ir.Model,
        outputs: Collection[str],
        feeds: Sequence[Feed],
        sizes: Sizes,
        seconds: Mapping[str, float],
        threads: int,
    ) -> None:
        self._model, self._feeds, self._threads, self._nodes = model, feeds, threads, list(model.graph)
        self._wanted = [value for value in model.graph.outputs if value.name in outputs]
        self._fixed = {name_of(value): constant(value) for value in self._wanted if is_constant(value)}
        self._position = {
            name_of(inner): index for index, node in enumerate(self._nodes) for inner in _with_bodies(node)
        }
        own = [0.0] * len(self._nodes)
        for name, index in self._position.items():
            own[index] += seconds[name]
        self._elapsed = [0.0, *itertools.accumulate(own)]
        self._cuts = [0, *(self._choose_cuts(sizes) if feeds else ()), len(self._nodes)]
        self._sessions: dict[int, Session | None] = {}
        self._session_type = StreamedSession if is_streamed(model) or weight_bytes(model) > _HELD_BYTES else Session
        self._kept: list[Outputs] = []  # for each feed, the tensors that cross a cut

    @property
    def is_cut(self) -> bool:
        return len(self._cuts) > 2

    def close(self) -> None:
        self._sessions, self._kept = {}, []

    def span(self, names: Collection[str]) -> range:
        """The segments from the first to the last that hold one of these nodes."""
        found = [bisect.bisect_right(self._cuts, self._position[name]) - 1 for name in names] or [len(self._cuts) - 2]
        return range(min(found), max(found) + 1)

    def share_of_nodes(self, span: range) -> float:
        return (self._cuts[span.stop] - self._cuts[span.start]) / max(len(self._nodes), 1)

    def seconds_from(self, span: range) -> float:
        return self._elapsed[-1] - self._elapsed[self._cuts[span.start]]

    def run(self, span: range, change: Callable[[ir.Model], ir.Model]) -> list[Outputs]:
        """Each feed's outputs, with the span's segments changed."""
        starts, count = [self._fixed | feed for feed in self._feeds], len(self._cuts) - 1
        if span.start and not self._kept:
            self._kept = self._through(range(count - 1), starts)
        changed = _each(self._open(change(self._piece(span))), self._kept if span.start else starts)
        return self._through(range(span.stop, count), changed)

    def _through(self, segments: range, values: list[Outputs]) -> list[Outputs]:
        for index in segments:
            session = self._sessions.get(index) or self._open(self._piece(range(index, index + 1)))
            # A random operator must start from its seed each time, as the reference's did.
            if not any(map(_is_random, self._nodes[self._cuts[index] : self._cuts[index + 1]])):
                self._sessions[index] = session
            values = _each(session, values)
        return values

    def _open(self, model: ir.Model) -> Session | None:
        return self._session_type(model, self._threads, without_arena) if model.graph.outputs else None

    def _piece(self, span: range) -> ir.Model:
        return piece(self._model, self._nodes[self._cuts[span.start] : self._cuts[span.stop]], self._wanted)

    def _choose_cuts(self, sizes: Sizes) -> list[int]:
        """In each stretch of equal time, the place where the fewest values cross."""
        best: dict[int, tuple[float, int]] = {}
        for position, crossing in cut_points(self._nodes, sizes.elements).items():
            stretch = round(_SEGMENTS * self._elapsed[position] / (self._elapsed[-1] or 1))
            if 0 < stretch < _SEGMENTS:
                best[stretch] = min(best.get(stretch, (crossing, position)), (crossing, position))
        narrowest = sorted(best.values())
        kept = itertools.accumulate(4 * crossing * len(self._feeds) for crossing, _ in narrowest)
        return sorted(position for (_, position), size in zip(narrowest, kept, strict=True) if size <= _KEPT_BYTES)


def _is_random(node: ir.Node) -> bool:
    return any(inner.op_type in RANDOM_OPS for inner in _with_bodies(node))


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in bodies(node) for inner in body.all_nodes())]


def _each(session: Session | None, values: list[Outputs]) -> list[Outputs]:
    """For each feed, all that is known of it once the session has run too."""
    if session is None:
        return values
    return [
        known | session.run({name: known[name] for name in session.input_names if name in known}) for known in values
    ]
