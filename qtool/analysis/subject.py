"""A model opened for inspection: its nodes, a default session, and what that session runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass, ShapeInferencePass

from qtool.analysis.kernels import Execution, constant_nodes, execution_of, label_of
from qtool.analysis.matching import is_layer
from qtool.errors import InputError
from qtool.feeds import Feed, synthetic_feed, synthetic_feed_fits
from qtool.graph.query import input_at, input_specs, shape_of
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.runtime.session import RuntimeRefusal, Session, open_optimized
from qtool.runtime.trace import trace_shapes

# Tried in turn on the dynamic axes: a text or a small image, a usual image, audio, then anything short.
_LENGTHS = (64, 224, 512, 16000, 8, 1)
_MAX_SYNTHETIC_ELEMENTS = 1 << 22


@contextmanager
def blamed_on(path: Path, doing: str, remedy: str) -> Iterator[None]:
    """The model is the user's, so onnxruntime's refusal is bad input."""
    try:
        yield
    except RuntimeRefusal as refusal:
        raise InputError(path, f"onnxruntime cannot {doing} ({refusal})", remedy) from refusal


@dataclass(frozen=True)
class Work:
    """How much each node computes per feed, and where the shapes came from."""

    sizes: Sizes
    shapes: Literal["data", "synthetic", "declared"]
    by_node: dict[ir.Node, float]
    refusal: str = ""
    complete: bool = True

    @functools.cached_property
    def total(self) -> float:
        return sum(self.by_node.values())

    def share(self, nodes: list[ir.Node]) -> float:
        return sum(self.by_node.get(node, 0.0) for node in nodes) / self.total if self.total else 0.0


@dataclass(frozen=True)
class Subject:
    """`listed` is every node in order, with the Constant nodes that `model` now holds as initializers."""

    path: Path
    model: ir.Model
    listed: list[ir.Node]
    runnable: ir.Model | Path
    session: Session
    execution: Execution
    constants: set[ir.Node]
    threads: int

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Whether the value is a weight, or is computed from weights alone."""
        return value is not None and (value.const_value is not None or value.producer() in self.constants)


def open_subject(model: ir.Model, path: Path, threads: int, *, as_in_file: bool = True) -> Subject:
    """Takes over `model`: its functions are inlined and its nodes get distinct names."""
    loading = functools.partial(blamed_on, path, "load it", "export or quantize the model again")
    names = [node.name for node in model.graph.all_nodes()]
    plain = not model.functions and all(names) and len(set(names)) == len(names)
    if as_in_file and not plain:
        with loading():
            Session(path, threads)  # the copy that is explained below might load where the file does not
    runnable = path if as_in_file and plain else model
    try:
        listed = normalize(model)
    except Exception as error:  # the passes have no narrower error for a malformed graph
        with loading():
            Session(path, threads)
        raise InputError(path, f"has a graph that cannot be read ({error})", "export the model again") from error
    with loading():
        session, optimized = open_optimized(runnable, threads)
    execution = execution_of(model, optimized)
    return Subject(path, model, listed, runnable, session, execution, constant_nodes(model), threads)


def normalize(model: ir.Model) -> list[ir.Node]:
    model.graph.sort()
    if model.functions:
        InlinePass()(model)
    listed = list(model.graph.all_nodes())
    given = {node.name for node in listed}
    taken: dict[str, int] = {}
    for node in listed:
        name = stem = label_of(node)
        while name in taken or (name != node.name and name in given):
            taken[stem] = taken.get(stem, 1) + 1
            name = f"{stem}#{taken[stem]}"
        node.name = name
        taken[name] = 1
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return listed


def measure_work(subject: Subject, feeds: list[Feed]) -> Work:
    """Count multiply-adds on the feeds; without any, on made-up input or else on the declared shapes."""
    model, refusal = subject.model, ""
    shapes: Literal["data", "synthetic", "declared"] = "data" if feeds else "synthetic"
    if not feeds:
        feeds, refusal = _made_up_feeds(subject)
    try:
        sizes = Sizes(trace_shapes(model, feeds, subject.threads) if feeds else {})
    except RuntimeRefusal as error:
        sizes, refusal = Sizes(), str(error)
    running = [node for node, kernel in subject.execution.kernels.items() if kernel.runs]
    complete = True
    if refusal:
        shapes = "declared"
        if all(value.type is not None for value in model.graph.inputs):  # a map has none here, and onnx may crash
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
        layers = (node for node in running if is_layer(node.op_type))
        complete = all(shape_of(input_at(node, 0)) and shape_of(node.outputs[0]) is not None for node in layers)
    by_node = {node: work for node in running if (work := multiply_adds(node, sizes))}
    return Work(sizes, shapes, by_node, refusal, complete)


def _made_up_feeds(subject: Subject) -> tuple[list[Feed], str]:
    """One feed that the model runs on, or why there is none."""
    specs = input_specs(subject.model)
    free = any(spec.shape is None or not all(isinstance(size, int) for size in spec.shape[1:]) for spec in specs)
    refusal = ""
    for length in _LENGTHS if free else _LENGTHS[:1]:
        counts = (math.prod(n if isinstance(n, int) else length for n in (spec.shape or ())[1:]) for spec in specs)
        if free and length != _LENGTHS[-1] and sum(counts) > _MAX_SYNTHETIC_ELEMENTS:
            continue
        if not synthetic_feed_fits(specs, length):
            return [], "its inputs are too large to make up"
        feed = synthetic_feed(specs, length)
        try:
            subject.session.run(feed)
            return [feed], ""
        except RuntimeRefusal as error:
            refusal = refusal or str(error)
    tensors = all(isinstance(value.type, ir.TensorType) for value in subject.model.graph.inputs)
    if tensors and not free and all(spec.dtype.kind == "f" for spec in specs):  # any such input should have run
        remedy = "if it needs particular input, pass --data; otherwise export or quantize it again"
        raise InputError(subject.path, f"onnxruntime cannot run it ({refusal})", remedy)
    return [], refusal
