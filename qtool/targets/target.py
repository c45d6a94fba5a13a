"""A target as plain data: a CPU class's prices, and its runtime's profile. docs/formats.md describes its file."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomli_w

from qtool.config.read import TARGET_FOLDER, target_names
from qtool.config.schema import Profile
from qtool.errors import InputError, nearest
from qtool.files import read_toml, refusing
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.targets.kernels import GROUPED, KERNELS, Int8Convolutions, Kernel, LayerShape, Term, Terms, kernel_terms

FORMAT_VERSION = 1
FLOAT_PRICES, INT8_PRICES = _BOTH = "float", "int8"  # the second serves every format that has no prices of its own
STORED_PRICES = "stored"  # given where a runtime keeps a float layer's weights in 8 bits, and so has a kernel for that
_IN_FLOAT = FLOAT_PRICES, STORED_PRICES

ONNXRUNTIME = "onnxruntime"
# The class that lends its prices of grouped convolutions to a file that has none, and the layer that scales them.
_LENDER, _YARDSTICK = "avx2-slow", LayerShape(CONVOLUTION, 784, 10, 18, 7840, taps=9, planar=True)

Price = Annotated[float, msgspec.Meta(ge=0, le=1e7)]
Pair = tuple[Price, Price]  # in float, in int8


class Passes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The price per element of each pass that only converts a tensor."""

    quantize: Price
    dequantize: Price
    transpose: Price  # to or from channels-last
    reorder: Price  # to or from blocks of channels


class Target(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a model is quantized for. Prices are nanoseconds on one core."""

    version: int
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    architecture: str
    channel_block: Annotated[int, msgspec.Meta(ge=1, le=64)]
    int8_speedup: Annotated[float, msgspec.Meta(gt=0, le=1000)]  # on large products, by which "auto" knows the class
    node: Price
    other_operators: Pair
    passes: Passes
    operators: dict[str, Pair]
    attention: dict[str, Price]  # per multiply-add
    kernels: dict[Kernel, dict[str, dict[Term, Price]]]
    int8_convolutions: Int8Convolutions = Int8Convolutions()
    profile: Profile = Profile()
    features: tuple[str, ...] = ()  # the instruction sets without which "auto" does not take the class
    runtime: str = ONNXRUNTIME  # "auto" takes no other

    def __post_init__(self) -> None:
        for kernel in KERNELS:
            missing = {*_BOTH} - set(self.kernels.get(kernel, ()))
            if missing and (kernel in self.kernels or kernel not in GROUPED):
                raise ValueError(f"[kernels.{kernel}.{min(missing)}] is missing")

    def kernel_terms(self, shape: LayerShape, format_name: str) -> tuple[Kernel, Terms]:
        return kernel_terms(shape, self.channel_block, self.int8_convolutions, int8=format_name not in _IN_FLOAT)

    def layer_time(self, shape: LayerShape, format_name: str) -> float:
        return shape.calls * self.node + sum(self._times(shape, format_name).values())

    def time_lost(self, shape: LayerShape, before: str, after: str) -> float:
        """Return what a layer loses by a change of format, if the terms that get cheaper do not count."""
        old = self._times(shape, before)
        return sum(max(time - old.get(term, 0.0), 0.0) for term, time in self._times(shape, after).items())

    def _times(self, shape: LayerShape, format_name: str) -> Terms:
        kernel, terms = self.kernel_terms(shape, format_name)
        usual = self.kernels[kernel][FLOAT_PRICES if format_name in _IN_FLOAT else INT8_PRICES]
        prices = self.kernels[kernel].get(format_name, usual)
        return {term: price * terms.get(term, 0.0) for term, price in prices.items()}

    def to_toml(self) -> str:
        return tomli_w.dumps(msgspec.to_builtins(self))


@functools.cache
def shipped_target(name: str) -> Target:
    return _completed(_read(TARGET_FOLDER / f"{name}.toml"))


def load_target(name: str, subject: str = "target") -> Target:
    """Return the shipped class of that name, or else the price file."""
    if name in target_names():
        return shipped_target(name)
    if not os.path.isfile(name):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        remedy = nearest(name, ("auto", *target_names()))
        raise InputError(f"{subject} '{name}'", "is neither a CPU class nor a file", remedy)
    return _completed(_read(Path(name)))


def _completed(target: Target) -> Target:
    """Return the target with prices for grouped convolutions, which the files of qtool 0.2.0 do not have."""
    if not (missing := [kernel for kernel in GROUPED if kernel not in target.kernels]):
        return target
    lender = shipped_target(_LENDER)
    alike = msgspec.structs.replace(target, channel_block=lender.channel_block)
    scales = {name: alike.layer_time(_YARDSTICK, name) / lender.layer_time(_YARDSTICK, name) for name in _BOTH}
    lent = {
        kernel: {
            name: {term: price * scales[name] for term, price in lender.kernels[kernel][name].items()} for name in _BOTH
        }
        for kernel in missing
    }
    return msgspec.structs.replace(target, kernels=target.kernels | lent)


def _read(path: Path) -> Target:
    remedy = "correct it there, or write it again with `qtool measure`"
    document = read_toml(path, FORMAT_VERSION, remedy)
    if (base := document.pop("extends", None)) is not None:
        if base not in target_names():
            raise InputError(path, f"extends '{base}', which is no CPU class", nearest(str(base), target_names()))
        inherited = msgspec.to_builtins(shipped_target(base))
        document = _laid_over(document, {key: value for key, value in inherited.items() if key != "name"})
    with refusing(path, "is not a price file", remedy, msgspec.ValidationError):
        return msgspec.convert({"name": path.stem} | document, Target)


def _laid_over(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    tables = (key for key, value in own.items() if isinstance(value, dict) and isinstance(base.get(key), dict))
    return {**base, **own, **{key: _laid_over(own[key], base[key]) for key in tables}}
