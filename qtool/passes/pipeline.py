"""Applies the float rewrites in order, and leaves out any that changes the model's outputs."""

from __future__ import annotations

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
from qtool.passes.exactness import must_be_exact
from qtool.passes.fuse import affine, gelu, hard_swish, layer_norm, softmax, unmasked_attention
from qtool.passes.layout import blocked_layout, short_conv
from qtool.passes.pattern import Edit, Match, apply_match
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
    match: Match
    opset: int = PER_CHANNEL_OPSET
    exact: bool = False  # it changes no bit, so it also applies where `must_be_exact` holds
    keeps_shapes: bool = False  # only the tensors that it adds need their shapes inferred
    finds_constants: bool = False  # more can be folded after it

    def edit_at(self, node: ir.Node) -> Edit | None:
        return self.match(node) if self.exact or not must_be_exact(node) else None


REWRITES = (
    Rewrite("carried-weights", carried_weights.match, exact=True, finds_constants=True),
    Rewrite("blocked-layout", blocked_layout.match, exact=True, finds_constants=True),
    Rewrite("fused-layers", fused_layers.match, exact=True),
    Rewrite("fused-embedding", fused_embedding.match, fused_embedding.OPSET),
    Rewrite("fused-attention", fused_attention.match),
    Rewrite("einsum", einsum.match),
    Rewrite("no-ops", no_ops.match, exact=True, keeps_shapes=True),
    Rewrite("gelu", gelu.match, gelu.OPSET, keeps_shapes=True),
    Rewrite("layer-norm", layer_norm.match, layer_norm.OPSET, keeps_shapes=True),
    Rewrite("softmax", softmax.match, exact=True),
    Rewrite("hard-swish", hard_swish.match, keeps_shapes=True),
    Rewrite("canonical", canonical.match, exact=True, keeps_shapes=True),
    Rewrite("affine", affine.match, keeps_shapes=True),
    Rewrite("short-conv", short_conv.match, keeps_shapes=True),
    Rewrite("unmasked-attention", unmasked_attention.match, exact=True),
    Rewrite("one-token", one_token.match),
    Rewrite("equal-weights", equal_weights.match, exact=True),
    Rewrite("shape-arithmetic", shape_arithmetic.match, exact=True),
    Rewrite("tied-table", tied_table.match, exact=True),
    Rewrite("rotary", rotary.match, exact=True),
    Rewrite("attention", attention.match, exact=True),
    Rewrite("cached-keys", cached_keys.match),
    Rewrite("packed-qkv", packed_qkv.match, exact=True),
)
FOLD_SCALARS = Rewrite("scalars", affine.match_scalars)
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
    model = folded = form.model
    declared = without_stale(model, form.declared, expected.shapes())
    applied = [rewrite.name for rewrite in REWRITES if rewrite.name not in skip and _apply(model, rewrite)]
    put_back(model, declared)
    if FOLD_SCALARS.name not in skip and any(map(FOLD_SCALARS.edit_at, model.graph.all_nodes())):
        apply_match(folded := model.clone(), FOLD_SCALARS.edit_at)
        applied.append(FOLD_SCALARS.name)
    return model, folded, applied


def _apply(model: ir.Model, rewrite: Rewrite) -> bool:
    if opset_of(model) < rewrite.opset:
        if not any(map(rewrite.edit_at, model.graph.all_nodes())):
            return False
        try:
            convert_opset(model, rewrite.opset)
        except OpsetError:
            return False
    old = set(model.graph.all_nodes())
    if not apply_match(model, rewrite.edit_at):
        return False
    if rewrite.keeps_shapes:
        infer_new_nodes(model, old)
    else:
        infer_shapes(model, outputs_too=True)
    if rewrite.finds_constants and fold_constants(model):
        infer_shapes(model, outputs_too=True)
    return True
