"""Rules for the operators that compute a value from many along an axis: reductions, softmax, products and windows."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from qtool.ops.patterns.tokens.bounds import ACTIVATION, FLAG, ONE, ZERO, vanishes_beside
from qtool.ops.patterns.tokens.elementwise import aligned, combined
from qtool.ops.patterns.tokens.facts import Facts, Leak, Place
from qtool.ops.patterns.tokens.lengths import Length
from qtool.ops.patterns.tokens.step import CannotFollow, Reading, Rule, Step

ATTENTION = "attention"
_SELECTING = ("ReduceMax", "ReduceMin")
_SUMMING = "ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"


def _outweighed(scores: Facts, keys: Place) -> Facts | None:
    """Return the facts without the padding along `keys`, if the mask has put it far below the real tokens."""
    padded, real = scores.padded.get(keys), scores.real or scores.bounds
    if padded is None or not vanishes_beside(padded.high, min(real.high, ACTIVATION.low)):
        return None
    # A query that finds no real key looks at the padding after all. That may happen only to a padded query.
    queries = {*scores.padded, *scores.diagonal} - {keys}
    finds_key = vanishes_beside(padded.high, real.low) and len(queries) <= 1
    if not finds_key or not queries <= {*scores.padded, *scores.skipped}:
        return replace(scores.read_at_real(keys), leak=max(scores.leak, Leak.POSSIBLE))
    return replace(scores, skipped=(scores.skipped - {keys}) | queries)


def softmax(scores: Facts, axis: int) -> Facts:
    masked = _outweighed(scores, Place(axis))
    weights = replace((masked or scores).mixed([axis]), bounds=FLAG, is_weights=True)
    return replace(weights, rows=scores.rows, padded={Place(axis): ZERO}) if masked else weights


def _softmax(step: Step) -> Facts:
    axis, rank = step.axis(-1 if step.opset >= 13 else 1), len(step.shape())
    if step.node.op_type == "Softmax" and (step.opset >= 13 or axis == rank - 1):
        return softmax(step.operand(), axis)
    return step.operand().mixed([axis] if step.opset >= 13 else range(axis, rank))


def _note_attention(step: Step, weights: Facts, keys: Place) -> None:
    masked = weights.padded.get(keys) == ZERO
    rows = weights.origins_at(weights.rows)
    step.notes.readings[step.node] = Reading(ATTENTION, rows, weights.origins_at(keys), masked)


def _reduce(step: Step) -> Facts:
    facts, old, op = step.operand(), step.shape(), step.node.op_type
    given = [step.axis()] if op.startswith("Arg") else step.numbers(1, "axes")
    if not given and step.attribute("noop_with_empty_axes", 0):
        return facts.computed()
    axes = {axis % len(old) for axis in given} if given else set(range(len(old)))
    tokens = Place(min(axes)) if len(axes) == 1 else None
    if tokens and op in ("ReduceMax", "ArgMax"):
        facts = _outweighed(facts, tokens) or facts
    if tokens and op == "ReduceSum" and facts.is_weights and tokens in facts.padded:
        _note_attention(step, facts, tokens)
    kept = [axis for axis in range(len(old)) if axis not in axes or step.attribute("keepdims", 1)]
    shape = [1 if axis in axes else old[axis] for axis in kept]
    numbers = {axis: new for new, axis in enumerate(kept) if axis not in axes}
    if op == "ReduceSum" and facts.padded == {tokens: ZERO} and facts.real == ONE and not facts.diagonal:
        count = replace(facts, surplus=0).on_axes(shape, numbers)
        return replace(count.computed(), rows=count.rows, surplus=count.surplus)
    result = facts.on_axes(shape, numbers)
    return replace(result, ramps=(), surplus=None, is_weights=False) if op in _SELECTING else result.computed()


def contracted(
    step: Step, operands: Sequence[Facts], labels: Sequence[Sequence[Hashable]], out: Sequence[Hashable]
) -> Facts:
    """Return the facts of a sum of products, whose axes are labelled as in an Einsum."""
    every = [*out, *dict.fromkeys(label for own in labels for label in own if label not in out)]
    sizes = [dict(zip(own, facts.shape or (), strict=True)) for facts, own in zip(operands, labels, strict=True)]
    shape = step.broadcast(*(tuple(own.get(label, 1) for label in every) for own in sizes))
    factors = [
        facts.on_axes(shape, {axis: every.index(label) for axis, label in enumerate(own)})
        for facts, own in zip(operands, labels, strict=True)
    ]
    products = combined(factors, shape, lambda *bounds: ZERO if ZERO in bounds else ACTIVATION)
    if len(every) == len(out) + 1 and products.is_weights:
        _note_attention(step, products, Place(len(out)))
    return products.without(range(len(out), len(every)), shape[: len(out)]).computed()


def _matmul(step: Step) -> Facts:
    first, second = len(step.shape(0)), len(step.shape(1))
    left = [*range(2 - first, 0), "row", "inner"][-first:]
    right = [*range(2 - second, 0), "inner", "column"][: None if second > 1 else 1]
    out = [*range(2 - max(first, second), 0), *["row"] * (first > 1), *["column"] * (second > 1)]
    return contracted(step, [step.operand(0), step.operand(1)], [left, right], out)


def _gemm(step: Step) -> Facts:
    labels = ["ki" if step.attribute("transA") else "ik", "jk" if step.attribute("transB") else "kj"]
    result = contracted(step, [step.operand(0), step.operand(1)], labels, "ij")
    shape = result.shape or ()
    return combined([result, aligned(step.operand(2), shape)], shape) if step.given(2) else result


def _einsum(step: Step) -> Facts:
    given, arrow, out = step.attribute("equation").replace(" ", "").partition("->")
    labels = given.split(",")
    if not arrow or "." in given or any(len(set(own)) < len(own) for own in labels):
        raise CannotFollow
    return contracted(step, step.operands(), labels, out)


def _packed_product(step: Step) -> Facts:
    *outer, _ = step.shape()
    return step.operand().without([len(outer)], (*outer, step.attribute("N"))).computed()


def _normalization(step: Step) -> Facts:
    shape = step.shape()
    whole = combined([aligned(facts, shape) for facts in step.operands()], shape)
    return whole.mixed(range(step.axis(-1), len(shape)))


def _skip_normalization(step: Step) -> list[Facts]:
    result = _normalization(step)
    statistics = replace(result, shape=None)
    return [result, statistics, statistics, result]


def _cumulative(step: Step) -> Facts:
    return step.operand().mixed([axis % len(step.shape()) for axis in step.numbers(1) or ()])


def _window(step: Step) -> Facts:
    """A convolution or a pooling. It leaves an axis alone only if the window is one position wide there."""
    facts, old, is_convolution = step.operand(), step.shape(), step.node.op_type == "Conv"
    count = len(old) - 2
    widths: Sequence[Length] = step.shape(1)[2:] if is_convolution else step.attribute("kernel_shape")
    strides, dilations = (step.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = step.attribute("pads", [0] * 2 * count)
    shape, lost, mixed = [old[0], step.shape(1)[0] if is_convolution else old[1]], [1] * is_convolution, []
    for axis in range(count):
        reach = (widths[axis] - 1) * dilations[axis]
        padding = reach if step.attribute("auto_pad", "").startswith("SAME") else pads[axis] + pads[axis + count]
        shape.append(old[axis + 2] + padding - reach if strides[axis] == 1 else step.lengths.unknown())
        if shape[-1] != old[axis + 2]:
            lost.append(axis + 2)
        elif reach != 0:
            mixed.append(axis + 2)
    return step.with_new_axes(facts.without(lost, shape).mixed(mixed), lost)


def _global_pool(step: Step) -> Facts:
    shape = step.shape()
    return step.operand().without(range(2, len(shape)), (*shape[:2], *[1] * (len(shape) - 2))).computed()


MIXING_RULES: dict[str, Rule] = {
    **dict.fromkeys([*_SELECTING, *_SUMMING.split(), "ArgMax", "ArgMin"], _reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], _softmax),
    **dict.fromkeys(["MatMul", "MatMulInteger", "com.microsoft.DynamicQuantizeMatMul"], _matmul),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"], _normalization),
    **dict.fromkeys(["Conv", "MaxPool", "AveragePool", "LpPool"], _window),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], _global_pool),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "CumSum": _cumulative,
    "LpNormalization": lambda step: step.operand().mixed([step.axis(-1)]),
    "InstanceNormalization": lambda step: step.operand().mixed(range(2, len(step.shape()))),
    "GroupNormalization": lambda step: step.operand().mixed(range(1, len(step.shape()))),
    "DynamicQuantizeLinear": lambda step: [step.operand().mixed(range(len(step.shape()))), Facts(()), Facts(())],
    "com.microsoft.MatMulNBits": _packed_product,
    "com.microsoft.SkipLayerNormalization": _skip_normalization,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_normalization,
}
