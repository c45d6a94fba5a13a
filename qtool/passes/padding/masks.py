"""Finds a model's attention mask, and makes synthetic feeds that are padded in several patterns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.feeds import Cache, Feed, InputSpec
from qtool.graph.query import input_specs, is_float, name_of, op_of, output_names
from qtool.ops.patterns.attention import masks_attention

# Which positions of a made-up row are real, by the row's length. Two lengths tell the token axis from the others.
_HALVES = (lambda at: at <= at[-1] // 2, lambda at: at > at[-1] // 2)
_PATTERNS = {
    7: (lambda at: at % 2 == 0, lambda at: at % 2 == 1, lambda at: at == at[-1]),
    11: _HALVES,
}


@dataclass(frozen=True)
class Mask:
    """An input of [batch, token] that holds `padded` at padding, and the other of 0 and 1 at real tokens.

    `picked` are the positions that the model reads whatever the mask says, as a classifier reads the first.
    """

    name: str
    padded: int
    picked: tuple[int, ...] = ()

    def input_of(self, graph: ir.Graph) -> ir.Value:
        return next(value for value in graph.inputs if value.name == self.name)

    def is_padding(self, feed: Feed) -> np.ndarray:
        return np.asarray(feed[self.name] == self.padded)


def possible_masks(model: ir.Model, feed: Feed) -> Iterator[Mask]:
    """Yield each input that may be the mask, once with 0 and once with 1 as the mark of padding."""
    for value in model.graph.inputs:
        given = feed.get(name_of(value))
        if given is not None and given.ndim == 2 and given.dtype.kind in "biuf" and masks_attention(model.graph, value):
            yield from (Mask(name_of(value), padded) for padded in (0, 1))


def has_cache(model: ir.Model) -> bool:
    """Whether the model gives back an input with more appended, as a decoder does with its keys and values."""
    grown = (node for value in model.graph.inputs if is_float(value) for node in value.consumers())
    is_appended = any(op_of(node) == "Concat" and node.outputs[0].is_graph_output() for node in grown)
    return is_appended or bool(Cache.of(input_specs(model), output_names(model)).fed_back)


def padded_feeds(model: ir.Model, feed: Feed, mask: Mask, *, by_name: bool, uncut: bool = False) -> list[Feed]:
    """Return the feed's first row under each made-up mask, cut short where the model allows it.

    The axes that follow the mask's are those with the same name or, without `by_name`, the same size. `uncut` adds
    masks of the feed's own length.
    """
    specs = {spec.name: _declared(spec, feed[spec.name]) for spec in input_specs(model) if spec.name in feed}
    given, declared = feed[mask.name], specs[mask.name]
    feeds = []
    for short, patterns in [*_PATTERNS.items(), *[(given.shape[1], _HALVES)] * uncut]:
        batch, length = (
            size if isinstance(size, int) else free for size, free in zip(declared, (len(patterns), short), strict=True)
        )
        rows = np.array([pattern(np.arange(length)) for pattern in patterns])
        rows[:, list(mask.picked)] = True
        rows[~rows.any(axis=1)] = True
        wanted = np.zeros(batch, np.intp), np.arange(length) % given.shape[1]
        keys: Sequence[object] = declared if by_name else given.shape
        resized = dict(feed)
        for name, axes in specs.items():
            for axis, size in enumerate(axes):
                key = size if by_name else feed[name].shape[axis]
                # Where both sizes are equal, the first axis is the batch.
                like = [which for which in ((1, 0) if axis else (0, 1)) if key is not None and keys[which] == key]
                if like and not isinstance(size, int):
                    resized[name] = np.take(resized[name], wanted[like[0]], axis, mode="wrap")
        for first in range(0, len(rows), batch):
            real = np.take(rows, np.arange(first, first + batch), 0, mode="wrap")
            feeds.append(resized | {mask.name: (real != bool(mask.padded)).astype(given.dtype)})
    return feeds


def _declared(spec: InputSpec, given: np.ndarray) -> tuple[int | str | None, ...]:
    return (None,) * given.ndim if spec.shape is None else spec.shape
