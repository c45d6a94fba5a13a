"""The order of the rewrites, and the check that they changed nothing."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.errors import InputError
from qtool.feeds import Feed, Outputs, synthetic_feed, synthetic_feed_fits
from qtool.graph.edit import Editor
from qtool.graph.load import ModelFile
from qtool.graph.query import input_specs, opset_of, top_graphs
from qtool.graph.shapes import forget_shapes, infer_shapes
from qtool.numerics.fidelity import ErrorMeter, as_array
from qtool.ops.layers.attention import inputs_with_head_sizes
from qtool.passes import (
    affine,
    attention,
    batch_first,
    cached_keys,
    canonical,
    equal_weights,
    gelu,
    hard_swish,
    layer_norm,
    no_ops,
    one_token,
    packed_qkv,
    rotary,
    shape_arithmetic,
    short_conv,
    softmax,
    tied_table,
)
from qtool.passes.constants import ConstantTooLarge, fold_constants
from qtool.passes.half_precision import uses_half, widen_half
from qtool.passes.normalize import normalize
from qtool.passes.opset import HIGHEST_QDQ_OPSET, PER_CHANNEL_OPSET, OpsetError, convert_opset
from qtool.passes.pattern import Match
from qtool.runtime.session import RuntimeRefusal, Session
from qtool.runtime.types import ask_runtime_for_types

logger = logging.getLogger(__name__)

# Two float models agree far better than this; a wrong rewrite, or even int8, far worse.
_EQUAL_DB, _EQUAL_HALF_DB, _EQUAL_LABELS_DB = 60, 40, 20


@dataclass(frozen=True)
class Rewrite:
    """A rewrite that changes what a tensor holds must rename it: calibration files know tensors by name."""

    name: str
    match: Match
    opset: int = PER_CHANNEL_OPSET


REWRITES = (
    Rewrite("no-ops", no_ops.match),
    Rewrite("gelu", gelu.match, gelu.OPSET),
    Rewrite("layer-norm", layer_norm.match, layer_norm.OPSET),
    Rewrite("softmax", softmax.match),
    Rewrite("hard-swish", hard_swish.match),
    Rewrite("canonical", canonical.match),
    Rewrite("affine", affine.match),
    Rewrite("short-conv", short_conv.match),
    Rewrite("one-token", one_token.match),
    Rewrite("equal-weights", equal_weights.match),
    Rewrite("shape-arithmetic", shape_arithmetic.match),
    Rewrite("tied-table", tied_table.match),
    Rewrite("rotary", rotary.match),
    Rewrite("attention", attention.match),
    Rewrite("cached-keys", cached_keys.match),
    Rewrite("packed-qkv", packed_qkv.match),
)
FOLD_SCALARS = Rewrite("scalars", affine.match_scalars)
_CHECKED_HERE = tuple(rewrite.name for rewrite in (*REWRITES, FOLD_SCALARS))
ALIGN_CHANNELS, RESIDUAL_SHAPES = "align-channels", "residual-shapes"  # applied last, by qtool.passes
PADDING = "padding"  # applied, and checked, by qtool.passes.padding
REWRITE_NAMES = (*_CHECKED_HERE, PADDING, ALIGN_CHANNELS, RESIDUAL_SHAPES)


@dataclass(frozen=True)
class FloatModels:
    """`model` is for the rule table as written. `folded` also has scalar Adds and Muls folded into their layers;
    it computes no tensor that `model` does not, so one calibration serves both."""

    model: ir.Model
    folded: ir.Model
    skipped: tuple[str, ...]


def prepare(source: ModelFile, feeds: Sequence[Feed], skip: Collection[str] = (), threads: int = 0) -> FloatModels:
    """The model with every rewrite that leaves its outputs on these feeds as they were."""
    base = _normalized(source)
    original = _open_original(source, base, threads)
    try:
        wanted = [original.run(feed) for feed in feeds]
    except RuntimeRefusal as error:
        raise InputError(source.path, f"fails on the data ({error})", "check the data's shapes and values") from error
    del original
    floor = _EQUAL_HALF_DB if uses_half(source.model) else _EQUAL_DB

    def attempt(skipped: Collection[str]) -> FloatModels | None:
        prepared = _rewritten(base, skipped)
        return prepared if _agrees(prepared.folded, feeds, wanted, floor, threads) else None

    if prepared := attempt(skip):
        return prepared
    if not (prepared := attempt(REWRITE_NAMES)):
        fact = f"gives other outputs once it is tidied and moved to opset {opset_of(base)}"
        raise InputError(source.path, fact, "export it again at opset 17 or later, in float32")
    for name in (name for name in _CHECKED_HERE if name not in skip):
        if better := attempt(set(prepared.skipped) - {name}):
            prepared = better
        else:
            logger.warning("the float rewrite '%s' changes this model's outputs, so it is left out", name)
    return prepared


def made_up_feeds(source: ModelFile) -> list[Feed]:
    """A feed on which the model runs, if one can be guessed."""
    model = _normalized(source)
    session = _open(model, source, 1)
    sized = {spec.name: spec for spec in inputs_with_head_sizes(source.model) if spec.is_cache}
    specs = tuple(sized.get(spec.name, spec) for spec in input_specs(model))
    for length in (32, 224, 1):
        if not synthetic_feed_fits(specs, length):
            continue
        try:
            session.run(feed := synthetic_feed(specs, length))
        except (RuntimeRefusal, MemoryError, ValueError):
            continue
        return [feed]
    return []


def check_constants(source: ModelFile) -> None:
    """Refuse a model whose constants would exhaust the memory as soon as onnxruntime loads it."""
    try:
        model = _tidied(source)
        infer_shapes(model)
        fold_constants(model)
    except ConstantTooLarge as error:
        raise _too_large(source, error) from error
    except (InputError, MemoryError):
        raise
    except Exception:  # the caller loads the model next, and onnxruntime says best what is wrong with it
        logger.debug("the constants of %s could not be checked", source.path, exc_info=True)


def _too_large(source: ModelFile, error: ConstantTooLarge) -> InputError:
    return InputError(source.path, str(error), "check the shapes it was exported with")


def _tidied(source: ModelFile) -> ir.Model:
    for graph in top_graphs(source.model):
        graph.sort()
    model = source.model.clone()
    normalize(model)
    return model


def _normalized(source: ModelFile) -> ir.Model:
    try:
        model = _tidied(source)
        if uses_half(model):
            widen_half(model)
        forget_shapes(model, types_too=True)
        _apply(model, batch_first.match)
        if (usable := min(max(opset_of(model), PER_CHANNEL_OPSET), HIGHEST_QDQ_OPSET)) != opset_of(model):
            convert_opset(model, usable)
        infer_shapes(model)
        fold_constants(model)
        infer_shapes(model)
        ask_runtime_for_types(model)
    except ConstantTooLarge as error:
        raise _too_large(source, error) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:
        _open(source.model, source, 1)  # a model that the runtime refuses too is bad input, not a fault here
        if isinstance(error, OpsetError):
            fact = f"cannot be moved from opset {opset_of(source.model)} to one with int8 operators ({error})"
            raise InputError(source.path, fact, "export it again at opset 17") from error
        raise
    return model


def _open_original(source: ModelFile, normalized: ir.Model, threads: int) -> Session:
    """A session on the model as the user gave it, or on its equal if only its recurrent layout stands in the way."""
    return _open(normalized if needs_stand_in(source.model) else source.model, source, threads)


def needs_stand_in(model: ir.Model) -> bool:
    return any(batch_first.is_batch_first(node) for graph in top_graphs(model) for node in graph.all_nodes())


def _open(model: ir.Model, source: ModelFile, threads: int) -> Session:
    try:
        return Session(model, threads)
    except RuntimeRefusal as error:
        remedy = "export it with standard operators at an opset that this onnxruntime supports, or upgrade onnxruntime"
        raise InputError(source.path, f"onnxruntime cannot load it ({error})", remedy) from error


def _rewritten(base: ir.Model, skip: Collection[str]) -> FloatModels:
    model = base.clone()
    for rewrite in (rewrite for rewrite in REWRITES if rewrite.name not in skip):
        if opset_of(model) < rewrite.opset:
            if not any(map(rewrite.match, model.graph.all_nodes())):
                continue
            try:
                convert_opset(model, rewrite.opset)
            except OpsetError:
                continue
            infer_shapes(model)
        if _apply(model, rewrite.match):
            infer_shapes(model)
    folded = model
    if FOLD_SCALARS.name not in skip and any(map(FOLD_SCALARS.match, model.graph.all_nodes())):
        folded = model.clone()
        _apply(folded, FOLD_SCALARS.match)
    return FloatModels(model, folded, tuple(name for name in _CHECKED_HERE if name in skip))


def _apply(model: ir.Model, match: Match) -> bool:
    editor, changed = Editor(model), False
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and (edit := match(node)):
            edit(editor.at(node))
            changed = True
    return changed


def _agrees(model: ir.Model, feeds: Sequence[Feed], wanted: Sequence[Outputs], floor: float, threads: int) -> bool:
    try:
        session = Session(model, threads)
        got = [session.run(feed) for feed in feeds]
    except RuntimeRefusal:
        return False
    for before, after in zip(wanted, got, strict=True):
        for name, output in before.items():
            meter = ErrorMeter()
            meter.add(output, after[name])
            if meter.sqnr_db < (floor if as_array(output).dtype.kind == "f" else _EQUAL_LABELS_DB):
                return False
    return True
