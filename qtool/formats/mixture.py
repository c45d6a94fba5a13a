"""A mixture of experts as onnxruntime's QMoE. Only with scales in blocks does that multiply integers."""

from collections.abc import Mapping
from operator import methodcaller
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.blocks import Blocks4, stored_scales
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters
from qtool.formats.writer import GraphWriter
from qtool.graph.query import attribute, input_at, name_of, operand
from qtool.numerics.blocks import BLOCK
from qtool.ops.kernels import INT8_ACCURACY_LEVEL
from qtool.ops.layer import Layer
from qtool.ops.layers.experts import INTEGER_MIXTURE, MIXTURE, ROUTER
from qtool.ops.spec import OpSpec

_ZERO_POINT = 128  # what the kernel assumes for 8 bits
_ROUTER_WEIGHTS = 14  # a position among its inputs

Packed = tuple[ir.Value, ir.Value]  # a weight's codes and scales


class Mixture8(LayerFormat):
    name = "blocks8"
    description = "its experts have 8 bits, and it quantizes their inputs per block"
    is_default = quantizes_input = True
    pairs = False
    kernel_names = ("QMoE",)

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == MIXTURE and layer.has_whole_blocks(BLOCK)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        editor, packed = writer.editor.at(node), []
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            codes = writer.constant(quantized.codes, f"{weight.name}_uint8", _unsigned)
            # The blocks of a row share its scale, which the runtime repeats as it loads the model.
            scales = writer.constant(quantized.scales, f"{weight.name}_scale", weight.layout.broadcast)
            repeats = editor.integers(1, 1, weight.layout.depth // BLOCK)
            packed.append((codes, editor.op("Tile", [scales, repeats], f"{weight.name}_scales")))
        _replace(writer, node, layer, packed, 8)


class Mixture4(Blocks4):
    description = f"its experts have 4 bits, in blocks of {BLOCK}"
    smooths = False
    kernel_names = Mixture8.kernel_names
    next_rungs: ClassVar[Mapping[str, float]] = {Mixture8.name: 0.02}

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return MIXTURE8.suits(layer, spec, rule)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        packed = []
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            shape = (*weight.layout.shape[:2], -1)
            codes = writer.constant(quantized.codes, f"{weight.name}_int4", methodcaller("reshape", shape))
            packed.append((codes, stored_scales(writer, quantized.scales, weight.name, shape)))
        _replace(writer, node, layer, packed, 4)


def _unsigned(codes: np.ndarray) -> np.ndarray:
    return codes.view(np.uint8) ^ np.uint8(_ZERO_POINT)


def _replace(writer: GraphWriter, node: ir.Node, layer: Layer, packed: list[Packed], bits: int) -> None:
    editor, name = writer.editor, name_of(node)
    x, scores = (writer.activations.smoothed(operand(node, position), node) for position in (0, ROUTER))
    inputs: list[ir.Value | None] = [x, scores]
    for weight, (codes, scales) in zip(layer.weights, packed, strict=True):
        inputs += [codes, scales, input_at(node, weight.position + 1)]  # its bias follows each weight
    editor.at(node)
    if not attribute(node, "normalize_routing_weights", 0):
        # Left to itself, QMoE makes the shares of the picked experts add up to 1, whatever this attribute says.
        inputs += [*[None] * (_ROUTER_WEIGHTS - len(inputs)), editor.op("Softmax", [scores], f"{name}_shares", axis=-1)]
    form = {"expert_weight_bits": bits, "block_size": BLOCK, "accuracy_level": INT8_ACCURACY_LEVEL}
    editor.replace_node(node, editor.op(INTEGER_MIXTURE, inputs, f"{name}_int{bits}", **node.attributes, **form))


MIXTURE8, MIXTURE4 = Mixture8(), Mixture4()
