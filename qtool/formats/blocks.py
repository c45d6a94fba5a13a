"""A product with weights in blocks, as onnxruntime's MatMulNBits. It quantizes its input per block as it runs."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.writer import GraphWriter
from qtool.graph.query import name_of, operand
from qtool.numerics.blocks import (
    BLOCK,
    as_steps,
    block_scales,
    lowest_code,
    pack,
    restore_blocks,
    round_blocks,
    unpack,
)
from qtool.numerics.layouts import Layout
from qtool.ops.kernels import INT8_ACCURACY_LEVEL
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers.product import PRODUCT
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec
from qtool.runtime.probe import BYTE_BLOCKS, lacks_kernel

_KERNEL = "MatMulNBits"
_SCALE_BITS = 9 / BLOCK  # a weight's share of its block's scale, and about that of its row's unit


class Blocks4(LayerFormat):
    name = "blocks4"
    description = f"its weights have 4 bits, in blocks of {BLOCK}"
    quantizes_input = smooths = ranges_by_row = True
    kernel_names: ClassVar[tuple[str, ...]] = (_KERNEL,)
    code_bits: ClassVar[int] = 4
    bits = code_bits + _SCALE_BITS
    smoothing: ClassVar[float | None] = 0.3  # as in AWQ: the weights on outlier channels get finer steps
    rotation = 2 * BLOCK, 0.9  # it must reach beyond a block, and a tenth of this much noise is worth the time
    next_rungs: ClassVar[Mapping[str, float]] = {"six-bit": 0.18, "per-row": 0.08}

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == PRODUCT and rule.float_output and layer.has_whole_blocks(BLOCK)

    def rounding(self, layout: Layout) -> bool | str:
        return self.name

    def quantize(
        self, rows: np.ndarray, layout: Layout, moments: list[np.ndarray] | None, least_scales: np.ndarray | float
    ) -> QuantizedWeight:
        importance = None
        if moments is not None:
            importance = np.concatenate([moment.diagonal() for moment in moments])
            importance = (importance / (importance.mean() or 1) + 0.01).astype(np.float32)
        scales = block_scales(rows, importance, self.code_bits)
        return QuantizedWeight(pack(round_blocks(rows, scales, moments, self.code_bits), self.code_bits), scales)

    def restore(self, weight: QuantizedWeight, layout: Layout, rows: slice) -> np.ndarray:
        return restore_blocks(unpack(weight.codes[rows], self.code_bits), weight.scales[rows])

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, bits = layer.weights[0], parameters.weights[0], self.code_bits
        inputs = [writer.activations.smoothed(operand(node, 0), node), *self.stored(writer, weight, quantized)]
        shape = {"K": weight.layout.depth, "N": weight.layout.channels, "bits": bits, "block_size": BLOCK}
        product = writer.editor.at(node).op(
            f"{RUNTIME_DOMAIN}.{_KERNEL}",
            inputs,
            f"{name_of(node)}_int{bits}",
            accuracy_level=INT8_ACCURACY_LEVEL,
            **shape,
        )
        writer.finish_product(node, layer, product, parameters.bias, product)

    def stored(self, writer: GraphWriter, weight: Weight, quantized: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        """Return the packed codes, and the scales in one row."""
        codes = writer.constant(quantized.codes, f"{weight.name}_int{self.code_bits}")
        return codes, stored_scales(writer, quantized.scales, weight.name, (-1,))

    def unpacked(self, op: Callable[..., ir.Value], packed: ir.Value) -> ir.Value:
        """Return as floats the codes in these bytes. The last axis has one byte, and gets all its codes."""
        codes = op("Cast", packed, to=ir.DataType.FLOAT)
        if self.code_bits == 4:
            second = op("Floor", op("Div", codes, 16))
            codes = op("Concat", op("Sub", codes, op("Mul", second, 16)), second, axis=-1)
        return op("Add", codes, lowest_code(self.code_bits))


class Blocks8(Blocks4):
    """It has a fraction of the noise of a scale per row, and is about as quick only while it takes few rows."""

    name = "blocks8"
    description = f"its weights have 8 bits, in blocks of {BLOCK}"
    code_bits = 8
    bits = code_bits + _SCALE_BITS
    smoothing, rotation = None, LayerFormat.rotation
    next_rungs = LayerFormat.next_rungs
    needs_release = "1.23"

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return super().suits(layer, spec, rule) and not lacks_kernel(BYTE_BLOCKS)


def stored_scales(writer: GraphWriter, scales: np.ndarray, name: str, shape: tuple[int, ...]) -> ir.Value:
    """Return the blocks' scales. The file has them in 8 bits, and the runtime restores them as it loads the model."""

    def restored() -> ir.Value:
        editor, (steps, units) = writer.editor.at(writer.editor.model.graph[0]), as_steps(scales)
        wide = editor.op("Cast", [editor.constant(steps, f"{name}_steps")], f"{name}_wide", to=ir.DataType.FLOAT)
        rows = editor.op("Mul", [wide, editor.constant(units, f"{name}_units")], f"{name}_rows")
        return editor.op("Reshape", [rows, editor.integers(*shape)], f"{name}_scale")

    return writer.editor.once((id(scales), shape), restored)


BLOCKS4, BLOCKS8 = Blocks4(), Blocks8()
