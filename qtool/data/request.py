"""What the data is asked for: a model's inputs, and the user's options checked against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.data.options import DataOptions
from qtool.data.shapes import fits, show, show_inputs
from qtool.errors import InputError, nearest
from qtool.feeds import Feed, InputSpec

CUSTOM_READER = "write a reader and pass --data FILE.py:FUNCTION"


@dataclass(frozen=True)
class Request:
    """A model's inputs, with --shape applied, and the user's options."""

    inputs: tuple[InputSpec, ...]
    options: DataOptions
    models: Sequence[Path] = ()  # the files beside which a tokenizer or a preprocessor may lie
    runs: Callable[[Feed], bool] = lambda sample: True  # whether the model runs on a sample that a reader made

    @property
    def wanted(self) -> tuple[InputSpec, ...]:
        """The inputs that the data must supply."""
        return tuple(spec for spec in self.in_order if not spec.is_optional)

    @property
    def optional(self) -> tuple[InputSpec, ...]:
        return tuple(spec for spec in self.in_order if spec.is_optional)

    @property
    def usable(self) -> tuple[InputSpec, ...]:
        """The inputs that a reader fills if it can: the wanted ones, then the optional ones."""
        return (*self.wanted, *self.optional)

    @property
    def in_order(self) -> tuple[InputSpec, ...]:
        """The wanted and the optional inputs, in the model's order."""
        supplied = {*self.options.state.values(), *self.options.fill}
        return tuple(spec for spec in self.inputs if spec.name not in supplied and not spec.has_default)

    def by_position(self) -> list[tuple[InputSpec, ...]]:
        """Return the inputs that unnamed data may stand for: the wanted ones, with ever more of the optional ones."""
        left_out = (self.optional[count:] for count in range(not self.wanted, len(self.optional) + 1))
        return [tuple(spec for spec in self.in_order if spec not in rest) for rest in left_out]

    def spec(self, name: str) -> InputSpec:
        return next(spec for spec in self.inputs if spec.name == name)

    def refuse_unfilled(self, filled: Sequence[str], source: object, kind: str) -> None:
        """Raise InputError if the model needs an input beyond those that this kind of data has `filled`."""
        if missing := [spec for spec in self.wanted if spec.name not in filled]:
            name = missing[0].name
            remedy = f"add --fill {name}=VALUE or --state OUTPUT={name}, or {CUSTOM_READER}"
            raise InputError(
                source, f"{kind} cannot supply the input{'s' * (len(missing) > 1)} {show_inputs(missing)}", remedy
            )


def make_request(
    inputs: tuple[InputSpec, ...], outputs: Sequence[str], options: DataOptions, models: Sequence[Path]
) -> Request:
    """Return the request, after checking the names in the options against the model."""
    names = [spec.name for spec in inputs]
    for output in options.state:
        if output not in outputs:
            remedy = "write the output first: OUTPUT=INPUT" if output in names else nearest(output, outputs)
            raise InputError("--state", f"the model has no output '{output}'", remedy)
    targets = list(options.state.values())
    for flag, given in (("--state", targets), ("--fill", list(options.fill)), ("--shape", list(options.shape))):
        for name in given:
            if name not in names:
                raise InputError(flag, f"the model has no input '{name}'", nearest(name, names))
            if given.count(name) > 1:
                raise InputError(flag, f"names the input '{name}' twice", "give each input once")
    request = Request(tuple(_with_shape(spec, options.shape.get(spec.name)) for spec in inputs), options, models)
    if not request.usable:
        raise InputError("--data", "the model has no input left for data to supply", "check --state and --fill")
    return request


def _with_shape(spec: InputSpec, shape: tuple[int, ...] | None) -> InputSpec:
    if shape is None:
        return spec
    if not fits(shape, spec.shape):
        fact = f"{show(shape)} does not fit the input '{spec.name}' {show(spec.shape)}"
        raise InputError("--shape", fact, "give every axis, and change only the dynamic ones")
    return replace(spec, shape=tuple(shape))
