"""A CPU class as plain data: the prices that the cost model works with."""

from __future__ import annotations

import functools
import tomllib

import msgspec

from qtool.config.read import CONFIG_FOLDER

Prices = tuple[float, float]  # in float, in int8


class Target(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nanoseconds on one core. The files in configs/targets/ explain each price."""

    version: int
    quantize: float
    dequantize: float
    relayout: float
    node: float
    int8_layer: float
    int8_lstm_step: float
    multiply_add: Prices
    depthwise: Prices
    weight: Prices
    other_operators: Prices
    operators: dict[str, Prices]


@functools.cache
def reference_target() -> Target:
    return msgspec.convert(tomllib.loads((CONFIG_FOLDER / "targets" / "reference.toml").read_text("utf-8")), Target)
