"""The user's own float model, as that which others are compared with."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qtool.data.workloads import workload_of
from qtool.feeds import Feed, Outputs
from qtool.graph.query import RANDOM_OPS, input_specs, name_of, output_names, top_graphs
from qtool.metrics.metric import Call
from qtool.metrics.padding import Padding, real_key
from qtool.metrics.signal import Part, Signal, origins_key
from qtool.numerics.fidelity import mask_entries
from qtool.ops.patterns.heads import Head, head_of, score_cutoff
from qtool.ops.patterns.joins import joined_from, origins
from qtool.runtime.trace import Tracer

_LIKE_MAGNITUDE = 4  # parts within this factor of each other are judged as one


class Reference:
    """Runs the float model.

    A run also returns which tensor each element of a joined output came from, and which positions are not padding.
    """

    def __init__(self, model: ir.Model, threads: int, may_saturate: bool = False) -> None:
        self.caches = workload_of({}, input_specs(model), output_names(model)).cache.outputs
        self.heads = {name_of(v): Head.OTHER if v.name in self.caches else head_of(v) for v in model.graph.outputs}
        self.score_cutoff = max(map(score_cutoff, model.graph.outputs), default=0.0)
        self.is_random = any(node.op_type in RANDOM_OPS for graph in top_graphs(model) for node in graph.all_nodes())
        candidates = (value for value in model.graph.outputs if value.name not in self.caches)
        self._joined = {name_of(value): found for value in candidates if (found := joined_from(value))}
        parts = {name_of(value) for found in self._joined.values() for value in found}
        self._tracer = Tracer(model, parts, threads, may_saturate)
        # A trial on the same session would take random numbers that the other model does not.
        spare = Tracer(model, (), threads, may_saturate) if self.is_random else self._tracer
        self._padding = Padding(model.graph, lambda feed: spare.run(feed, lambda *_: None))

    def run(self, feed: Feed) -> Outputs:
        shapes: dict[str, tuple[int, ...]] = {}
        outputs = self._tracer.run(feed, lambda name, array: shapes.update({name: array.shape}))
        read = {name: output for name, output in outputs.items() if name not in self.caches}
        outputs |= {real_key(name): real for name, real in self._padding.real_positions(feed, read).items()}
        return outputs | {origins_key(name): origins(found[0], found, shapes) for name, found in self._joined.items()}

    def parts_of(self, whole: Signal, calls: Sequence[Call]) -> list[Part]:
        """Return a metric for each group of like magnitude in a joined output, if there are several groups."""
        values = self._joined.get(whole.name, [])
        power, count = np.zeros(len(values)), np.zeros(len(values))
        for call in calls if values else ():
            output, sources = call.outputs[whole.name], call.outputs[origins_key(whole.name)].ravel()
            masks = mask_entries(output)
            squares = np.square(
                np.nan_to_num(output if masks is None else np.where(masks, 0, output)), dtype=np.float64
            )
            power += np.bincount(sources, squares.ravel(), len(values))
            count += np.bincount(sources, minlength=len(values))
        groups: dict[str, list[int]] = {}
        least = math.inf
        for magnitude, index in sorted(
            ((math.sqrt(power[i] / count[i]), i) for i in np.flatnonzero(power)), reverse=True
        ):
            if magnitude < least:
                least = magnitude / _LIKE_MAGNITUDE
                members = groups.setdefault(f"{whole.name} ({values[index].name})", [])
            members.append(int(index))
        parts = [Part(name, whole.bounded, whole=whole.name, members=tuple(found)) for name, found in groups.items()]
        return parts if len(parts) > 1 else []
