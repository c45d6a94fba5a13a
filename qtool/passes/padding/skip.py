"""Decides whether a model's padding can be skipped, by running it on synthetic masks."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs
from qtool.graph.edit import Editor
from qtool.graph.query import defined_in, is_float, name_of, output_names
from qtool.numerics.fidelity import ErrorMeter, as_array
from qtool.passes.check.equivalence import EQUAL_DB
from qtool.passes.padding.masks import Mask, has_cache, padded_feeds, possible_masks
from qtool.passes.padding.packing import packed
from qtool.passes.padding.region import TokenShapes, token_wise_nodes, truncates
from qtool.passes.pipeline import FloatModels
from qtool.runtime.session import RuntimeRefusal, Session, unoptimized

logger = logging.getLogger(__name__)


class _PaddingNeeded(Exception):
    """Says why a model has to compute its padded positions."""


@dataclass(frozen=True)
class _Reference:
    """What the model does before the rewrite: on the made-up feeds, and last on a real one."""

    feeds: Sequence[Feed]
    outputs: Sequence[Outputs]
    shapes: TokenShapes


def skip_padding(floats: FloatModels, feeds: Sequence[Feed], *, asked: bool, threads: int = 0) -> FloatModels:
    """Return the models without their work on padding, if that is safe, and otherwise as they are.

    Only if `asked` may an output change: to zero, at its padded positions.
    """
    try:
        return _with_first_fitting_mask(floats, feeds, asked, threads)
    except _PaddingNeeded as reason:
        logger.log(logging.WARNING if asked else logging.DEBUG, "padding cannot be skipped in this model: %s", reason)
        return floats


def _with_first_fitting_mask(floats: FloatModels, feeds: Sequence[Feed], may_zero: bool, threads: int) -> FloatModels:
    if not feeds:
        raise _PaddingNeeded("it takes no made-up input, so the check needs --data")
    if has_cache(floats.model):
        raise _PaddingNeeded("it is a decoder with a cache")
    reasons = []
    for mask in possible_masks(floats.model, feeds[0]):
        try:
            return _with_mask(floats, feeds[0], mask, may_zero, threads)
        except _PaddingNeeded as reason:
            reasons.append(str(reason))
        except RuntimeRefusal as error:
            reasons.append(f"it fails with made-up values for '{mask.name}' ({error})")
    raise _PaddingNeeded(reasons[0] if reasons else "it has no input of [batch, token] that masks an attention")


def _with_mask(floats: FloatModels, feed: Feed, mask: Mask, may_zero: bool, threads: int) -> FloatModels:
    reference = _run_reference(floats.model, feed, mask, threads)
    if truncates(floats.model.graph, reference.shapes):
        raise _PaddingNeeded("it cuts long inputs short")
    if not token_wise_nodes(floats.model.graph, mask, reference.shapes):
        raise _PaddingNeeded("none of its products with weights works on [batch, token, feature]")
    zeroed = _outputs_that_show_padding(floats.model, mask, reference, threads)
    if zeroed and not may_zero:
        raise _PaddingNeeded(f"the output '{zeroed[0]}' has values at padded positions")
    model = packed(floats.model, mask, reference.shapes, zeroed)
    folded = model if floats.folded is floats.model else packed(floats.folded, mask, reference.shapes, zeroed)
    _check(folded, mask, reference, zeroed, threads)
    return replace(floats, model=model, folded=folded)


def _run_reference(model: ir.Model, feed: Feed, mask: Mask, threads: int) -> _Reference:
    copy = model.clone()
    editor = Editor(copy).after(copy.graph[-1])
    tensors = [value for value in defined_in(copy.graph) if value.name and isinstance(value.type, ir.TensorType)]
    sizes = {name_of(value): editor.op("Shape", [value], f"{value.name}_shape") for value in tensors}
    copy.graph.outputs.extend(sizes.values())
    session = Session(copy, threads, unoptimized)

    def run(*, by_name: bool) -> _Reference:
        feeds = [*padded_feeds(model, feed, mask, by_name=by_name), feed]
        results = [session.run(each) for each in feeds]
        shapes = [{name: tuple(result[name_of(size)].tolist()) for name, size in sizes.items()} for result in results]
        outputs = [{name: result[name] for name in output_names(model)} for result in results]
        return _Reference(feeds, outputs, TokenShapes(shapes, mask.name))

    try:
        return run(by_name=True)
    except RuntimeRefusal:
        return run(by_name=False)


def _outputs_that_show_padding(model: ir.Model, mask: Mask, reference: _Reference, threads: int) -> list[str]:
    """Return the outputs whose padded positions change if noise replaces the padding. Any other change raises."""
    session = Session(_with_noise(model, mask, reference.shapes), threads, unoptimized)
    shown: dict[str, None] = {}
    for feed, wanted in zip(reference.feeds[:-1], reference.outputs, strict=False):
        got, real = session.run(feed), ~mask.is_padding(feed)
        for output in model.graph.outputs:
            before, after = (as_array(side[name_of(output)]) for side in (wanted, got))
            if not _identical(before, after):
                over_tokens = reference.shapes.of(output) == () or reference.shapes.width(output)
                if not (over_tokens and before.shape == after.shape and _identical(before[real], after[real])):
                    raise _PaddingNeeded(f"the output '{output.name}' depends on the padded positions")
                shown[name_of(output)] = None
    return list(shown)


def _with_noise(model: ir.Model, mask: Mask, shapes: TokenShapes) -> ir.Model:
    copy, rng = model.clone(), np.random.default_rng(0)
    region = token_wise_nodes(copy.graph, mask, shapes)
    editor, inside = Editor(copy).at(copy.graph[0]), set(region)
    given = mask.input_of(copy.graph)
    values = editor.op("Cast", [given], "mask", to=ir.DataType.FLOAT)
    padding = editor.op("Equal", [values, editor.constant(np.float32(mask.padded), "padded")], "padding")
    padding = editor.op("Unsqueeze", [padding, editor.integers(2)], "padding")
    for node in region:
        for value in node.outputs:
            if value.is_graph_output() or not inside.issuperset(value.consumers()):
                noise = editor.constant(rng.standard_normal(shapes.width(value), np.float32), "noise")
                noise = noise if is_float(value) else editor.at(node).op("Cast", [noise], "noise", to=value.dtype)
                noisy = editor.after(node).node("Where", [padding, noise, None], "noisy")
                editor.take_over(value, noisy.outputs[0])
                noisy.replace_input_with(2, value)
    return copy


def _identical(before: np.ndarray, after: np.ndarray) -> bool:
    return np.array_equal(before, after, equal_nan=before.dtype.kind == "f")


def _check(model: ir.Model, mask: Mask, reference: _Reference, zeroed: Collection[str], threads: int) -> None:
    session = Session(model, threads, unoptimized)
    for feed, wanted in zip(reference.feeds, reference.outputs, strict=True):
        real = ~mask.is_padding(feed)
        for name, got in session.run(feed).items():
            meter = ErrorMeter()
            meter.add(*(side[real] if name in zeroed else side for side in (wanted[name], got)))
            if meter.sqnr_db < EQUAL_DB:  # products over fewer rows may round differently
                raise _PaddingNeeded(f"the output '{name}' would change")
