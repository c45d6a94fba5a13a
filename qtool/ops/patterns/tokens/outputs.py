"""Finds the outputs whose first two axes are a padding mask's rows and tokens."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from qtool.graph.query import name_of
from qtool.ops.patterns.tokens.facts import Place
from qtool.ops.patterns.tokens.walk import Coding, Walk


@dataclass(frozen=True)
class MaskedAxis:
    """How an output's tokens lie in the mask. `appended` ones are its last, after those of a cache."""

    evidence: str
    appended: bool
    by_length: bool


def masked_outputs(
    graph: ir.Graph,
    outputs: Iterable[ir.Value],
    mask: ir.Value,
    coding: Coding | None,
    unfed: Collection[ir.Value] = (),
) -> dict[str, MaskedAxis]:
    """Return the outputs whose tokens are read by attentions or recurrent layers, all of which the mask reaches."""
    walk = Walk(graph, mask, coding, unfed=unfed)
    found = {name_of(output): _masked_axis(walk, mask, output) for output in outputs}
    return {name: axis for name, axis in found.items() if axis}


def _masked_axis(walk: Walk, mask: ir.Value, output: ir.Value) -> MaskedAxis | None:
    facts = walk.facts(output)
    rows, tokens = facts.origins_at(Place(0)), {at for at in facts.origins_at(Place(1)) if not at.appended}
    appended = {replace(origin, appended=True) for origin in tokens}
    readings = [reading for reading in walk.notes.readings.values() if reading.tokens & (tokens | appended)]
    has_one_row = (walk.facts(mask).shape or ())[:1] == (1,)
    if not readings or not all(reading.is_masked and (has_one_row or reading.rows & rows) for reading in readings):
        return None
    after_cache = appended & {origin for reading in readings for origin in reading.tokens}
    sizes = ((walk.facts(origin.value).shape or ())[origin.axis] for origin in after_cache)
    if after_cache and not any(walk.notes.lengths.same(size, (facts.shape or ())[1]) for size in sizes):
        return None  # only some of the new tokens
    layers = " and ".join(sorted({reading.layer for reading in readings}))
    by_length = any(reading.by_length for reading in readings)
    evidence = f"'{mask.name}' {'gives the lengths to' if by_length else 'masks'} every {layers}"
    return MaskedAxis(evidence, bool(after_cache), by_length)
