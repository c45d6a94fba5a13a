"""Estimates how much of a model's work skipping its padding would save."""

import itertools
import math
from collections.abc import Iterable

import onnx_ir as ir

from qtool.feeds import Feed
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.passes.padding.masks import Mask
from qtool.passes.padding.region import TokenShapes, token_wise_nodes

_FEEDS_READ = 64


def saved_share(model: ir.Model, mask: Mask, shapes: TokenShapes, data: Iterable[Feed]) -> float:
    """Return the share of padding in the first feeds, times the share of multiply-adds that are done token by token."""
    padding = [mask.is_padding(feed) for feed in itertools.islice(data, _FEEDS_READ) if mask.name in feed]
    positions = sum(flags.size for flags in padding)
    sizes = Sizes({name: (shape, math.prod(shape), 1) for name, shape in shapes.runs[-1].items()})
    work = sum(multiply_adds(node, sizes) for node in model.graph)
    skippable = sum(multiply_adds(node, sizes) for node in token_wise_nodes(model.graph, mask, shapes))
    return sum(int(flags.sum()) for flags in padding) / positions * skippable / work if positions and work else 0.0
