"""Gives each operator's effect on symbolic shapes.

A rule returns None if it cannot tell. It may rely on the first input's shape being known.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, producer, sole_reader
from qtool.graph.sizes import Size, Sum, add, broadcast, multiply, never_negative, same
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import OPEN_END, axes_of, unscaled

Partial = tuple[Size | None, ...]


@dataclass
class Operands:
    node: ir.Node
    shapes: list[Partial | None]
    contents: list[Partial | None]
    output: ir.Value | None = None

    @property
    def first(self) -> Partial:
        return self.shapes[0] or ()

    def axis(self, default: int = 0) -> int:
        return attribute(self.node, "axis", default) % max(len(self.first), 1)

    def numbers(self, index: int, default: Sequence[int] | None = None) -> Sequence[int] | None:
        """Return an input's entries if all are fixed, or the default if the input is absent."""
        if input_at(self.node, index) is None:
            return default
        content = self.contents[index]
        fixed = [entry for entry in content or () if isinstance(entry, int)]
        return fixed if content is not None and len(fixed) == len(content) else None

    def sizes(self, index: int) -> Partial | None:
        """Return the entries of an input that holds a shape, if at least their number is known."""
        shape = self.shapes[index]
        blank = (None,) * shape[0] if shape and isinstance(shape[0], int) else None
        return self.contents[index] or blank


def _broadcast(*shapes: Partial | None) -> Partial | None:
    def join(a: Size | None, b: Size | None) -> Size | None:
        if same(a, b) and isinstance(a, Sum) and isinstance(b, Sum):
            return broadcast(a, b)
        if a == 1 or (isinstance(b, int) and b != 1):
            return b
        return a if b == 1 or isinstance(a, int) else None

    if any(shape is None for shape in shapes):
        return None
    columns = itertools.zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(join, column) for column in columns)[::-1]


def _sum(o: Operands) -> Partial | None:
    if sole_reader(o.node.outputs[0], "Softmax"):  # a mask does not enlarge the scores
        for value, shape in zip(o.node.inputs, o.shapes, strict=True):
            if shape and len(shape) == 4 and value is not None and producer(unscaled(value)[0], "MatMul"):
                return shape
    return _broadcast(*o.shapes)


def _matmul(o: Operands) -> Partial | None:
    a, b = o.first, o.shapes[1] or ()
    return (*(_broadcast(a[:-2], b[:-2]) or ()), a[-2], b[-1]) if min(len(a), len(b)) > 1 else None


def _gemm(o: Operands) -> Partial | None:
    a, b = o.first, o.shapes[1] or (None, None)
    return a[attribute(o.node, "transA", 0)], b[1 - attribute(o.node, "transB", 0)]


def _reshape(o: Operands) -> Partial | None:
    if (target := o.sizes(1)) is None:
        return None
    if not attribute(o.node, "allowzero", 0):
        target = tuple((*o.first[i:], None)[0] if size == 0 else size for i, size in enumerate(target))
    rest = None if o.shapes[0] is None else _quotient(o.first, [size for size in target if size != -1])
    return tuple(rest if size == -1 else _as_length(size) for size in target)


def _quotient(whole: Partial, parts: Sequence[Size | None]) -> Size | None:
    left = [size for size in whole if not isinstance(size, int)]
    for part in (part for part in parts if not isinstance(part, int)):
        if (found := next((i for i, size in enumerate(left) if same(size, part)), None)) is None:
            return None
        del left[found]
    above, below = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (whole, parts))
    if len(left) > 1 or None in left or below <= 0 or above % below:
        return None
    return multiply(left[0] if left and left[0] else 1, above // below)


def _as_length(size: Size | None) -> Size | None:
    return size if size is not None and never_negative(size) else None


def _unsqueeze(o: Operands) -> Partial | None:
    if (axes := o.numbers(1)) is None:
        return None
    rank, sizes = len(o.first) + len(axes), iter(o.first)
    return tuple(1 if i in axes or i - rank in axes else next(sizes, None) for i in range(rank))


def _squeeze(o: Operands) -> Partial | None:
    axes, rank = o.numbers(1), len(o.first)
    return None if axes is None else tuple(s for i, s in enumerate(o.first) if i not in axes and i - rank not in axes)


def _reduce(o: Operands) -> Partial | None:
    axes, rank = axes_of(o.node), len(o.first)
    if not axes or not attribute(o.node, "keepdims", 1):
        return None
    return tuple(1 if i in axes or i - rank in axes else size for i, size in enumerate(o.first))


def _along_axis(o: Operands, sizes: Partial) -> Partial:
    return (*o.first[: o.axis()], *sizes, *o.first[o.axis() + 1 :])


def _concat(o: Operands) -> Partial:
    total: Size | None = 0
    for shape in o.shapes:
        size = shape[o.axis()] if shape and len(shape) == len(o.first) else None
        total = None if size is None or total is None else add(total, size)
    return _along_axis(o, (total,))


def _split(o: Operands) -> Partial:
    parts, size = len(o.node.outputs), o.first[o.axis()]
    sizes = o.numbers(1, [size // parts] * parts if isinstance(size, int) and size % parts == 0 else None)
    return _along_axis(o, (sizes[list(o.node.outputs).index(o.output)] if sizes and o.output else None,))


def _slice(o: Operands) -> Partial:
    starts, ends = o.sizes(1) or (), o.sizes(2) or ()
    axes, steps = o.numbers(3, range(len(starts))), o.numbers(4, [1] * len(starts))
    if not starts or not ends or axes is None or steps is None:
        return (None,) * len(o.first)
    shape = list(o.first)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        shape[axis] = _sliced(shape[axis], start, end) if step == 1 else None
    return tuple(shape)


def _sliced(size: Size | None, start: Size | None, end: Size | None) -> Size | None:
    if size is None or start is None or end is None:
        return None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[start:end])
    if start != 0 and add(start, size) != 0:
        return None
    if end == size or (isinstance(end, int) and end >= OPEN_END):
        return size
    # Hand-made exports give the mask's axis the name of the tokens' axis, so a name alone does not prove this.
    return (end if start == 0 else size) if same(end, size) and _is_compound(end) else None


def _is_compound(size: Size) -> bool:
    return isinstance(size, Sum) and len(size.terms) > 1


def _range(o: Operands) -> Partial:
    start, limit, step = ((content or (None,))[0] for content in o.contents)
    return (_as_length(add(limit, start, -1)) if step == 1 and start is not None and limit is not None else None,)


def _tile(o: Operands) -> Partial:
    pairs = zip(o.first, o.sizes(1) or itertools.repeat(None), strict=False)
    return tuple(None if size is None or times is None else multiply(size, times) for size, times in pairs)


def _lengths(o: Operands, index: int) -> Partial | None:
    return None if (sizes := o.sizes(index)) is None else tuple(map(_as_length, sizes))


def shape_result(o: Operands) -> Partial:
    """Return the output of a Shape node."""
    return o.first[attribute(o.node, "start", 0) : attribute(o.node, "end")]


def _attention(o: Operands) -> Partial | None:
    return o.first if o.output is o.node.outputs[0] and len(o.first) == 3 and input_at(o.node, 1) else None


_UNARY = "Identity Cast Neg Not Abs Sqrt Reciprocal Log Exp Cos Sin Erf Tanh Sigmoid Relu Gelu Softmax IsNaN Clip"
_BROADCASTING = "Sub Mul Div Pow Min Max And Or Equal Less LessOrEqual Greater GreaterOrEqual Where"
SHAPE_RULES: dict[str, Callable[[Operands], Partial | None]] = {
    **dict.fromkeys([*_UNARY.split(), "Trilu", "CumSum", "ScatterND"], lambda o: o.first),
    **dict.fromkeys(_BROADCASTING.split(), lambda o: _broadcast(*o.shapes)),
    **dict.fromkeys(["ReduceMean", "ReduceSum", "ReduceMax"], _reduce),
    "LayerNormalization": lambda o: o.first if o.output is o.node.outputs[0] else None,
    "Add": _sum,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Transpose": lambda o: tuple(o.first[i] for i in attribute(o.node, "perm", range(len(o.first))[::-1])),
    "Gather": lambda o: None if o.shapes[1] is None else _along_axis(o, o.shapes[1]),
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Range": _range,
    "Tile": _tile,
    "Expand": lambda o: _broadcast(o.first, _lengths(o, 1)),
    "ConstantOfShape": lambda o: _lengths(o, 0),
    "Shape": lambda o: (len(shape_result(o)),),
    f"{RUNTIME_DOMAIN}.RotaryEmbedding": lambda o: o.first,
    f"{RUNTIME_DOMAIN}.MultiHeadAttention": _attention,
}
