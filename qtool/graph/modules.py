"""The module classes that a node came from, as far as its exporter recorded them."""

import ast
import functools

import onnx_ir as ir

_CLASSES, _FUNCTIONS, _FORMER = "qtool.classes", "qtool.functions", "qtool.former_names"
_DYNAMO_HIERARCHY = "pkg.torch.onnx.class_hierarchy"


def classes_of(node: ir.Node) -> tuple[str, ...]:
    """Return the classes of the modules around a node, outermost first. This is nesting, not inheritance."""
    return node.meta.get(_CLASSES, ())


def functions_of(node: ir.Node) -> tuple[str, ...]:
    """Return those of a node's classes that were local functions."""
    return node.meta.get(_FUNCTIONS, ())


def former_names(node: ir.Node) -> tuple[str, ...]:
    """Return the names of the nodes that were merged into this one, by which users still know it."""
    return node.meta.get(_FORMER, ())


def record_former_names(node: ir.Node, merged: list[ir.Node]) -> None:
    node.meta[_FORMER] = (*former_names(node), *(name for old in merged for name in (old.name, *former_names(old))))


def record_classes(node: ir.Node, functions: list[str]) -> None:
    """Note a node's classes from the local functions that it was inlined from and from its own metadata."""
    if functions:
        node.meta[_FUNCTIONS] = tuple(functions)
    if classes := (*functions, *_parse_hierarchy(node.metadata_props.get(_DYNAMO_HIERARCHY, ""))):
        node.meta[_CLASSES] = classes


def inherit_shared_classes(node: ir.Node) -> None:
    """Give a node that an optimizer made the classes that all its neighbours have in common."""
    around = [classes for other in (*node.predecessors(), *node.successors()) if (classes := classes_of(other))]
    if not classes_of(node) and len(around) > 1:
        node.meta[_CLASSES] = tuple(name for name in around[0] if all(name in classes for classes in around))


@functools.lru_cache(maxsize=4096)
def _parse_hierarchy(text: str) -> tuple[str, ...]:
    try:
        entries = ast.literal_eval(text) if 0 < len(text) < 10_000 else []
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ()
    # The last entry is the ATen operator.
    return tuple(str(entry) for entry in entries[:-1]) if isinstance(entries, list) else ()
