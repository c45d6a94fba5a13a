"""Applies the steps that every model takes before the rewrites. Unlike those, they cannot be skipped."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from qtool.errors import InputError
from qtool.graph.load import ModelFile
from qtool.graph.query import behind, opset_of, top_graphs
from qtool.graph.shapes import forget_shapes, infer_shapes
from qtool.ops.table import spec_of
from qtool.passes.exactness import mark_exact
from qtool.passes.layout import batch_first
from qtool.passes.pattern import apply
from qtool.passes.simplify.constants import ConstantTooLarge, fold_constants
from qtool.passes.standard import trained_scales
from qtool.passes.standard.declarations import Declarations, infer_through_loops, set_aside
from qtool.passes.standard.half_precision import half_types, widen_half
from qtool.passes.standard.normalize import normalize
from qtool.passes.standard.opset import HIGHEST_QDQ_OPSET, PER_CHANNEL_OPSET, OpsetError, convert_opset
from qtool.runtime.probe import ask_runtime_for_types
from qtool.runtime.session import Configure, RuntimeRefusal, Session
from qtool.runtime.streamed import open_session

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StandardForm:
    """A model whose outputs have their inferred shapes. `frozen` names the weights that can no longer be fed."""

    model: ir.Model
    declared: Declarations
    frozen: tuple[str, ...]
    trained: bool  # whether it was a quantization-aware export, and so lacks the rounding of its activations


def standard_form(source: ModelFile, fed: Collection[str], skip: Collection[str]) -> StandardForm:
    """Return a normalized copy in float32, at an opset with int8 operators, with constants folded and shapes known."""
    try:
        model = _sorted_copy(source)
        frozen = normalize(model, fed)
        for half in half_types(model):
            widen_half(model, half)
        forget_shapes(model, types_too=True)
        declared = set_aside(model)
        apply(batch_first.rewrite, model)
        if (usable := min(max(opset_of(model), PER_CHANNEL_OPSET), HIGHEST_QDQ_OPSET)) != opset_of(model):
            convert_opset(model, usable)
        infer_through_loops(model)
        if fold_constants(model):
            infer_shapes(model, outputs_too=True)
        ask_runtime_for_types(model)
        trained = trained_scales.NAME not in skip and trained_scales.keep_trained_scales(model)
        mark_exact(model)
    except ConstantTooLarge as error:
        raise _too_large(source, error) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:
        open_model(source.model, source, 1)  # a model that the runtime refuses too is bad input, not a fault here
        if isinstance(error, OpsetError):
            fact = f"cannot be moved from opset {opset_of(source.model)} to one with int8 operators ({error})"
            raise InputError(source.path, fact, "export it again at opset 17") from error
        raise
    return StandardForm(model, declared, tuple(frozen), trained)


def check_constants(source: ModelFile) -> None:
    """Refuse a model whose constants would exhaust the memory as soon as onnxruntime loads it."""
    try:
        normalize(model := _sorted_copy(source))
        infer_shapes(model)
        fold_constants(model)
    except ConstantTooLarge as error:
        raise _too_large(source, error) from error
    except (InputError, MemoryError):
        raise
    except Exception:  # the caller loads the model next, and onnxruntime says best what is wrong with it
        logger.debug("the constants of %s could not be checked", source.path, exc_info=True)


def open_model(model: ir.Model, source: ModelFile, threads: int, configure: Configure | None = None) -> Session:
    try:
        return open_session(model, threads, configure)
    except RuntimeRefusal as error:
        remedy = "export it with standard operators at an opset that this onnxruntime supports, or upgrade onnxruntime"
        raise InputError(source.path, f"onnxruntime cannot load it ({error})", remedy) from error


def runs_only_in_standard_form(model: ir.Model) -> bool:
    """Return whether the model has a batch-first recurrent node or a layer in bfloat16, which onnxruntime refuses."""
    nodes = (node for graph in top_graphs(model) for node in graph.all_nodes())
    return any(batch_first.is_batch_first(node) or _multiplies_bfloat16(node) for node in nodes)


def _multiplies_bfloat16(node: ir.Node) -> bool:
    operands = (behind(value, "Transpose") for value in node.inputs) if spec_of(node).layer else ()
    return any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in operands)


def _sorted_copy(source: ModelFile) -> ir.Model:
    for graph in top_graphs(source.model):
        graph.sort()
    return source.model.clone()


def _too_large(source: ModelFile, error: ConstantTooLarge) -> InputError:
    return InputError(source.path, str(error), "check the shapes it was exported with")
