"""The formats that a layer can run in, and which of them a choice asks for."""

from qtool.config.schema import Choice
from qtool.formats import blocks, dynamic, lookup, mixture, recurrent, six_bits, stacks, static, trained
from qtool.formats.format import LayerFormat

LAYER_FORMATS: tuple[LayerFormat, ...] = (
    blocks.BLOCKS4,
    blocks.BLOCKS8,
    mixture.MIXTURE4,
    mixture.MIXTURE8,
    stacks.STACKED4,
    stacks.STACKED,
    lookup.LOOKUP,
    lookup.LOOKUP4,
    lookup.LOOKUP8,
    six_bits.PRODUCT6,
    six_bits.LOOKUP6,
    recurrent.LSTM,
    trained.TRAINED,
    dynamic.PER_ROW,
    dynamic.DYNAMIC,
    dynamic.ROUTED,
    static.STATIC,
)


def chosen_format(suitable: tuple[LayerFormat, ...], choice: Choice) -> LayerFormat | None:
    """Return the format that the choice names, or else the first that its other keys ask for."""
    named = (candidate for candidate in suitable if candidate.name == choice.format)
    return next(named, None) or next((candidate for candidate in suitable if candidate.is_chosen(choice)), None)
