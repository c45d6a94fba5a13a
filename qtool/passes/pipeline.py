"""Applies the float rewrites in order, and leaves out any that changes the model's outputs."""

import bisect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import onnxruntime as ort

from qtool.errors import InputError, listed
from qtool.feeds import Feed, Workload
from qtool.graph.load import ModelFile
from qtool.graph.query import RANDOM_OPS, opset_of
from qtool.graph.shapes import infer_new_nodes, infer_shapes
from qtool.passes.check.equivalence import Expected
from qtool.passes.check.feeds import choose_check_feeds, made_up_feeds
from qtool.passes.decoder import attention, cached_keys, packed_qkv, rotary, tied_table
from qtool.passes.experts import unstack
from qtool.passes.fuse import affine, gelu, hard_swish, layer_norm, softmax, unmasked_attention
from qtool.passes.layout import blocked_layout, grouped_conv, short_conv
from qtool.passes.pattern import Edit, apply
from qtool.passes.shared_axes import contradicts_names, hide_shared_names
from qtool.passes.simplify import equal_weights, no_ops, one_token, shape_arithmetic
from qtool.passes.simplify.constants import fold_constants
from qtool.passes.standard import (
    canonical,
    carried_weights,
    einsum,
    fused_attention,
    fused_embedding,
    fused_layers,
    trained_scales,
)
from qtool.passes.standard.declarations import put_back, without_stale
from qtool.passes.standard.opset import PER_CHANNEL_OPSET, OpsetError, convert_opset
from qtool.passes.standard.standard_form import StandardForm, open_model, runs_only_in_standard_form, standard_form
from qtool.runtime.session import Configure, RuntimeRefusal, for_few_runs, unoptimized

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rewrite:
    """A named rewrite. One that changes a tensor's values must rename it, since calibration files go by name."""

    name: str
    edit: Edit
    opset: int = PER_CHANNEL_OPSET
    keeps_shapes: bool = False  # only the tensors that it adds need their shapes inferred
    finds_constants: bool = False  # more can be folded after it


HARD_SWISH = "hard-swish"
REWRITES = (
    Rewrite("carried-weights", carried_weights.rewrite, finds_constants=True),
    Rewrite("blocked-layout", blocked_layout.rewrite, finds_constants=True),
    Rewrite("fused-layers", fused_layers.rewrite),
    Rewrite("fused-embedding", fused_embedding.rewrite, fused_embedding.OPSET),
    Rewrite("fused-attention", fused_attention.rewrite),
    Rewrite("einsum", einsum.rewrite),
    Rewrite("no-ops", no_ops.rewrite, keeps_shapes=True),
    Rewrite("experts", unstack.rewrite, unstack.OPSET),
    Rewrite("gelu", gelu.rewrite, gelu.OPSET, keeps_shapes=True),
    Rewrite("layer-norm", layer_norm.rewrite, layer_norm.OPSET, keeps_shapes=True),
    Rewrite("softmax", softmax.rewrite),
    Rewrite(HARD_SWISH, hard_swish.rewrite, keeps_shapes=True),
    Rewrite("canonical", canonical.rewrite, keeps_shapes=True),
    Rewrite("affine", affine.rewrite, keeps_shapes=True),
    Rewrite("short-conv", short_conv.rewrite, keeps_shapes=True),
    Rewrite("grouped-conv", grouped_conv.rewrite, keeps_shapes=True),
    Rewrite("unmasked-attention", unmasked_attention.rewrite),
    Rewrite("one-token", one_token.rewrite),
    Rewrite("equal-weights", equal_weights.rewrite),
    Rewrite("shape-arithmetic", shape_arithmetic.rewrite),
    Rewrite("tied-table", tied_table.rewrite, tied_table.OPSET),
    Rewrite("rotary", rotary.rewrite),
    Rewrite("attention", attention.rewrite),
    Rewrite("cached-keys", cached_keys.rewrite),
    Rewrite("packed-qkv", packed_qkv.rewrite),
)
FOLD_SCALARS = Rewrite("scalars", affine.rewrite_with_scalars)
_CHECKED_HERE = tuple(rewrite.name for rewrite in (*REWRITES, FOLD_SCALARS))
# Applied last, to the written model.
ALIGN_CHANNELS, RESIDUAL_SHAPES, INNER_SOFTMAX = "align-channels", "residual-shapes", "inner-softmax"
PADDING = "padding"  # applied, and checked, by qtool.passes.padding
RUNTIME_ONLY = ("unmasked-attention", "rotary", "attention")  # these write operators that only onnxruntime has
REWRITE_NAMES = (trained_scales.NAME, *_CHECKED_HERE, PADDING, ALIGN_CHANNELS, RESIDUAL_SHAPES, INNER_SOFTMAX)


@dataclass(frozen=True)
class FloatModels:
    """The prepared float model, in two forms that share one calibration.

    `model` is for the rule table as written. `folded` also has scalar Adds and Muls folded into their layers, and
    computes no tensor that `model` lacks. `reference` is the user's model, or its standard form if onnxruntime cannot
    run it or runs it wrongly. `feeds` holds one complete feed, real or synthetic, if there is any.
    """

    model: ir.Model
    folded: ir.Model
    skipped: tuple[str, ...]
    reference: ir.Model
    feeds: tuple[Feed, ...]


def prepare(
    source: ModelFile,
    feeds: Iterable[Feed] | None,
    skip: Collection[str] = (),
    threads: int = 0,
    workload: Workload = Workload(),  # noqa: B008 (it is frozen)
) -> FloatModels:
    """Return the model with every rewrite that keeps its outputs, checked on the shapes among the feeds.

    Without feeds, the rewrites are checked on a synthetic one, and left out if the model runs on none.
    """
    chosen = None if feeds is None else choose_check_feeds(source.model, feeds, workload)
    fed = {*workload.state.values(), *(name for feed in chosen or () for name in feed)}
    form = standard_form(source, fed, skip)

    def expect(model: ir.Model, configure: Configure = for_few_runs) -> Expected:
        session = open_model(model, source, threads, configure)
        given = made_up_feeds(source.model, session) if chosen is None else chosen
        if chosen is None and any(node.op_type in RANDOM_OPS for node in form.model.graph.all_nodes()):
            del session  # it has drawn numbers already, and both models must draw the same
            session = open_model(model, source, threads, configure)
        try:
            return Expected.of(source.model, session, given, workload)
        except RuntimeRefusal as error:
            remedy = "check the data's shapes and values"
            raise InputError(source.path, f"fails on the data ({error})", remedy) from error

    def attempt(skipped: Collection[str], first: StandardForm | None = None) -> tuple[FloatModels, list[str]]:
        # Only a failed check needs the standard form again, so it is made anew and not kept.
        model, folded, applied = _rewritten(first or standard_form(source, fed, skip), skipped, expected)
        left_out = tuple(name for name in _CHECKED_HERE if name in skipped)
        return FloatModels(model, folded, left_out, reference, expected.feeds[:1]), applied

    def agrees(skipped: Collection[str]) -> bool:
        return expected.is_met_by(attempt(skipped)[0].folded, threads)

    reference = _plain_reference(source, fed, skip) if runs_only_in_standard_form(source.model) else source.model
    # Rounded activations would turn any rewrite's last bit into whole steps.
    expected = expect(_plain_reference(source, fed, skip) if form.trained else reference)
    if form.frozen:
        logger.warning(
            "weights that the model lists as inputs cannot be fed to the result (%d: %s); "
            "to keep one as an input, give it in the data",
            len(form.frozen),
            listed(form.frozen),
        )
    skipped = set(skip if expected.feeds else REWRITE_NAMES)
    prepared, applied = attempt(skipped, form)
    while not expected.is_met_by(prepared.folded, threads):
        if culprit := _first_wrong_rewrite(applied, agrees):
            logger.warning("the float rewrite '%s' changes this model's outputs, so it is left out", culprit)
            skipped.add(culprit)
        elif reference is source.model and expect(reference, _as_written).is_met_by(
            plain := _plain_reference(source, fed, skip), threads
        ):
            logger.warning(
                "onnxruntime changes the float model's outputs as it optimizes it, as a stale declared shape can "
                "make it do; the result follows what the model's nodes compute"
            )
            expected = expect(reference := plain)
        else:
            fact = f"gives other outputs once it is tidied and moved to opset {opset_of(prepared.model)}"
            raise InputError(source.path, fact, "export it again at opset 17 or later, in float32")
        prepared, applied = attempt(skipped)
    return prepared


def _first_wrong_rewrite(applied: Sequence[str], agrees: Callable[[Collection[str]], bool]) -> str | None:
    """Return the first rewrite that changes the outputs, found by bisection, or None if they change without any."""
    count = bisect.bisect(range(len(applied)), False, key=lambda n: not agrees(set(REWRITE_NAMES) - {*applied[:n]}))
    return applied[count - 1] if count else None


def _plain_reference(source: ModelFile, fed: Collection[str], skip: Collection[str]) -> ir.Model:
    form = standard_form(source, fed, skip)
    put_back(form.model, without_stale(form.model, form.declared, {}))
    return form.model


def _as_written(options: ort.SessionOptions) -> None:
    unoptimized(options)
    options.enable_mem_reuse = False  # which goes by the declared shapes too


def _rewritten(form: StandardForm, skip: Collection[str], expected: Expected) -> tuple[ir.Model, ir.Model, list[str]]:
    """Rewrite `form.model` in place. Return it, its form with scalars folded, and the rewrites that applied."""
    model = form.model
    declared = without_stale(model, form.declared, expected.shapes())
    applied = [rewrite.name for rewrite in REWRITES if rewrite.name not in skip and _apply(model, rewrite)]
    if any(contradicts_names(model, feed) for feed in expected.feeds):  # otherwise only the written model needs it
        _apply(model, Rewrite("shared-axes", hide_shared_names))
    put_back(model, declared)
    if FOLD_SCALARS.name not in skip and apply(FOLD_SCALARS.edit, folded := model.clone()):
        return model, folded, [*applied, FOLD_SCALARS.name]
    return model, model, applied


def _apply(model: ir.Model, rewrite: Rewrite) -> bool:
    if opset_of(model) < rewrite.opset:
        if not apply(rewrite.edit, model.clone()):  # the opset is raised only for a rewrite that applies
            return False
        try:
            convert_opset(model, rewrite.opset)
        except OpsetError:
            return False
    old = set(model.graph.all_nodes())
    if not apply(rewrite.edit, model):
        return False
    if rewrite.keeps_shapes:
        infer_new_nodes(model, old)
    else:
        infer_shapes(model, outputs_too=True)
    if rewrite.finds_constants and fold_constants(model):
        infer_shapes(model, outputs_too=True)
    return True
