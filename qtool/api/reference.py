"""Opening the user's model as the reference that `quantize` judges its candidates by."""

import logging

import onnx_ir as ir

from qtool.decisions import Codes
from qtool.feeds import Workload
from qtool.metrics.reference import Reference
from qtool.ops.kernels import kernel_spec
from qtool.ops.patterns.constants import is_quantized_already
from qtool.ops.table import spec_of
from qtool.passes.check.equivalence import Expected
from qtool.passes.pipeline import FloatModels
from qtool.runtime.saturation import open_without_saturation

logger = logging.getLogger(__name__)


def open_reference(floats: FloatModels, threads: int, codes: Codes, *, skip_padding: bool) -> Reference:
    """Return the reference, which runs without saturation unless the layers that qtool leaves as they are saturate.

    No candidate could remove the error of those, so they saturate on both sides and the user is told. For a target
    whose kernels never saturate, neither side does.
    """
    inherited = not codes.full_range_weights and _kept_layers_saturate(floats, threads)
    if inherited:
        logger.warning(
            "the layers that were quantized already are inexact on this CPU, as weights that saturate are. The result "
            "keeps them, and the figures here leave their error out; see `qtool inspect`, or give the float model"
        )
    return Reference(floats.reference, threads, may_saturate=inherited, skip_padding=skip_padding)


def _kept_layers_saturate(floats: FloatModels, threads: int) -> bool:
    model = floats.folded
    if not any(map(_is_quantized_layer, model.graph.all_nodes())):
        return False
    exact = Expected.of(model, open_without_saturation(model, threads), floats.feeds, Workload())
    return not exact.is_met_by(model, threads)


def _is_quantized_layer(node: ir.Node) -> bool:
    return kernel_spec(node.op_type).saturates or bool(spec_of(node).layer and is_quantized_already(node))
