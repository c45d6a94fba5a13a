"""Gives each operator's effect on the integer tensors that hold shapes. A rule returns None if it cannot tell."""

from collections.abc import Callable

import onnx_ir as ir

from qtool.graph.query import attribute
from qtool.graph.sizes import Size, Sum, add, broadcast, multiply, never_negative, same
from qtool.passes.shapes.symbolic_rules import Operands, Partial, shape_result

LONGEST_CONTENT = 8


def _entry_wise(function: Callable[..., Size | None]) -> Callable[[Operands], Partial | None]:
    def rule(o: Operands) -> Partial | None:
        contents = [content for content in o.contents if content]
        if len(contents) < len(o.contents):
            return None
        rows = ([content[i % len(content)] for content in contents] for i in range(max(map(len, contents))))
        return tuple(None if None in row else function(*row) for row in rows)

    return rule


def _equal(a: Size, b: Size) -> int | None:
    if isinstance(b, int) and b < 0 and never_negative(a):
        return 0
    return int(a == b) if isinstance(a, int) and isinstance(b, int) else None


def _chosen(o: Operands) -> Partial | None:
    """A choice between two axes of one name is how a broadcast size is computed."""
    a, b = (content[0] if content and len(content) == 1 else None for content in o.contents[1:])
    if isinstance(a, Sum) and isinstance(b, Sum) and same(a, b) and o.shapes[0] == (1,):
        return (broadcast(a, b),)
    return _entry_wise(lambda test, a, b: a if test else b)(o)


def _gathered(o: Operands) -> Partial | None:
    content, indices = o.contents[0], o.numbers(1)
    valid = content and indices is not None and all(-len(content) <= i < len(content) for i in indices)
    return tuple(content[i] for i in indices or ()) if content and valid else None


def _joined(o: Operands) -> Partial | None:
    parts = [o.sizes(index) for index in range(len(o.contents))]
    return None if None in parts or not any(o.contents) else tuple(entry for part in parts for entry in part or ())


def _cut(o: Operands) -> Partial | None:
    content, start, end = o.contents[0], o.numbers(1), o.numbers(2)
    return content[start[0] : end[0]] if content and start and end and o.numbers(4, [1]) == [1] else None


def _filled(o: Operands) -> Partial | None:
    fill, length = attribute(o.node, "value"), o.numbers(0)
    if fill is None or fill.dtype != ir.DataType.INT64 or not length or length[0] > LONGEST_CONTENT:
        return None
    return (int(fill.numpy().item()),) * length[0]


CONTENT_RULES: dict[str, Callable[[Operands], Partial | None]] = {
    **dict.fromkeys(["Identity", "Reshape", "Unsqueeze", "Squeeze"], lambda o: o.contents[0]),
    "Cast": lambda o: o.contents[0] if attribute(o.node, "to") == ir.DataType.INT64 else None,
    "Shape": shape_result,
    "Gather": _gathered,
    "Concat": _joined,
    "Slice": _cut,
    "ConstantOfShape": _filled,
    "Add": _entry_wise(add),
    "Sub": _entry_wise(lambda a, b: add(a, b, -1)),
    "Neg": _entry_wise(lambda a: add(0, a, -1)),
    "Mul": _entry_wise(multiply),
    "Equal": _entry_wise(_equal),
    "Where": _chosen,
}
