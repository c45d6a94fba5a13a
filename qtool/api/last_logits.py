"""`--last-logits`: refusing it before the long work, and applying and checking it once the model is quantized."""

import contextlib
import logging
import math

import numpy as np
import onnx_ir as ir

from qtool.errors import InputError, Refuse
from qtool.feeds import Workload
from qtool.graph.query import name_of
from qtool.numerics.fidelity import ErrorMeter
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of
from qtool.passes.check.equivalence import EQUAL_DB
from qtool.passes.decoder.last_logits import logits_of, with_last_row
from qtool.passes.pipeline import FloatModels
from qtool.runtime.session import RuntimeRefusal, for_few_runs
from qtool.runtime.streamed import open_session

logger = logging.getLogger(__name__)

_FLAG = "--last-logits"
# Ranges that are found at run time round a row anew, which gives other noise of about the same size.
_SAME_NOISE_DB = 6


def output_to_narrow(floats: FloatModels, subject: object, unused: Refuse) -> str | None:
    """Return the name of the logits. If their last row cannot be computed alone, tell `unused` and return None."""
    model = floats.folded
    if (logits := logits_of(model)) is None:
        fact = f"{subject} is not a decoder with one output of logits as [batch, position, vocabulary]"
    elif any(spec_of(node).layer == PRODUCT for node in with_last_row(model, name_of(logits), model)[1]):
        return name_of(logits)
    else:
        fact = (
            f"would save nothing in {subject}: between its last product and '{logits.name}', something else reads "
            "all positions, or a node is not known to treat each alone"
        )
    unused(InputError(_FLAG, fact, "leave it out"))
    return None


def narrowed(model: ir.Model, output: str, floats: FloatModels, threads: int) -> ir.Model:
    """Return the quantized model with only the last row of `output`, once that is seen to be as good as before."""
    moved, _ = with_last_row(model, output, floats.folded)

    def rows(of: ir.Model) -> list[np.ndarray]:
        calls = Workload().calls(open_session(of, threads, for_few_runs).run, floats.feeds)
        return [outputs[output] for _, outputs in calls]

    def quality(got: list[np.ndarray]) -> float:
        meter = ErrorMeter()
        for exact, found in zip(wanted, got, strict=True):
            if exact.shape != found.shape:
                return -math.inf
            meter.add(exact, found)
        return meter.sqnr_db

    wanted, before = ([array[:, -1:].copy() for array in rows(each)] for each in (floats.folded, model))
    with contextlib.suppress(RuntimeRefusal):
        if quality(rows(moved)) >= min(quality(before) - _SAME_NOISE_DB, EQUAL_DB):
            return moved
    logger.warning("computing only the last row of '%s' changes it, so all are computed and the last is given", output)
    return with_last_row(model, output, None)[0]
