"""Decides whether a model's padding can be skipped: by a proof on the graph, and then by runs on made-up masks."""

import logging
from collections.abc import Collection, Iterable, Sequence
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
from qtool.passes.padding.proof import hides_padding, prove
from qtool.passes.padding.region import TokenShapes, token_wise_nodes
from qtool.passes.padding.saving import saved_share
from qtool.passes.pipeline import FloatModels
from qtool.runtime.session import RuntimeRefusal, unoptimized
from qtool.runtime.streamed import open_session

logger = logging.getLogger(__name__)

_WORTH_SAYING = 0.05  # the least share of the work for which the flag is suggested


class _PaddingNeeded(Exception):
    """Says why a model has to compute its padded positions."""


@dataclass(frozen=True)
class _Reference:
    """What the model does before the rewrite: on the made-up feeds, and last on a real one."""

    feeds: Sequence[Feed]
    outputs: Sequence[Outputs]
    shapes: TokenShapes


@dataclass(frozen=True)
class _Plan:
    """How to skip the padding. `zeroed` are the outputs that change at padded positions, and `gap` what is unproved."""

    mask: Mask
    reference: _Reference
    zeroed: Sequence[str]
    gap: str

    @property
    def needs_word(self) -> str:
        """Why the user must ask for this, or nothing."""
        shown = [f"the output '{name}' would be zero at padded positions" for name in self.zeroed[:1]]
        return ", and ".join(filter(None, [*shown, self.gap]))


def skip_padding(
    floats: FloatModels, feeds: Sequence[Feed], *, asked: bool, threads: int = 0, data: Iterable[Feed] = ()
) -> FloatModels:
    """Return the models without their work on padding, if that is safe, and otherwise as they are.

    Only if `asked` may an output change, to zero at its padded positions, or the proof have a gap. `data` serves to
    say what asking would save.
    """
    try:
        plan = _first_fitting_plan(floats, feeds, threads)
        if asked or not plan.needs_word:
            return _skipping(floats, plan, threads)
        share = saved_share(floats.model, plan.mask, plan.reference.shapes, data)
        if share >= _WORTH_SAYING:
            message = (
                "--skip-padding would save about %.0f%% of the multiply-adds on this data. It is needed because %s"
            )
            logger.info(message, 100 * share, plan.needs_word)
    except _PaddingNeeded as reason:
        logger.log(logging.WARNING if asked else logging.DEBUG, "padding cannot be skipped in this model: %s", reason)
    return floats


def _first_fitting_plan(floats: FloatModels, feeds: Sequence[Feed], threads: int) -> _Plan:
    if not feeds:
        raise _PaddingNeeded("it takes no made-up input, so the check needs --data")
    if has_cache(floats.reference):
        raise _PaddingNeeded("it is a decoder with a cache")
    feed = max(feeds, key=len)  # the mask may be an optional input
    reasons, masks = [], list(possible_masks(floats.model, feed))
    for mask in [mask for mask in masks if hides_padding(floats.model.graph, mask)] or masks:
        try:
            return _plan(floats, feed, mask, threads)
        except _PaddingNeeded as reason:
            reasons.append(str(reason))
        except RuntimeRefusal as error:
            reasons.append(f"it fails with made-up values for '{mask.name}' ({error})")
    raise _PaddingNeeded(reasons[0] if reasons else "it has no input of [batch, token] that masks an attention")


def _plan(floats: FloatModels, feed: Feed, mask: Mask, threads: int) -> _Plan:
    recorder = _Recorder(floats.model, feed, threads)
    reference = recorder.reference(mask)
    if not token_wise_nodes(floats.model.graph, mask, reference.shapes):
        raise _PaddingNeeded("none of its products with weights works on [batch, token, feature]")
    proof = prove([model.graph for model in dict.fromkeys((floats.model, floats.folded))], mask, reference.shapes)
    if proof.refuted:
        raise _PaddingNeeded(proof.refuted)
    # The made-up rows need real tokens where the model picks one, or they would be computed whole.
    mask = replace(mask, picked=proof.picked)
    if proof.picked or proof.gap:
        reference = recorder.reference(mask, uncut=bool(proof.gap))
    del recorder  # its session holds the weights
    zeroed = list(dict.fromkeys([*proof.shown, *_outputs_that_show_padding(floats.model, mask, reference, threads)]))
    return _Plan(mask, reference, zeroed, proof.gap)


def _skipping(floats: FloatModels, plan: _Plan, threads: int) -> FloatModels:
    shapes = plan.reference.shapes
    model = packed(floats.model, plan.mask, shapes, plan.zeroed)
    folded = model if floats.folded is floats.model else packed(floats.folded, plan.mask, shapes, plan.zeroed)
    try:
        _check(folded, plan.mask, plan.reference, plan.zeroed, threads)
    except RuntimeRefusal as error:
        raise _PaddingNeeded(f"it would fail with made-up values for '{plan.mask.name}' ({error})") from error
    if plan.gap:
        logger.warning("padding is skipped as you asked, and made-up masks show no harm, but %s", plan.gap)
    return replace(floats, model=model, folded=folded)


class _Recorder:
    """Runs a model on made-up masks, and notes the shapes of all its tensors."""

    def __init__(self, model: ir.Model, feed: Feed, threads: int) -> None:
        copy = model.clone()
        editor = Editor(copy).after(copy.graph[-1])
        tensors = [value for value in defined_in(copy.graph) if value.name and isinstance(value.type, ir.TensorType)]
        self._sizes = {name_of(value): editor.op("Shape", [value], f"{value.name}_shape") for value in tensors}
        copy.graph.outputs.extend(self._sizes.values())
        self._model, self._feed, self._session = model, feed, open_session(copy, threads, unoptimized)
        self._given = self._session.run(feed)

    def reference(self, mask: Mask, *, uncut: bool = False) -> _Reference:
        try:
            return self._run(mask, padded_feeds(self._model, self._feed, mask, by_name=True, uncut=uncut))
        except RuntimeRefusal:
            return self._run(mask, padded_feeds(self._model, self._feed, mask, by_name=False, uncut=uncut))

    def _run(self, mask: Mask, feeds: Sequence[Feed]) -> _Reference:
        results, sizes = [*map(self._session.run, feeds), self._given], self._sizes.items()
        shapes = [{name: tuple(result[name_of(size)].tolist()) for name, size in sizes} for result in results]
        outputs = [{name: result[name] for name in output_names(self._model)} for result in results]
        return _Reference([*feeds, self._feed], outputs, TokenShapes(shapes, mask.name))


def _outputs_that_show_padding(model: ir.Model, mask: Mask, reference: _Reference, threads: int) -> list[str]:
    """Return the outputs whose padded positions change if noise replaces the padding. Any other change raises."""
    session = open_session(_with_noise(model, mask, reference.shapes), threads, unoptimized)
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
    session = open_session(model, threads, unoptimized)
    for feed, wanted in zip(reference.feeds, reference.outputs, strict=True):
        real = ~mask.is_padding(feed)
        for name, got in session.run(feed).items():
            meter = ErrorMeter()
            meter.add(*(side[real] if name in zeroed else side for side in (wanted[name], got)))
            if meter.sqnr_db < EQUAL_DB:  # products over fewer rows may round differently
                raise _PaddingNeeded(f"the output '{name}' would change")
