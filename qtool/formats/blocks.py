"""A product with 4-bit weights in blocks, as onnxruntime's MatMulNBits. It quantizes its input per block as it runs."""

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choice, Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.writer import GraphWriter
from qtool.graph.query import name_of, operand
from qtool.numerics.blocks import BLOCK, as_halves, block_scales, pack, restore_blocks, round_blocks, unpack
from qtool.numerics.layouts import Layout
from qtool.ops.layer import Layer
from qtool.ops.layers.product import PRODUCT
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

_KERNEL = "MatMulNBits"
_INT8_ACCURACY = 4


class Blocks4(LayerFormat):
    name = "blocks4"
    description = f"its weights have 4 bits, in blocks of {BLOCK}"
    quantizes_input = smooths = ranges_by_row = True
    kernel_names: ClassVar[tuple[str, ...]] = (_KERNEL,)
    bits = 4 + 16 / BLOCK  # with its share of the block's scale
    smoothing = 0.3  # as in AWQ: the weights on outlier channels get finer steps
    rotation = 2 * BLOCK, 0.9  # it must reach beyond a block, and a tenth of this much noise is worth the time
    next_rung = Choice(format="per-row")

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        # A table that the product shares has 8 bits, and one copy of those is smaller than a second in 4.
        return (
            layer.kind == PRODUCT and rule.float_output and not layer.weights[0].layout.depth % BLOCK and not layer.tied
        )

    def rounding(self, layout: Layout) -> bool | str:
        return self.name

    def quantize(
        self, rows: np.ndarray, layout: Layout, moments: list[np.ndarray] | None, least_scales: np.ndarray | float
    ) -> QuantizedWeight:
        rows, importance = np.ascontiguousarray(rows), None
        if moments is not None:
            importance = np.concatenate([moment.diagonal() for moment in moments])
            importance = (importance / (importance.mean() or 1) + 0.01).astype(np.float32)
        scales = block_scales(rows, importance)
        return QuantizedWeight(pack(round_blocks(rows, scales, moments)), scales)

    def restore(self, weight: QuantizedWeight, layout: Layout, rows: slice) -> np.ndarray:
        return restore_blocks(unpack(weight.codes[rows]), weight.scales[rows])

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, name = layer.weights[0], parameters.weights[0], name_of(node)
        inputs = [
            writer.activations.smoothed(operand(node, 0), node),
            writer.constant(quantized.codes, f"{weight.name}_int4"),
            stored_scales(writer, quantized.scales, weight.name, (-1,)),
        ]
        shape = {"K": weight.layout.depth, "N": weight.layout.channels, "bits": 4, "block_size": BLOCK}
        editor = writer.editor.at(node)
        product = editor.op(
            f"{RUNTIME_DOMAIN}.{_KERNEL}", inputs, f"{name}_int4", accuracy_level=_INT8_ACCURACY, **shape
        )
        writer.finish_product(node, layer, product, parameters.bias, product)


def stored_scales(writer: GraphWriter, scales: np.ndarray, name: str, shape: tuple[int, ...]) -> ir.Value:
    """Return the blocks' scales. The file has them in float16, and the runtime restores them as it loads the model."""

    def restored() -> ir.Value:
        editor, (halves, unit) = writer.editor.at(writer.editor.model.graph[0]), as_halves(scales.reshape(shape))
        wide = editor.op("Cast", [editor.constant(halves, f"{name}_halves")], f"{name}_wide", to=ir.DataType.FLOAT)
        return editor.op("Mul", [wide, editor.constant(unit, f"{name}_unit")], f"{name}_scale")

    return writer.editor.once((id(scales), shape), restored)


BLOCKS4 = Blocks4()
