"""The user's own float model, as that which others are compared with."""

import onnx_ir as ir

from qtool.feeds import Cache, Feed, Outputs
from qtool.graph.query import RANDOM_OPS, input_specs, name_of, output_names, top_graphs
from qtool.metrics.padding import Padding, real_key
from qtool.metrics.signal import origins_key
from qtool.ops.patterns.heads import endings
from qtool.ops.patterns.joins import joined_from, origins
from qtool.runtime.trace import Tracer


class Reference:
    """Runs the float model.

    A run also returns which tensor each element of a joined output came from, and which positions are not padding.
    """

    def __init__(
        self, model: ir.Model, threads: int, may_saturate: bool = False, *, skip_padding: bool = False
    ) -> None:
        self.inputs = input_specs(model)
        self.cache = Cache.of(self.inputs, output_names(model))
        self.endings = endings(model.graph, skipped=self.cache.fed_back)
        self.is_random = any(node.op_type in RANDOM_OPS for graph in top_graphs(model) for node in graph.all_nodes())
        candidates = (value for value in model.graph.outputs if value.name not in self.cache.fed_back)
        self._joined = {name_of(value): found for value in candidates if (found := joined_from(value))}
        self.joins = {name: [name_of(value) for value in found] for name, found in self._joined.items()}
        parts = {name_of(value) for found in self._joined.values() for value in found}
        self._tracer = Tracer(model, parts, threads, may_saturate)
        # A trial on the same session would take random numbers that the other model does not.
        spare = Tracer(model, (), threads, may_saturate) if self.is_random else self._tracer
        self.padding = Padding(model.graph, lambda feed: spare.run(feed, lambda *_: None), skip_padding=skip_padding)

    def run(self, feed: Feed) -> Outputs:
        shapes: dict[str, tuple[int, ...]] = {}
        outputs = self._tracer.run(feed, lambda name, array: shapes.update({name: array.shape}))
        read = {name: output for name, output in outputs.items() if name not in self.cache.fed_back}
        outputs |= {real_key(name): real for name, real in self.padding.real_positions(feed, read).items()}
        return outputs | {origins_key(name): origins(found[0], found, shapes) for name, found in self._joined.items()}
