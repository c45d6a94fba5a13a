"""Seeing the tensors inside a model, those in If, Loop and Scan bodies included.

onnxruntime shows only a main graph's outputs. So each body is run again as a model of its own, on the values
that its node was given.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs, Workload
from qtool.graph.query import (
    attribute,
    bodies,
    captured,
    constant,
    defined_in,
    is_constant,
    is_optional,
    name_of,
    op_of,
    read_by,
)
from qtool.runtime.saturation import open_without_saturation
from qtool.runtime.session import Session, without_arena
from qtool.runtime.streamed import open_session

Visit = Callable[[str, np.ndarray], None]
_CONTROL_FLOW = ("If", "Loop", "Scan")


class Tracer:
    """Runs a model, and passes each wanted tensor to a callback every time that it is computed."""

    def __init__(self, model: ir.Model, wanted: Collection[str], threads: int = 0, may_saturate: bool = True) -> None:
        self._model, self._wanted, self._threads = model, frozenset(wanted), threads
        self._open_session = open_session if may_saturate else open_without_saturation
        self._sessions: dict[ir.Graph, tuple[Session, list[ir.Node]]] = {}
        self._captured = {body: captured(body) for body in model.graph.subgraphs()}

    def run(self, feed: Feed, visit: Visit) -> Outputs:
        graph = self._model.graph
        return dict(zip(map(name_of, graph.outputs), self._run_graph(graph, feed, {}, visit), strict=True))

    def _run_graph(self, graph: ir.Graph, own: Outputs, outer: Outputs, visit: Visit) -> list[Any]:
        feed = {name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in (outer | own).items()}
        if graph not in self._sessions:
            self._sessions[graph] = self._open(graph, feed)
        session, control_nodes = self._sessions[graph]
        values = feed | session.run(feed)
        for name, array in values.items():
            if name in self._wanted and name not in outer and isinstance(array, np.ndarray):
                visit(name, array)
        for node in control_nodes:
            inputs = [values.get(name_of(v)) if v and not is_constant(v) else constant(v) for v in node.inputs]
            self._replay(node, inputs, values, visit)
        return [values[name_of(value)] for value in graph.outputs]

    def _replay(self, node: ir.Node, inputs: list[Any], values: Outputs, visit: Visit) -> None:
        """Run the bodies of an If, Loop or Scan node as the node would, to see the tensors in them."""

        def call(body: ir.Graph, arguments: list[Any]) -> list[Any]:
            outer = {name_of(v): values.get(name_of(v)) for v in self._captured[body] if not is_constant(v)}
            return self._run_graph(body, dict(zip(map(name_of, body.inputs), arguments, strict=True)), outer, visit)

        if node.op_type == "If":
            call(attribute(node, "then_branch" if inputs[0].item() else "else_branch"), [])
        elif node.op_type == "Loop":
            limit, condition, *state = inputs
            going = np.array(True) if condition is None else condition
            for step in itertools.count() if limit is None else range(int(limit.item())):
                if not going.item():
                    break
                going, *results = call(attribute(node, "body"), [np.array(step, np.int64), going, *state])
                state = results[: len(state)]
        else:
            count = attribute(node, "num_scan_inputs")
            state, scanned = inputs[:-count], inputs[-count:]
            axes = attribute(node, "scan_input_axes", [0] * count)
            backwards = attribute(node, "scan_input_directions", [0] * count)
            rows = [np.moveaxis(x, a, 0)[:: -1 if b else 1] for x, a, b in zip(scanned, axes, backwards, strict=True)]
            for items in zip(*rows, strict=True):
                state = call(attribute(node, "body"), [*state, *items])[: len(state)]

    def _holds_wanted(self, node: ir.Node) -> bool:
        graphs = (graph for body in bodies(node) for graph in (body, *body.subgraphs()))
        return any(name_of(value) in self._wanted for graph in graphs for value in defined_in(graph))

    def _open(self, graph: ir.Graph, feed: Outputs) -> tuple[Session, list[ir.Node]]:
        control_nodes = [node for node in graph if op_of(node) in _CONTROL_FLOW and self._holds_wanted(node)]
        shown = self._wanted | {name_of(value) for node in control_nodes for value in read_by(node)}
        copy = self._standalone(graph, feed) if graph in self._captured else graph.clone()
        copy.outputs.extend(v for node in copy for v in node.outputs if v.name in shown and not v.is_graph_output())
        model = ir.Model(copy, ir_version=self._model.ir_version, functions=list(self._model.functions.values()))
        return self._open_session(model, self._threads, without_arena if shown else None), control_nodes

    def _standalone(self, body: ir.Graph, feed: Outputs) -> ir.Graph:
        outer = self._captured[body]
        copy = ir.GraphView(
            [*body.inputs, *(value for value in outer if not is_constant(value))],
            body.outputs,
            nodes=body,
            initializers=[*body.initializers.values(), *(value for value in outer if is_constant(value))],
            opset_imports=self._model.opset_imports,
            name="body",
        ).clone()
        for value in copy.inputs:
            given = feed[name_of(value)]
            if is_optional(value):
                value.shape = None
            elif isinstance(given, np.ndarray):
                value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(given.dtype)), None
        return copy


Shapes = dict[str, tuple[tuple[int, ...], float, float]]  # a tensor's last shape, its elements and its computations


def trace_calls(model: ir.Model, feeds: list[Feed], threads: int, workload: Workload) -> list[tuple[Feed, Shapes]]:
    """Return each call that the feeds lead to, with the tensors that it computes."""
    names = {name_of(value) for graph in model.graphs() for value in defined_in(graph)} - {""}
    tracer, traced = Tracer(model, names, threads), list[tuple[Feed, Shapes]]()

    def note(name: str, array: np.ndarray) -> None:
        _, elements, runs = traced[-1][1].get(name, ((), 0.0, 0.0))
        traced[-1][1][name] = array.shape, elements + array.size, runs + 1

    def run(feed: Feed) -> Outputs:
        traced.append((feed, {}))
        return tracer.run(feed, note)

    for _ in workload.calls(run, feeds):
        pass
    return traced


def weighted(calls: list[tuple[Feed, Shapes]], weights: Sequence[float]) -> Shapes:
    total: Shapes = {}
    for (_, shapes), weight in zip(calls, weights, strict=True):
        for name, (shape, elements, runs) in shapes.items():
            _, all_elements, all_runs = total.get(name, ((), 0.0, 0.0))
            total[name] = shape, all_elements + weight * elements, all_runs + weight * runs
    return total


def trace_shapes(model: ir.Model, feeds: list[Feed], threads: int = 0) -> Shapes:
    """Return for each computed tensor its last shape, and its mean elements and computations per feed."""
    return weighted(trace_calls(model, feeds, threads, Workload()), [1 / len(feeds) for _ in feeds])
