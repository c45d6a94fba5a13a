"""A layer of a quantization-aware export: static, on the codes and scales that training chose."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choice, Rule
from qtool.formats.parameters import QuantizedWeight
from qtool.formats.static import Static
from qtool.formats.writer import GraphWriter
from qtool.numerics.layouts import Layout
from qtool.numerics.weights import common_steps, saturating_pairs
from qtool.ops.layer import Layer
from qtool.ops.patterns.trained import trained_params
from qtool.ops.spec import OpSpec
from qtool.ops.table import spec_of

_MIDDLE = 128


class Trained(Static):
    name = "trained"
    smooths = False

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.trained and bool(layer.input)

    def is_chosen(self, choice: Choice) -> bool:
        return choice.ranges != "dynamic"

    def rounding(self, layout: Layout) -> bool | str:
        return self.name

    def quantize(
        self, rows: np.ndarray, layout: Layout, moments: list[np.ndarray] | None, least_scales: np.ndarray | float
    ) -> QuantizedWeight:
        """Recover the trained codes. A row that does not fit int8, or whose bias would overflow, is rounded anew."""
        fresh, steps = super().quantize(rows, layout, None, least_scales), common_steps(rows)
        kept = (steps > 0) & (steps >= least_scales)
        scales = np.where(kept, steps, fresh.scales)
        return QuantizedWeight(layout.weight(np.rint(rows / scales[:, None]).astype(np.int8)), scales)

    def weight_inputs(self, writer: GraphWriter, layer: Layer, quantized: QuantizedWeight) -> list[ir.Value]:
        """Write the codes as uint8 if pairs of them could saturate, which training does not prevent.

        The kernel for unsigned weights is slower, but exact on every CPU.
        """
        weight, params = layer.weights[0], writer.parameters.quant_params[layer.input]
        peak = params.as_type(np.uint8).encode(layer.input_limit)  # the kernels that saturate compute on uint8
        if not (weight.layout.paired and saturating_pairs(weight.layout.rows(quantized.codes), int(peak))):
            return super().weight_inputs(writer, layer, quantized)
        return [
            writer.constant(quantized.codes, f"{weight.name}_uint8", lambda codes: codes.view(np.uint8) ^ _MIDDLE),
            writer.constant(quantized.scales, f"{weight.name}_scale"),
            writer.constant(quantized.scales, f"{weight.name}_middle", lambda s: np.full(s.shape, _MIDDLE, np.uint8)),
        ]


def keep_trained_rounding(writer: GraphWriter, in_float: Iterable[ir.Node]) -> None:
    """Round each trained activation for its float readers too, as the reference model does."""
    for clip in in_float:
        if trained := trained_params(clip):
            output, params = clip.outputs[0], trained.as_type(writer.parameters.activation_type)
            if readers := [(node, index) for node, index in output.uses() if not spec_of(node).converts]:
                editor, inputs = writer.editor.after(clip), writer.activations.params_inputs(params)
                codes = editor.op("QuantizeLinear", [output, *inputs], f"{output.name}_q")
                rounded = editor.op("DequantizeLinear", [codes, *inputs], f"{output.name}_dq")
                for node, index in readers:
                    node.replace_input_with(index, rounded)


TRAINED = Trained()
