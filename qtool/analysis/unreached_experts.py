"""Names the experts that the data never picks. Their weights are rounded all the same, and nothing judges them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from qtool.calibration.statistics import Calibration
from qtool.errors import counted, listed
from qtool.graph.modules import former_names
from qtool.graph.query import attribute, name_of, op_of, operand
from qtool.ops.layers.experts import MIXTURE, ROUTER, STACK
from qtool.ops.table import spec_of
from qtool.plan.node_info import NodeInfo
from qtool.runtime.trace import Tracer


@dataclass(frozen=True)
class _Router:
    """`picks` turns the values of `tensor` into the numbers of experts. `weights` tells who shares those experts."""

    node: str
    weights: str
    tensor: str
    picks: Callable[[np.ndarray], np.ndarray]
    count: int


def unreached_experts(
    model: ir.Model, info: Mapping[str, NodeInfo], calibration: Calibration, threads: int
) -> Iterator[str]:
    routers = list(_routers(info))
    unseen = {router.weights: set(range(router.count)) for router in routers}
    feeds = [*calibration.held_out, *calibration.samples]

    def visit(name: str, array: np.ndarray) -> None:
        for router in (router for router in routers if router.tensor == name):
            unseen[router.weights].difference_update((router.picks(array).ravel() % router.count).tolist())

    if not routers or not feeds:
        return
    tracer = Tracer(model, {router.tensor for router in routers}, threads)
    for _ in calibration.workload.calls(partial(tracer.run, visit=visit), feeds):
        if not any(unseen.values()):
            return
    nodes: dict[tuple[int, ...], list[str]] = {}
    for router in routers:
        if experts := tuple(sorted(unseen.pop(router.weights, ()))):
            nodes.setdefault(experts, []).append(router.node)
    named = (f"{', '.join(map(str, experts))} of {listed(names)}" for experts, names in nodes.items())
    yield (
        f"no feed of the {counted(len(feeds), 'feed')} that qtool kept reaches these experts, so they are rounded "
        f"like the others but not judged: {listed(named, quote='')}; add data that reaches them"
    )


def _routers(info: Mapping[str, NodeInfo]) -> Iterator[_Router]:
    for name, known in info.items():
        if not (layer := known.layer):
            continue
        node, weight = known.node, layer.weights[0]
        if spec_of(node).layer == MIXTURE:
            best = partial(_best, count=attribute(node, "k", 1))
            yield _Router(name, weight.name, name_of(operand(node, ROUTER)), best, weight.layout.shape[0])
        elif layer.kind == STACK and op_of(node) == "Gather":
            count = weight.layout.shape[attribute(node, "axis", 0)]
            yield _Router(name, weight.name, name_of(operand(node, 1)), np.asarray, count)
        elif layer.router and (split := info[layer.router].node).outputs[0] is node.inputs[0]:
            known_as = (*former_names(node), name)[0]
            yield _Router(known_as, weight.name, name_of(operand(split, 1)), np.flatnonzero, len(split.outputs))


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[..., :count]
