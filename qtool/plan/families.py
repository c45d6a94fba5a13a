"""Recognising LSTMs and functional wrappers: by descent from a known class, by local function, and by structure."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qtool.config.schema import LSTM_FAMILY, WRAPPER_FAMILY
from qtool.graph.modules import classes_of, functions_of
from qtool.graph.query import name_of
from qtool.ops.layers.recurrent import INTEGER_LSTM
from qtool.ops.patterns.lstm_step import lstm_step
from qtool.ops.patterns.wrappers import find_wrapper_functions, has_wrapper_frame
from qtool.ops.table import spec_of


def lineage(name: str, classes: Mapping[str, str]) -> Iterator[str]:
    """Yield a class and its bases. One that is declared without a module matches in any module."""
    current: str | None = name
    if name not in classes and (bare := name.rpartition(".")[2]) in classes:
        yield name
        current = bare
    while current is not None:
        yield current
        current = classes.get(current)


def find_families(model: ir.Model, classes: Mapping[str, str]) -> dict[str, str]:
    """Return the family of each node that has one. A wrapper inside an LSTM counts as part of the LSTM."""
    nodes = list(model.graph.all_nodes())
    wrapper_functions = find_wrapper_functions(nodes)
    families = {}
    for node in nodes:
        bases = {base for name in classes_of(node) for base in list(lineage(name, classes))[1:]}
        if LSTM_FAMILY in bases or spec_of(node).integer_op == INTEGER_LSTM:
            families[name_of(node)] = LSTM_FAMILY
        elif WRAPPER_FAMILY in bases or wrapper_functions.intersection(functions_of(node)) or has_wrapper_frame(node):
            families[name_of(node)] = WRAPPER_FAMILY
    for node in nodes:
        families.update((name_of(member), LSTM_FAMILY) for member in lstm_step(node))
    return families
