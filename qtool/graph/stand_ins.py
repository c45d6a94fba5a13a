"""Substitute nodes for shape inference, where onnx does not know an operator or disagrees with onnxruntime."""

import itertools

import onnx
import onnx_ir as ir

from qtool.graph.protos import graphs_in
from qtool.graph.query import attribute, constant, input_at, name_of, op_of, rank_of

# onnxruntime's own operators, and those of their outputs that have the type and shape of their first input.
_LIKE_INPUT = {
    "LayerNormalization": (0,),  # onnxruntime has it before opset 17 too
    "SimplifiedLayerNormalization": (0,),
    **{f"com.microsoft.{op}": (0,) for op in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding", "MoE")},
    **{f"com.microsoft.Skip{kind}LayerNormalization": (0, 3) for kind in ("", "Simplified")},
}
_ATTENTION = ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention")
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_SCALES = 2


def like_input(node: ir.Node) -> tuple[int, ...]:
    """Return the outputs that have the first input's type and shape, for an operator that onnx may not know."""
    places = _LIKE_INPUT.get(op_of(node), ())
    others = (value for index, value in enumerate(node.outputs) if index not in places)
    return () if any(value.uses() for value in others) else tuple(i for i in places if i < len(node.outputs))


def unreliable_axes(node: ir.Node) -> tuple[int, list[int]] | None:
    """Return the rank, and the axes whose size in onnxruntime can differ from what onnx infers."""
    op = op_of(node)
    if op in _ATTENTION:
        return 3, [2]
    if op == "Resize" and (scales := constant(input_at(node, _SCALES))) is not None and scales.dtype.kind == "f":
        # One multiplies in float32 and the other in float64: 10 * 0.7 is 7 or 6.
        axes = attribute(node, "axes", range(scales.size))
        inexact = [axis for axis, scale in zip(axes, scales.ravel(), strict=False) if float(scale) * 256 % 1]
        rank = rank_of(node.inputs[0]) or 4 if "axes" in node.attributes else scales.size
        return (rank, inexact) if inexact else None
    if op not in (*_POOLS, "ConvTranspose"):
        return None
    same = str(attribute(node, "auto_pad", "")).startswith("SAME")
    if op == "ConvTranspose":
        extra = attribute(node, "output_padding", ())
        return (len(extra) + 2, list(range(2, len(extra) + 2))) if same and any(extra) else None
    kernel = attribute(node, "kernel_shape", ())
    strides, dilations = (attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    ends, ceil = attribute(node, "pads", [0] * 2 * len(kernel))[len(kernel) :], attribute(node, "ceil_mode", 0)
    axes = [
        axis
        for axis, size, stride, dilation, end in zip(itertools.count(2), kernel, strides, dilations, ends, strict=False)
        # Releases differ in whether they keep a last window that starts in the padding.
        if (ceil and (same or end + stride > (size - 1) * dilation + 1)) or (same and dilation > 1)
    ]
    return (len(kernel) + 2, axes) if axes else None


def put_stand_ins(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Put the substitutes into the model's protobuf, which is then good for shape inference only."""
    nodes = {name_of(node): node for node in model.graph.all_nodes() if like_input(node) or unreliable_axes(node)}
    if not nodes:
        return
    for graph in graphs_in(proto.graph):
        for position in reversed([position for position, node in enumerate(graph.node) if node.name in nodes]):
            stand_ins = _stand_ins(nodes[graph.node[position].name], graph.node[position], proto.graph)
            del graph.node[position]
            for stand_in in reversed(stand_ins):
                graph.node.insert(position, stand_in)


def _stand_ins(node: ir.Node, proto: onnx.NodeProto, main: onnx.GraphProto) -> list[onnx.NodeProto]:
    x, made = proto.input[0], []
    if (unreliable := unreliable_axes(node)) is None:
        outputs = (name_of(node.outputs[index]) for index in like_input(node))
        return [onnx.helper.make_node("Identity", [x], [name]) for name in outputs if name]
    # Joined to a tensor of unknown size, an axis becomes unknown and the others stay.
    unknown = f"{proto.name}:unknown"
    main.input.append(onnx.helper.make_tensor_value_info(unknown, onnx.TensorProto.FLOAT, [None] * unreliable[0]))
    for axis in unreliable[1]:
        made.append(onnx.helper.make_node("Concat", [x, unknown], [x := f"{unknown}{axis}"], axis=axis))
    if node.domain:
        return [*made, onnx.helper.make_node("Identity", [x], proto.output[:1])]
    itself = onnx.NodeProto()
    itself.CopyFrom(proto)
    itself.input[0] = x
    return [*made, itself]
