"""Proves on the graph that what the token-wise nodes give at padded positions reaches no real one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.query import is_constant, name_of
from qtool.ops.patterns.tokens.facts import Leak, Place
from qtool.ops.patterns.tokens.walk import ONE_AT_PADDING, ZERO_AT_PADDING, Walk
from qtool.passes.padding.masks import Mask
from qtool.passes.padding.region import TokenShapes, token_wise_nodes


@dataclass(frozen=True)
class Proof:
    """`refuted` says how padding reaches real positions, and `gap` where the rules cannot tell. Both may be empty."""

    refuted: str
    gap: str
    picked: tuple[int, ...]  # the positions that are read whatever the mask says
    shown: tuple[str, ...]  # the outputs that hold skipped values at their padded positions


def hides_padding(graph: ir.Graph, mask: Mask) -> bool:
    """Return whether the mask removes the positions that it marks from the keys of some attention."""
    return _masks_keys(_walk(graph, mask))


def prove(graphs: Sequence[ir.Graph], mask: Mask, shapes: TokenShapes) -> Proof:
    """Return what holds for all of some forms of one model."""
    reasons, picked, shown = dict[Leak, str](), set[int](), dict[str, None]()
    for graph in graphs:
        walk = _walk(graph, mask, region := token_wise_nodes(graph, mask, shapes))
        for leak, reason in _objections(graph, mask, shapes, walk, region):
            reasons.setdefault(leak, reason)
        picked |= walk.notes.picked
        shown |= {name_of(output): None for output in graph.outputs if walk.facts(output).skipped}
    return Proof(reasons.get(Leak.MIXING, ""), reasons.get(Leak.POSSIBLE, ""), tuple(sorted(picked)), tuple(shown))


def _walk(graph: ir.Graph, mask: Mask, region: Collection[ir.Node] = ()) -> Walk:
    return Walk(graph, mask.input_of(graph), ONE_AT_PADDING if mask.padded else ZERO_AT_PADDING, skipping=region)


def _masks_keys(walk: Walk) -> bool:
    return any(reading.is_masked and not reading.by_length for reading in walk.notes.readings.values())


def _objections(
    graph: ir.Graph, mask: Mask, shapes: TokenShapes, walk: Walk, region: Collection[ir.Node]
) -> Iterator[tuple[Leak, str]]:
    for node, leak in walk.leaks.items():
        if leak == Leak.MIXING:
            yield leak, f"the {node.op_type} '{node.name}' depends on the padded positions"
        else:
            yield leak, f"there is no proof that the {node.op_type} '{node.name}' keeps padding from real tokens"
    shown = [output for output in graph.outputs if walk.facts(output).skipped]
    for output in shown:
        facts, over_tokens = walk.facts(output), shapes.of(output) == () or shapes.width(output)
        if not (over_tokens and facts.skipped == {Place(1)} and facts.rows in (None, Place(0))):
            yield Leak.MIXING, f"the output '{output.name}' depends on the padded positions"
    # The runs show these tensors' shapes at a few lengths only.
    inside = (value for node in region for value in (*node.inputs, *node.outputs) if value and value.name)
    same, (rows, tokens) = walk.notes.lengths.same, walk.facts(mask.input_of(graph)).shape or ()
    for value in (value for value in (*inside, *shown) if not is_constant(value)):
        shape = walk.facts(value).shape or ()
        if len(shape) == 2 + bool(shapes.width(value)):
            if same(shape[1], tokens) and (rows == 1 or same(shape[0], rows)):
                continue
            if any(same(shape[1], cut) for cut in walk.notes.cuts):
                yield Leak.MIXING, "it cuts long inputs short"
        yield Leak.POSSIBLE, f"there is no proof that '{value.name}' has the rows and tokens of '{mask.name}'"
    if not _masks_keys(walk):
        yield Leak.POSSIBLE, f"there is no proof that '{mask.name}' removes keys from an attention"
