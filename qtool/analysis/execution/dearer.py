"""Finds, with onnxruntime's profiler, the int8 kernels and conversions that are far dearer here than their prices."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from qtool.analysis.execution.kernels import execution_of
from qtool.analysis.execution.runs import OptimizedNode
from qtool.feeds import Feed
from qtool.graph.query import name_of
from qtool.runtime.profiler import profile_calls
from qtool.runtime.session import open_optimized

_PASSES = 5
_FAR = 1.3  # times its price
_NOTABLE = 0.01  # of the float model's time


def dearer_nodes(
    floats: ir.Model, result: ir.Model, prices: Mapping[str, tuple[float, float]], feeds: Sequence[Feed]
) -> dict[str, float]:
    """Return how many times its price each node takes in int8, where that is far more.

    `prices` has what each int8 node of the result is priced at, in float and in int8. A kernel counts against the float
    one that it replaces, so the speed of this machine does not matter.
    """
    before, after = (_by_origin(_best_times(model, feeds)) for model in (floats, result))
    least, factors = _NOTABLE * sum(before.values()), {}
    scales = [before[name] / price for name, (price, _) in prices.items() if price and before.get(name, 0) > least]
    usual = statistics.median(scales) if scales else math.inf
    for name, (in_float, in_int8) in prices.items():
        # A node that its float neighbour takes in has no time of its own there.
        expected = in_int8 * (before[name] / in_float if in_float and before.get(name) else usual)
        if expected and after.get(name, 0.0) > max(_FAR * expected, expected + least):
            factors[name] = after[name] / expected
    return factors


def _best_times(model: ir.Model, feeds: Sequence[Feed]) -> dict[OptimizedNode, float]:
    """Return each kernel's least microseconds for all feeds, on one thread. A busy machine only adds to them."""
    passes: dict[str, list[float]] = defaultdict(lambda: [0.0] * _PASSES)
    for call in profile_calls(model, [*feeds] * _PASSES, threads=1):
        passes[call.node][min(call.run // len(feeds), _PASSES - 1)] += call.microseconds
    nodes = execution_of(model, open_optimized(model, threads=1)[1]).nodes
    return {node: min(passes[node.node.name]) for node in nodes if not node.spec.holds_graphs}


def _by_origin(times: Mapping[OptimizedNode, float]) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for node, time in times.items():
        found[name_of(node.origin) if node.origin else ""] += time
    return found
