"""Opens a model for inspection: its nodes, a default session, and what that session runs."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from qtool.analysis.execution.kernels import execution_of
from qtool.analysis.execution.runs import Execution
from qtool.errors import InputError
from qtool.feeds import Feeds
from qtool.graph.query import name_of
from qtool.runtime.session import RuntimeRefusal, Session, open_optimized


@contextmanager
def attributed_to(path: Path, doing: str, remedy: str) -> Iterator[None]:
    """Report onnxruntime's refusal as bad input, since the model is the user's."""
    try:
        yield
    except RuntimeRefusal as refusal:
        raise InputError(path, f"onnxruntime cannot {doing} ({refusal})", remedy) from refusal


def running_on(path: Path, feeds: Feeds) -> AbstractContextManager[None]:
    return attributed_to(path, f"run it on {feeds.source}", "check that the data suits the model")


@dataclass(frozen=True)
class InspectedModel:
    """An open model. `listed` is every node in order, with the Constants that `model` now holds as initializers."""

    path: Path
    model: ir.Model
    listed: list[ir.Node]
    runnable: ir.Model | Path
    session: Session
    execution: Execution
    threads: int


def open_inspected(model: ir.Model, path: Path, threads: int, *, as_in_file: bool = True) -> InspectedModel:
    """Open the model, and change it in place: its functions are inlined and its nodes get distinct names."""
    loading = functools.partial(attributed_to, path, "load it", "export or quantize the model again")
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
    return InspectedModel(path, model, listed, runnable, session, execution_of(model, optimized), threads)


def normalize(model: ir.Model) -> list[ir.Node]:
    model.graph.sort()
    if model.functions:
        InlinePass()(model)
    listed = list(model.graph.all_nodes())
    given = {node.name for node in listed}
    taken: dict[str, int] = {}
    for node in listed:
        name = stem = name_of(node) or next(filter(None, map(name_of, node.outputs)), node.op_type)
        while name in taken or (name != node.name and name in given):
            taken[stem] = taken.get(stem, 1) + 1
            name = f"{stem}#{taken[stem]}"
        node.name = name
        taken[name] = 1
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return listed
