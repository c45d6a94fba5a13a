"""Names the experts that the data never picks. Their weights are rounded all the same, and nothing judges them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from qtool.calibration.statistics import Calibration
from qtool.errors import counted, listed
from qtool.graph.modules import former_names
from qtool.graph.query import name_of
from qtool.ops.patterns.routing import Routing, routing_of
from qtool.plan.node_info import NodeInfo
from qtool.runtime.trace import Tracer


def unreached_experts(
    model: ir.Model, info: Mapping[str, NodeInfo], calibration: Calibration, threads: int
) -> Iterator[str]:
    # Experts go by their weights, which the branches of a merged decoder share.
    routings: dict[str, list[tuple[Routing, str]]] = defaultdict(list)
    unseen: dict[str, set[int]] = {}
    names: dict[str, str] = {}
    for name, known in info.items():
        if known.layer and (found := routing_of(known.node, known.layer)):
            weight = known.layer.weights[0].name
            routings[name_of(found.tensor)].append((found, weight))
            unseen[weight] = set(range(found.count))
            names[weight] = (*former_names(known.node), name)[0] if known.layer.router else name

    def visit(tensor: str, array: np.ndarray) -> None:
        for routing, weight in routings[tensor]:
            unseen[weight].difference_update((routing.picks(array).ravel() % routing.count).tolist())

    if not routings or not (feeds := [*calibration.held_out, *calibration.samples]):
        return
    for _ in calibration.workload.calls(partial(Tracer(model, routings, threads).run, visit=visit), feeds):
        if not any(unseen.values()):
            return
    nodes = defaultdict(list)
    for weight, experts in unseen.items():
        nodes[listed(map(str, sorted(experts)), quote="")].append(names[weight])
    named = listed((f"{experts} of {listed(own)}" for experts, own in nodes.items() if experts), quote="")
    yield (
        f"some experts are never picked on the {counted(len(feeds), 'feed')} that qtool kept, so they are rounded "
        f"like the others but not judged: {named}; add data that reaches them"
    )
