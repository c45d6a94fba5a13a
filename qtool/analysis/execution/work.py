"""Counts each node's multiply-adds, and the share of them that runs on int8 kernels."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qtool.analysis.execution.inspected import InspectedModel
from qtool.errors import InputError
from qtool.feeds import Cache, Feed, InputSpec, synthetic_feed, synthetic_feed_fits, with_and_without_optional
from qtool.graph.query import input_at, shape_of
from qtool.ops.kernels import is_layer
from qtool.ops.layers.attention import inputs_with_head_sizes
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.runtime.session import RuntimeRefusal
from qtool.runtime.trace import trace_shapes

# Tried in turn on the dynamic axes: a text or a small image, a usual image, audio, then anything short.
_LENGTHS = (64, 224, 512, 16000, 8, 1)
_MAX_SYNTHETIC_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Work:
    """How much each node computes per feed, and where the shapes came from."""

    sizes: Sizes
    shapes: Literal["data", "synthetic", "declared"]
    by_node: dict[ir.Node, float]
    refusal: str = ""
    complete: bool = True

    @functools.cached_property
    def total(self) -> float:
        return sum(self.by_node.values())

    def share(self, nodes: list[ir.Node]) -> float:
        return sum(self.by_node.get(node, 0.0) for node in nodes) / self.total if self.total else 0.0


def measure_work(inspected: InspectedModel, feeds: list[Feed]) -> Work:
    """Count multiply-adds on the feeds; without any, on made-up input or else on the declared shapes."""
    model, refusal = inspected.model, ""
    shapes: Literal["data", "synthetic", "declared"] = "data" if feeds else "synthetic"
    if not feeds:
        feeds, refusal = _made_up_feeds(inspected)
    try:
        sizes = Sizes(trace_shapes(model, feeds, inspected.threads) if feeds else {})
    except RuntimeRefusal as error:
        sizes, refusal = Sizes(), str(error)
    running = [node for node, kernel in inspected.execution.kernels.items() if kernel.runs]
    complete = True
    if refusal:
        shapes = "declared"
        if all(value.type is not None for value in model.graph.inputs):  # a map has none here, and onnx may crash
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
        layers = (node for node in running if is_layer(node.op_type))
        complete = all(shape_of(input_at(node, 0)) and shape_of(node.outputs[0]) is not None for node in layers)
    by_node = {node: work for node in running if (work := multiply_adds(node, sizes))}
    return Work(sizes, shapes, by_node, refusal, complete)


def _prompt_and_step(inspected: InspectedModel, specs: tuple[InputSpec, ...]) -> Iterator[Feed]:
    """Yield a synthetic prompt and step, if the decoder runs on them. A merged export has a branch for each."""
    length = _LENGTHS[0]
    declared = inspected.model.graph.outputs[0].shape
    steps_only = declared is not None and len(declared) > 2 and str(declared[1]) == "1"
    calls = [(length, 1)] if steps_only else [(0, length), (length, 1)]
    for past, new in calls if synthetic_feed_fits(specs, length) else ():
        with contextlib.suppress(RuntimeRefusal):
            inspected.session.run(feed := synthetic_feed(specs, length, past=past, new=new))
            yield feed


def _made_up_feeds(inspected: InspectedModel) -> tuple[list[Feed], str]:
    """Return synthetic feeds that the model runs on, and the reason if there are none."""
    for specs in with_and_without_optional(inputs_with_head_sizes(inspected.model)):
        feeds, refusal = _made_up_for(inspected, specs)
        if feeds:
            break
    return feeds, refusal


def _made_up_for(inspected: InspectedModel, specs: tuple[InputSpec, ...]) -> tuple[list[Feed], str]:
    if Cache.of(specs).inputs and (calls := list(_prompt_and_step(inspected, specs))):
        return calls, ""
    free = any(spec.shape is None or not all(isinstance(size, int) for size in spec.shape[1:]) for spec in specs)
    refusal = ""
    for length in _LENGTHS if free else _LENGTHS[:1]:
        counts = (math.prod(n if isinstance(n, int) else length for n in (spec.shape or ())[1:]) for spec in specs)
        if free and length != _LENGTHS[-1] and sum(counts) > _MAX_SYNTHETIC_ELEMENTS:
            continue
        if not synthetic_feed_fits(specs, length):
            return [], "its inputs are too large to make up"
        feed = synthetic_feed(specs, length)
        try:
            inspected.session.run(feed)
            return [feed], ""
        except RuntimeRefusal as error:
            refusal = refusal or str(error)
    tensors = all(isinstance(value.type, ir.TensorType) for value in inspected.model.graph.inputs)
    if tensors and not free and all(spec.dtype.kind == "f" for spec in specs):  # any such input should have run
        remedy = "if it needs particular input, pass --data; otherwise export or quantize it again"
        raise InputError(inspected.path, f"onnxruntime cannot run it ({refusal})", remedy)
    return [], refusal
