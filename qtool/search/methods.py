"""The methods that the search can switch on for the whole model. They change only what a config leaves on "auto"."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from qtool.config.schema import AUTO, FLOAT, Choice, Choices
from qtool.formats.dynamic import DYNAMIC
from qtool.formats.static import STATIC, UNTRANSPOSED
from qtool.graph.query import name_of, operand
from qtool.numerics.rotation import block_for
from qtool.ops.sizes import Sizes
from qtool.search.candidates import Candidates

# A layer gets a method if the statistics say that it leaves at most this share of the noise. A range per row costs
# several passes over the input, so it must do far better than smoothing, which is nearly free.
WORTH_SMOOTHING, WORTH_ROWS = 0.7, 0.4
# A rotation must remove a tenth of the noise. Before a product of N outputs, a share of 384 / N is always enough.
_MOST_LEFT, _ROTATION_PRICE = 0.9, 384

GPTQ, ALL_ROWS, ROTATION = "compensated", "all-rows", "rotation"
ROWS = Choice(ranges="dynamic", per_row=True, smoothing=0)
_RANGE_PER_ROW = Choice(ranges="dynamic", per_row=True)
SMOOTHED_ROWS = dataclasses.replace(ROWS, smoothing=0.5)
_PLAIN = Choice(
    method="mse",
    ranges="static",
    per_row=False,
    smoothing=0,
    rotation=False,
    equalize=False,
    rounding="nearest",
    store=False,
    attention=False,
)


class Subject(NamedTuple):
    """The model that methods are applied to, and the choices that its user made."""

    candidates: Candidates
    requested: Choices
    sizes: Sizes

    def allows(self, layer: str, choice: Choice) -> bool:
        request = self.requested.of(layer)
        return all(getattr(request, key) in (AUTO, value) for key, value in choice.stated().items())


def plain(choices: Choices) -> Choices:
    """Return the choices with every "auto" at its plainest."""

    def settled(choice: Choice) -> Choice:
        stated = choice.stated()
        return dataclasses.replace(choice, **{key: v for key, v in _PLAIN.stated().items() if stated.get(key) == AUTO})

    return Choices(settled(choices.common), {name: settled(choice) for name, choice in choices.nodes.items()})


def _everywhere(choice: Choice, subject: Subject, choices: Choices) -> Choices:
    (key,), requested = choice.stated(), subject.requested
    if getattr(requested.common, key) == AUTO:
        choices = choices.with_common(choice)
    # The search leaves alone the weights of a layer that the user left in float.
    if choice.equalize and requested.common.equalize == AUTO:
        excluded = [name for name, own in requested.nodes.items() if own.path == FLOAT and own.equalize is None]
        choices = choices.with_nodes(dict.fromkeys(excluded, Choice(equalize=False)))
    return choices.with_nodes({name: choice for name, own in requested.nodes.items() if getattr(own, key) == AUTO})


def _smoothed(subject: Subject, choices: Choices) -> Choices:
    """Apply SmoothQuant to the layers whose input has outlier channels."""
    candidates, requested, _ = subject
    plan, activations = candidates.plan(choices), candidates.activations
    changes: dict[str, Choice] = {}
    int8_only = {tensor for planned in plan.nodes.values() for tensor in planned.writes}
    for tensor, readers in activations.readers.items():
        free = [name for name in readers if plan.nodes[name].int8 and requested.of(name).smoothing == AUTO]
        # An int8 Add that borrows the layer's codes would have to go to float.
        others = operand(candidates.info[readers[0]].node, 0).consumers()
        borrowed = any(plan.nodes[name_of(node)].reads for node in others if node.name not in readers)
        if free and tensor not in int8_only and not borrowed and not choices.of(free[0]).per_row:
            strength, left = activations.best_smoothing(*activations.smoothing(tensor, 0).tensors)
            if (form := plan.nodes[free[0]].weight_format) and form.smoothing is not None:
                strength, left = form.smoothing, 0.0
            changes |= dict.fromkeys(free if left < WORTH_SMOOTHING else (), Choice(smoothing=strength))
    return choices.with_nodes(changes)


def _per_row(subject: Subject, choices: Choices) -> Choices:
    """Give a range per row to the products whose input has outlier rows, such as a transformer's attention sinks."""
    candidates = subject.candidates
    plan, activations = candidates.plan(choices), candidates.activations
    changes: dict[str, Choice] = {}
    # Those rows set the channels' extremes too, so smoothing goes only half way, and only if it is in use.
    options = [SMOOTHED_ROWS, ROWS] if plan.gains else [ROWS]
    for tensor, readers in activations.readers.items():
        products = [name for name in readers if plan.nodes[name].int8 and candidates.info[name].has_row_ranges]
        choice = next((option for option in options if all(subject.allows(name, option) for name in products)), None)
        if products and choice and plan.nodes[products[0]].format in (STATIC, UNTRANSPOSED, DYNAMIC):
            strength = plan.gains[tensor].strength if tensor in plan.gains else 0.0
            if activations.noise_left_per_row(tensor, strength, float(choice.smoothing or 0)) < WORTH_ROWS:
                changes |= dict.fromkeys(products, _for_one_row(subject, choice, products[0]))
    return choices.with_nodes(changes)


def _rotated(subject: Subject, choices: Choices) -> Choices:
    """Rotate the inputs that still have outliers, where their products find the range at run time."""
    candidates = subject.candidates
    plan, activations = candidates.plan(choices), candidates.activations
    changes: dict[str, Choice] = {}
    for tensor, readers in activations.readers.items():
        planned = plan.nodes[readers[0]]
        form, layer = planned.weight_format, planned.layer
        if (
            form
            and layer
            and form.quantizes_input
            and layer.channel_axis == -1
            and block_for(layer.weights[0].layout.depth)
        ):
            before = plan.gains[tensor].strength if tensor in plan.gains else 0.0
            strength, left = candidates.best_rotation(tensor, form, before)
            choice = Choice(rotation=True, smoothing=strength)
            # Its time is fixed for each input, and so counts for less the more outputs that input has.
            outputs = sum(own.weights[0].layout.channels for name in readers if (own := plan.nodes[name].layer))
            most = max(form.rotation[1], min(1 - _ROTATION_PRICE / outputs, _MOST_LEFT))
            if left < most and all(subject.allows(name, choice) for name in readers):
                changes |= dict.fromkeys(readers, choice)
    return choices.with_nodes(changes)


def _all_rows(subject: Subject, choices: Choices) -> Choices:
    """Give a range per row to every product that finds one range for a whole batch."""
    plan, info = subject.candidates.plan(choices), subject.candidates.info
    products = (name for name, planned in plan.nodes.items() if planned.format is DYNAMIC)
    free = (name for name in products if info[name].has_row_ranges and subject.allows(name, _RANGE_PER_ROW))
    return choices.with_nodes(dict.fromkeys(free, _RANGE_PER_ROW))


def _for_one_row(subject: Subject, choice: Choice, product: str) -> Choice:
    """A product that takes one row at a time, as at a decoder's step, has a range for each without the passes."""
    node, sizes = subject.candidates.info[product].node, subject.sizes
    row = (sizes.shape(node.inputs[0]) or (1,))[-1]
    one_row = sizes.elements(node.inputs[0]) < 1.5 * row * sizes.runs(node)
    plainer = dataclasses.replace(choice, per_row=False)
    return plainer if one_row and subject.allows(product, plainer) else choice


class Method(NamedTuple):
    """The search starts with the methods that `usually_help`, so that they serve when there is no budget for trials."""

    apply: Callable[[Subject, Choices], Choices]
    usually_helps: bool = True
    takes_time: bool = False


# They are applied in this order.
METHODS = {
    "gptq": Method(partial(_everywhere, Choice(rounding=GPTQ))),
    "cautious": Method(partial(_everywhere, Choice(method="cautious"))),
    "minmax": Method(partial(_everywhere, Choice(method="minmax")), usually_helps=False),
    "equalize": Method(partial(_everywhere, Choice(equalize=True))),
    "dynamic": Method(partial(_everywhere, Choice(ranges="dynamic")), usually_helps=False),
    "smoothing": Method(_smoothed, takes_time=True),
    "per-row": Method(_per_row, takes_time=True),
    ROTATION: Method(_rotated, usually_helps=False, takes_time=True),
    ALL_ROWS: Method(_all_rows, usually_helps=False, takes_time=True),
}
