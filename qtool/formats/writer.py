"""What formats write with: the editor, the activations' codes, and constants that layers share."""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from qtool.formats.activations import Activations
from qtool.formats.parameters import Parameters, QuantizedWeight
from qtool.graph.edit import Editor
from qtool.graph.query import name_of
from qtool.numerics.six_bits import BITS, PLACES, pack_six
from qtool.ops.layer import BIAS, Layer
from qtool.ops.patterns.constants import clamp_bounds


class GraphWriter:
    """Edits a model for the formats. `unclamped` names the outputs that take the range of their Relu or Clip."""

    def __init__(self, model: ir.Model, parameters: Parameters, unclamped: Collection[str]) -> None:
        self.editor, self.parameters, self.unclamped = Editor(model), parameters, unclamped
        self.nodes = {name_of(node): node for node in model.graph.all_nodes()}
        self.activations = Activations(self.editor, parameters)
        self._users = Counter(id(weight.codes) for layer in parameters.layers.values() for weight in layer.weights)

    def is_shared(self, codes: np.ndarray) -> bool:
        return self._users[id(codes)] > 1

    def constant(
        self, array: np.ndarray, name: str, arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> ir.Value:
        """Add the array once for each name, since layers that share a weight share codes."""
        return self.editor.once((id(array), name), lambda: self.editor.constant(arrange(array), name))

    def codes(
        self, weight: QuantizedWeight, name: str, arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> ir.Value:
        """Return a weight's int8 codes. Those with a zero point take 6 bits in the file, and are unpacked at load."""
        if not weight.zero_point:
            return self.constant(weight.codes, name, arrange)
        return self.editor.once((id(weight.codes), name), lambda: self._unpacked(arrange(weight.codes), name))

    def _unpacked(self, codes: np.ndarray, name: str) -> ir.Value:
        """The runtime keeps each step's result until it has loaded the model, so the steps are few, and on bytes."""
        editor, packed = self.editor, self.editor.constant(pack_six(codes), f"{name}_packed")
        op = editor.at(editor.model.graph[0]).builder(name)
        levels, bits, places = editor.once(
            "six bits",
            lambda: [editor.constant(np.array(x, np.uint8), "six_bits") for x in (1 << BITS, BITS, [PLACES])],
        )
        last = op("MatMulInteger", places, op("BitShift", packed, bits, direction="RIGHT"))
        quarters = op("Concat", op("Mod", packed, levels), op("Cast", last, to=ir.DataType.UINT8), axis=0)
        return op("Reshape", op("Cast", quarters, to=ir.DataType.INT8), editor.integers(*codes.shape))

    def zero_points(self, scales: np.ndarray, name: str, shape: tuple[int, ...] = (-1,), code: int = 0) -> ir.Value:
        return self.constant(
            scales, f"{name}_zero_point", lambda _: np.full(scales.shape, code, np.int8).reshape(shape)
        )

    def set_bias(self, node: ir.Node, layer: Layer, make: Callable[[], ir.Value]) -> None:
        holder, position = (self.nodes[layer.bias[0]], layer.bias[1]) if layer.bias else (node, BIAS)
        self.editor.at(holder).set_input(holder, position, make())

    def finish_product(self, node: ir.Node, layer: Layer, y: ir.Value, bias: np.ndarray | None, heir: ir.Value) -> None:
        """Add the bias to a newly written product, and put the result in the place of the layer's output."""
        name = name_of(node)
        if bias is not None:
            addend = self.editor.constant(bias, f"{name}_bias")
            if layer.bias and layer.bias[0] != name:
                self.set_bias(node, layer, lambda: addend)
            else:
                y = self.editor.op("Add", [y, addend], f"{name}_biased")
        self.editor.replace_node(node, y, heir)

    def quantize_outputs(self, node: ir.Node, names: Collection[str]) -> None:
        for value in node.outputs:
            if value.name in names and not self._clamp_is_implied(value):
                self.activations.quantize_output(value, node)

    def _clamp_is_implied(self, value: ir.Value) -> bool:
        """Return whether the value's Relu or Clip clamps no more than the Q after it, so that the runtime drops it."""
        if value.graph is not self.editor.model.graph:  # onnxruntime 1.20 keeps it there, and runs a float layer
            return False
        bounds = clamp_bounds(value.consumers()[0]) if value.name in self.unclamped else None
        return bounds is not None and self.parameters.quant_params[name_of(value)].lies_within(*bounds)
