"""The numbers that formats write: a range per tensor, codes and scales per weight, a bias per layer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qtool.numerics.ranges import CodeType, QuantParams


@dataclass(frozen=True)
class QuantizedWeight:
    """In 8 bits, `codes` has the weight's own shape and `scales` an entry for each row. Other formats have their own.

    A weight that is only stored in 8 bits can have `input_scales` too, shaped to multiply it. Its rows may be
    those that were rotated in blocks of `rotation` channels, which is undone before those scales apply.
    """

    codes: np.ndarray
    scales: np.ndarray
    input_scales: np.ndarray | None = None
    rotation: int = 0
    zero_point: int = 0  # that the written codes have; `codes` are without it


@dataclass(frozen=True)
class LayerParameters:
    weights: tuple[QuantizedWeight, ...]
    bias: np.ndarray | None  # float, and corrected for the rounding of the weights


@dataclass(frozen=True)
class Parameters:
    quant_params: Mapping[str, QuantParams]
    gains: Mapping[str, np.ndarray]  # of the smoothed tensors that need a Mul, shaped for it
    layers: Mapping[str, LayerParameters]
    rescaled: Mapping[str, Mapping[int, np.ndarray]]  # by position, new constants for float nodes that take up a gain
    activation_type: CodeType
    rotations: Mapping[str, tuple[int, int]]  # the channels and the block of each rotated tensor
