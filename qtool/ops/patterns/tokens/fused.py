"""Rules for the operators that hold a whole attention or recurrent layer."""

from dataclasses import replace

from qtool.ops.patterns.tokens.bounds import BOUNDS_RULES, ONE, ZERO, Bounds, exactly
from qtool.ops.patterns.tokens.elementwise import aligned, combined
from qtool.ops.patterns.tokens.facts import Facts, Place, Shape
from qtool.ops.patterns.tokens.lengths import Length
from qtool.ops.patterns.tokens.mixing import contracted, softmax
from qtool.ops.patterns.tokens.step import CannotFollow, Reading, Rule, Step

RECURRENT = "recurrent layer"
_ROWS, _HEADS, _QUERIES, _KEYS = range(4)  # the axes of the scores
_DEFAULT_FILL = -10000.0


def _in_scores(facts: Facts, shape: Shape, axis: int) -> Facts:
    """Return the facts of [batch, token, feature] or [batch, head, token, feature], with the tokens on `axis`."""
    rank = len(facts.shape or ())
    if rank not in (3, 4):
        raise CannotFollow
    return facts.on_axes(shape, {0: _ROWS, rank - 2: axis}).computed()


def _as_bias(mask: Facts, fill: float) -> Facts:
    return combined([mask], mask.shape or (), lambda kept: BOUNDS_RULES["Where"](kept, ZERO, exactly(fill)))


def _attend(step: Step, sources: tuple[int, int, int], biases: list[Facts], *, cached: bool, width: Length) -> Facts:
    """Follow the attention's parts one by one. `sources` are the inputs with the queries, keys and values."""
    old = step.shape(sources[0])
    keys = step.lengths.unknown() if cached else step.shape(sources[1])[-2]
    shape = (old[0], step.lengths.unknown(), old[-2], keys)
    query, key, value = (
        _in_scores(step.operand(index), shape, axis)
        for index, axis in zip(sources, (_QUERIES, _KEYS, _KEYS), strict=True)
    )
    if cached:
        appended = {(Place(_KEYS), replace(origin, appended=True)) for origin in key.origins_at(Place(_KEYS))}
        key, value = key.without([_KEYS], shape), value.without([_KEYS], shape)
        key = replace(key, origins=key.origins | appended)
    scores = combined([query, key], shape)
    if any(step.attribute(name, 0) for name in ("unidirectional", "is_causal")):
        causal = Bounds(-float("inf"), 0)
        biases = [*biases, Facts(shape, causal, real=ZERO, diagonal=frozenset({Place(_QUERIES), Place(_KEYS)}))]
    for bias in biases:
        step.broadcast(shape, bias.shape or ())
        scores = combined([scores, aligned(bias, shape)], shape, BOUNDS_RULES["Add"])
    mixed = contracted(step, [softmax(scores, _KEYS), value], ["bhqk", "bhqk"], "bhq")
    return mixed.on_axes((*old[:-1], width), {_ROWS: 0, _QUERIES: len(old) - 2})


def _note_lengths(step: Step, index: int, surplus: int = 0) -> None:
    lengths = step.given(index)
    if lengths and lengths.surplus == surplus and lengths.rows in (None, Place(0)):
        reading = step.notes.readings[step.node]
        rows = step.operand().origins_at(Place(0))
        step.notes.readings[step.node] = replace(reading, rows=rows, is_masked=True, by_length=True)


def _runtime_attention(step: Step, sources: tuple[int, int, int], mask: int, past: int, width: Length) -> Facts:
    biases = [step.operand(5)] if step.given(5) else []
    if step.given(mask) and len(own := step.shape(mask)) in (2, 3):
        axes = {0: _ROWS, 1: _QUERIES, len(own) - 1: _KEYS}
        flags = step.operand(mask).on_axes((own[0], 1, own[1] if len(own) == 3 else 1, own[-1]), axes)
        biases.append(_as_bias(flags, step.attribute("mask_filter_value", _DEFAULT_FILL)))
    result = _attend(step, sources, biases, cached=bool(step.given(past)), width=width)
    _note_lengths(step, mask)
    return result


def _multi_head(step: Step) -> Facts:
    if len(step.shape()) != 3:
        raise CannotFollow
    *_, width = values = step.shape(2)
    return _runtime_attention(step, (0, 1, 2), 4, 6, width if len(values) == 3 else width * values[1])


def _projecting(step: Step) -> Facts:
    widths = step.attribute("qkv_hidden_sizes") or [step.lengths.quotient(step.shape(1)[1], 3)]
    return _runtime_attention(step, (0, 0, 0), 3, 4, widths[-1] or step.lengths.unknown())


def _grouped(step: Step) -> Facts:
    sources = (0, 1, 2) if step.given(1) else (0, 0, 0)
    result = _attend(step, sources, [], cached=True, width=step.lengths.unknown())
    _note_lengths(step, 5, surplus=-1)
    return result


def _standard(step: Step) -> Facts:
    biases, mask = [], step.node.inputs[3] if step.given(3) else None
    if mask is not None:
        flags = step.operand(3)
        is_boolean = mask.dtype.numpy().kind == "b" if mask.dtype else flags.bounds == Bounds(0, 1)
        biases.append(_as_bias(flags, -float("inf")) if is_boolean else flags)
    if step.attribute("softcap", 0) or step.given(6):
        raise CannotFollow
    width = step.shape(2)[-1] if len(step.shape()) == 4 else step.lengths.unknown()
    return _attend(step, (0, 1, 2), biases, cached=bool(step.given(4)), width=width)


def _rotary(step: Step) -> Facts:
    return step.operand().mixed([len(step.shape()) - 1])


def _embedding(step: Step) -> list[Facts]:
    """The embeddings, the number of real tokens in each row, and the embeddings before their normalization."""
    shape, mask = step.shape(), step.given(7)
    embedded = step.operand().on_axes((*shape, step.shape(2)[1]), {0: 0, 1: 1}).computed()
    counts = mask and mask.padded == {Place(1): ZERO} and mask.real == ONE
    return [embedded, Facts(shape[:1], rows=mask.rows, surplus=0) if mask and counts else Facts(shape[:1]), embedded]


def _recurrent(step: Step) -> list[Facts]:
    if step.attribute("layout", 0):
        raise CannotFollow
    facts, (length, batch, _), lengths = step.operand(), step.shape(), step.given(4)
    masked = lengths is not None and lengths.surplus == 0 and lengths.rows in (None, Place(0))
    reading = Reading(RECURRENT, facts.origins_at(Place(1)), facts.origins_at(Place(0)), masked, by_length=True)
    step.notes.readings[step.node] = reading
    directions, width, states = step.shape(2)[0], step.shape(2)[2], facts.mixed([0, 2])
    last = states.on_axes((directions, batch, width), {1: 1})
    return [states.on_axes((length, directions, batch, width), {0: 0, 1: 2}), last, last]


FUSED_RULES: dict[str, Rule] = {
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent),
    **dict.fromkeys(["RotaryEmbedding", "com.microsoft.RotaryEmbedding"], _rotary),
    "Attention": _standard,
    "com.microsoft.Attention": _projecting,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.GroupQueryAttention": _grouped,
    "com.microsoft.EmbedLayerNormalization": _embedding,
}
