"""Estimates kernels' times from a target's prices, for use where none was measured."""

import math
from collections.abc import Iterable

import msgspec
import onnx_ir as ir

from qtool.analysis.execution.inspected import InspectedModel
from qtool.analysis.execution.runs import OptimizedNode
from qtool.config.read import target_names
from qtool.graph.query import input_at, is_constant
from qtool.numerics.layouts import Layout
from qtool.ops.kernels import DEQUANTIZE
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of, spec_of_kernel
from qtool.targets.costs import node_costs
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, Target, shipped_target

_DEFAULT_CLASS = "avx2"  # the same everywhere, so that findings do not depend on the machine


class Estimates:
    """Nanoseconds per feed: `ns` is what each optimized node takes, and `float_ns` what it would in a float model.

    `sources` has the optimized nodes that depend on an input, each with those that it reads.
    """

    def __init__(self, inspected: InspectedModel, sizes: Sizes, made_for: str | None) -> None:
        target, execution = _prices_for(made_for), inspected.execution
        self.sources: dict[OptimizedNode, list[OptimizedNode]] = {}
        self.elements: dict[OptimizedNode, float] = {}
        self.ns, self.float_ns = dict.fromkeys(execution.nodes, 0.0), dict.fromkeys(execution.nodes, 0.0)
        makers: dict[str, OptimizedNode] = {}
        inputs = {value.name for graph in inspected.model.graphs() for value in graph.inputs if not is_constant(value)}
        for node in execution.nodes:
            sources = [makers[name] for name in node.node.input if name in makers]
            fixed = not sources and inputs.isdisjoint(node.node.input)
            if node.origin in execution.constants or (node.origin is None and fixed):
                self.ns[node] = target.passes.dequantize * math.prod(node.dequantized_weight or [0])
                continue
            self.sources[node] = sources
            makers |= dict.fromkeys(filter(None, node.node.output), node)
            if node.origin is not None:
                self.elements[node] = sizes.elements(node.origin.outputs[0])
            else:  # a copy or a layout change, the size of what it reads
                self.elements[node] = self.elements[sources[0]] if sources else 0.0
            if spec_of_kernel(node.kernel.op).converts:
                price = target.passes.dequantize if node.kernel.op == DEQUANTIZE else target.passes.quantize
                self.ns[node] = price * self.elements[node]
            elif node.origin is not None:
                costs = float_and_int8_ns(target, node.origin, sizes)
                self.float_ns[node], self.ns[node] = costs[0], costs[node.kernel.int8]
        self.total_ns = sum(self.ns.values()) or 1.0

    def share(self, nodes: Iterable[OptimizedNode]) -> float:
        return sum(self.ns[node] for node in nodes) / self.total_ns


def _prices_for(made_for: str | None) -> Target:
    """Return the prices of the CPU class that a model was made for, if it names one, without the cost of a call."""
    # Made-up input is a batch of one, on which the fixed price of a call would hide what the model's form costs.
    target = shipped_target(made_for if made_for in target_names() else _DEFAULT_CLASS)
    kernels = {
        kernel: {name: prices | {"call": 0.0} for name, prices in formats.items()}
        for kernel, formats in target.kernels.items()
    }
    return msgspec.structs.replace(target, node=0.0, kernels=kernels)


def weight_layout(node: ir.Node, sizes: Sizes) -> Layout | None:
    spec = spec_of(node)
    shape = sizes.shape(input_at(node, spec.weight))
    return LAYER_KINDS[spec.layer].layout(node, shape) if spec.layer and all(shape) else None


def float_and_int8_ns(target: Target, node: ir.Node, sizes: Sizes, form: str = INT8_PRICES) -> tuple[float, float]:
    """Return what a node of any model takes in float, and in the format of that name."""
    spec, layout = spec_of(node), weight_layout(node, sizes)
    layer = Layer(spec.layer, (Weight(spec.weight, "", layout),), "") if layout else None
    in_float, in_format = node_costs(target, node, layer, sizes, form)
    return in_float, in_float if form == FLOAT_PRICES else in_format
