"""Stacked matrices that keep their float kernel, with 8 or 4 bits in the file.

The runtime restores them once, as it loads the model. Converting the picked ones on each run is slower than float.
"""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.blocks import Blocks4, stored_scales
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.stored import Stored
from qtool.formats.writer import GraphWriter
from qtool.numerics.blocks import BLOCK
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers.experts import MIXTURE, STACK
from qtool.ops.spec import OpSpec


class Stacked(Stored):
    name = "stack"
    description = "its stacked weights are stored in 8 bits, and restored as the model loads"
    is_default = True

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind in (STACK, MIXTURE)


class Stacked4(Blocks4):
    description = f"its stacked weights are stored in 4 bits, in blocks of {BLOCK}, and restored as the model loads"
    int8 = own_kernel = quantizes_input = smooths = False
    kernel_names = Stored.kernel_names
    next_rungs: ClassVar[Mapping[str, float]] = {Stacked.name: 0.01}

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == STACK and layer.has_whole_blocks(BLOCK)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        editor = writer.editor
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            restored = editor.once((id(quantized.codes), "restored"), partial(_unpacked, writer, weight, quantized))
            editor.set_input(node, weight.position, restored)


def _unpacked(writer: GraphWriter, weight: Weight, quantized: QuantizedWeight) -> ir.Value:
    editor, layout = writer.editor, weight.layout
    scales = stored_scales(writer, quantized.scales, weight.name, (*quantized.scales.shape, 1, 1))
    op = editor.after(scales.producer() or editor.model.graph[0]).builder(weight.name)
    codes = STACKED4.unpacked(op, editor.constant(quantized.codes[..., None], f"{weight.name}_int4"))
    values = op("Mul", codes, scales)
    rows = op("Reshape", values, editor.integers(*(layout.shape[axis] for axis in layout.order)))
    return op("Transpose", rows, perm=np.argsort(layout.order).tolist())


STACKED, STACKED4 = Stacked(), Stacked4()
