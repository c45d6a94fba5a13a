"""The roles that an operator can have. What a config does with it is the rule table's business."""

from dataclasses import dataclass
from enum import Enum, auto

RUNTIME_DOMAIN = "com.microsoft"


class Movement(Enum):
    """How an operator passes on values that it does not change."""

    NONE = auto()
    RESHAPES = auto()  # the same values in the same order
    PERMUTES = auto()  # the same values in another order
    SELECTS = auto()  # some of the values, at a cost that follows the output's size
    JOINS = auto()  # all its inputs, side by side


@dataclass(frozen=True)
class OpSpec:
    """The roles of an operator. One without a row has none of them, and is left alone."""

    # Layers.
    layer: str = ""  # the kind of layer whose multiply-adds it does, in float or on integers
    weight: int = 1  # the position of that layer's first weight
    integer_op: str = ""  # the operator that takes its place, where QDQ cannot reach an int8 kernel
    has_bias_input: bool = False
    unfused_bias: bool = False  # its bias is an Add of its own

    # What it does to values.
    movement: Movement = Movement.NONE
    reads_shape: bool = False  # it looks at no value
    converts: bool = False  # between float and integer codes
    clamps: bool = False  # it only limits values to a range
    fill_input: int | None = None  # where it takes a constant that defaults to zero
    gain_inputs: tuple[int, ...] = ()  # of a normalization: the gain and the shift per channel that it ends with
    is_ramp: bool = False  # alpha * x + beta, clipped to 0 and 1
    flat_outside: tuple[float, float] | None = None  # beyond these, it is within about 1e-4 of its limit

    # What commutes with it.
    channel_wise: bool = False  # it treats each channel alone, and keeps finite values finite
    homogeneous: bool = False  # f(g * x) = g * f(x), for a positive gain per channel

    # What onnxruntime does with it.
    fuses_into_convolution: bool = False  # a float convolution takes it in; after an int8 one it is a pass of its own
    keeps_layout: bool = False  # it runs on channels-last data as it is
    passes_qdq: bool = False  # the optimizer moves a Q or a DQ across it

    @property
    def moves_data(self) -> bool:
        """Return whether its output is its first input, rearranged."""
        return self.movement in (Movement.RESHAPES, Movement.PERMUTES)
