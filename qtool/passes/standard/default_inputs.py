"""Handles initializers that are inputs too. Callers may feed them, so only a layer's weights become constants."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import FEEDABLE_DEFAULTS_IR, bodies, is_constant, name_of, op_of, rank_of

_ALL, _AFTER_DATA = slice(None), slice(1, None)
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "PRelu"), slice(1, 3)),
    **dict.fromkeys(("Gemm", "MatMul", "Einsum", "FusedGemm", "FusedMatMul", "TransposeMatMul"), _ALL),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization"), _AFTER_DATA),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"), _AFTER_DATA),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), slice(2, None)),
    **dict.fromkeys(("BiasGelu", "FastGelu", "QuantizeLinear", "DequantizeLinear"), _AFTER_DATA),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), slice(1, 4)),
    "Attention": slice(1, 3),
    "EmbedLayerNormalization": slice(2, 7),
    "Gather": slice(1),
}


def freeze_weights(model: ir.Model, fed: Collection[str]) -> list[str]:
    """Take the weights that are not `fed` off the inputs, and return those that a caller could have fed."""
    defaults = [value for value in model.graph.inputs if is_constant(value)]
    if not defaults:
        return []
    frozen = set(defaults)
    if model.ir_version >= FEEDABLE_DEFAULTS_IR:
        frozen = {value for value in frozen & _weights(model) if value.name not in fed}
    kept = [value for value in model.graph.inputs if value not in frozen]
    model.graph.inputs.clear()
    model.graph.inputs.extend(kept)
    return [name_of(value) for value in defaults if value in frozen and model.ir_version >= FEEDABLE_DEFAULTS_IR]


def shield_defaults(model: ir.Model) -> None:
    """Put an Identity after each input with a default, so that no rewrite takes it for a constant."""
    defaults = [value for value in model.graph.inputs if is_constant(value) and value.uses()]
    if not defaults:
        return
    editor = Editor(model)
    for value in defaults:
        readers = value.uses()
        fed = editor.at(model.graph[0]).op("Identity", [value], f"{value.name}_fed")
        for reader, index in readers:
            reader.replace_input_with(index, fed)


def reads_default(node: ir.Node) -> bool:
    return any(value is not None and is_constant(value) and value.is_graph_input() for value in node.inputs)


def _weights(model: ir.Model) -> set[ir.Value]:
    """Return the initializers from which the layers' weights are computed."""
    sources: dict[ir.Value | None, set[ir.Value]] = {value: {value} for value in model.graph.initializers.values()}
    weights: set[ir.Value] = set()
    followers: set[ir.Value] = set()

    def behind(values: Iterable[ir.Value | None]) -> set[ir.Value]:
        return set().union(*(sources.get(value, ()) for value in values))

    for node in model.graph.all_nodes():
        if op_of(node) in ("Loop", "Scan"):
            carried = zip(next(bodies(node)).inputs, node.inputs, strict=False)
            sources |= {
                inner: sources[outer] for inner, outer in carried if outer in sources and _is_weight_like(outer)
            }
        elif op_of(node) != "If" and all(value in sources for value in node.inputs if value is not None):
            if op_of(node) != "Gather" or not any(map(_is_index_default, node.inputs)):
                sources |= dict.fromkeys(node.outputs, behind(node.inputs))
            else:
                weights |= behind(node.inputs[:1])
        elif node.op_type in _WEIGHTS:
            given = node.inputs[_WEIGHTS[node.op_type]]
            weights |= behind(v for v in given if op_of(node) != "Gather" or rank_of(v) != 1)
        elif op_of(node) == "Clip":
            followers |= behind(node.inputs[1:])
        elif op_of(node) in ("Add", "Mul"):
            followers |= {v for v in behind(node.inputs) if _is_weight_like(v)}
    # An exporter that lists weights lists biases, gains and bounds too. If not, those are real inputs.
    if any(value.is_graph_input() for value in weights):
        weights |= followers | {value for value in model.graph.initializers.values() if not value.uses()}
    return weights


def _is_weight_like(value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    return tensor is None or (tensor.size > 1 and tensor.dtype.is_floating_point())


def _is_index_default(value: ir.Value | None) -> bool:
    """Return whether the value is an input such as a speaker's number, which picks a row of a table."""
    return value is not None and value.is_graph_input() and not _is_weight_like(value)
