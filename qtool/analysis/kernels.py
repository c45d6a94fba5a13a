"""Which kernel onnxruntime really runs for each node of a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from qtool.analysis.matching import CONVERSIONS, PATTERNS, Pairing, is_layer, kind_of, pair_graphs
from qtool.graph.query import RANDOM_OPS, bodies, is_constant, name_of
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds

_EIGHT_BITS = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)
INTEGER_KERNELS = {
    "QGemm", "MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM",
    "QAttention", "QEmbedLayerNormalization",
}  # fmt: skip
_INT8_ACCURACY_LEVEL = 4  # MatMulNBits then quantizes its input and multiplies integers
_QGEMM_OUTPUT_SCALE = 7
_CHANGES_TYPE = {
    "DequantizeLinear", "Shape", "Size", "ArgMax", "ArgMin", "NonZero", "Equal", "Less", "LessOrEqual", "Greater",
    "GreaterOrEqual", "GatherBlockQuantized", *INTEGER_KERNELS,
}  # fmt: skip
_NO_OPS = {"Identity", "Dropout"}
# What a kernel can take in besides its own operator, by kind. One that stands for a whole pattern takes anything.
_TAKES_BEFORE = {"Conv": {"Pad"}, "MaxPool": {"Pad"}, "AveragePool": {"Pad"}, "MatMul": {"Transpose", "Mul", "Div"}}
_TAKES_AFTER = {"Conv", "MatMul"}
_PATTERN_TAIL = {"Add", "Mul", "Div", *_NO_OPS}
_CLAMPS = {"Relu", "Clip"}
_ADDED_BY_THE_RUNTIME = {"Transpose", "ReorderInput", "ReorderOutput", "Reshape", *CONVERSIONS}


@dataclass(frozen=True)
class Kernel:
    """An operator of the optimized graph, and whether it works on 8-bit numbers.

    A node that was fused has the kernel that took it in. `op` is "folded" for a node computed once, at load, and
    "removed" for one that the runtime found it can do without.
    """

    op: str
    int8: bool

    @property
    def runs(self) -> bool:
        return self.op not in (FOLDED.op, REMOVED.op)


FOLDED = Kernel("folded", False)
REMOVED = Kernel("removed", False)


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the optimized graph, and the model's node that it chiefly stands for."""

    node: onnx.NodeProto
    kernel: Kernel
    origin: ir.Node | None
    writes_codes: bool


@dataclass(frozen=True)
class Execution:
    """All that the runtime does for a model. `step_of` lacks the nodes that were folded or removed."""

    steps: list[Step]
    step_of: Mapping[ir.Node, Step]
    kernels: Mapping[ir.Node, Kernel]


def label_of(node: ir.Node) -> str:
    """A node's name; a node without one goes by its first output."""
    return name_of(node) or next(filter(None, map(name_of, node.outputs)), node.op_type)


def kernels_by_node(model: ir.Model, optimized: onnx.GraphProto) -> dict[str, Kernel]:
    """Each node's kernel, by `label_of` the node. `optimized` comes from `open_optimized`."""
    return {label_of(node): kernel for node, kernel in execution_of(model, optimized).kernels.items()}


def int8_share(model: ir.Model, kernels: Mapping[str, Kernel], sizes: Sizes) -> float:
    """The percent of multiply-adds that run on int8 kernels; 0 for a model that does none."""
    total = int8 = 0.0
    for node in model.graph.all_nodes():
        if (kernel := kernels[label_of(node)]).runs:
            work = multiply_adds(node, sizes)
            total, int8 = total + work, int8 + work * kernel.int8
    return 100 * (int8 / total) if total else 0.0


def execution_of(model: ir.Model, optimized: onnx.GraphProto) -> Execution:
    steps: list[Step] = []
    step_of: dict[ir.Node, Step] = {}
    codes: set[str] = set()
    constants = constant_nodes(model)
    for pairing in pair_graphs(model.graph, optimized):
        found = _steps(pairing, codes)
        steps += found
        step_of |= _absorb(pairing.nodes, found, constants)
    kernels: dict[ir.Node, Kernel] = {}
    for node in model.graph.all_nodes():
        if node in step_of:
            kernels[node] = step_of[node].kernel
        elif node in constants:
            kernels[node] = FOLDED
        else:
            source = _source(node)
            kernels[node] = Kernel(REMOVED.op, source is not None and _holds_codes(source, kernels, step_of))
    return Execution(steps, step_of, kernels)


def constant_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes whose result does not depend on any input."""
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        fixed = all(value is None or is_constant(value) or value.producer() in found for value in node.inputs)
        if fixed and node.op_type not in RANDOM_OPS and not any(bodies(node)):
            found.add(node)
    return found


def _source(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None


def _holds_codes(node: ir.Node, kernels: Mapping[ir.Node, Kernel], step_of: Mapping[ir.Node, Step]) -> bool:
    """Whether the node's result is still in 8 bits at run time."""
    if node in step_of and node.op_type != "DequantizeLinear":
        return step_of[node].writes_codes
    return kernels.get(node, REMOVED).int8


def _steps(pairing: Pairing, codes: set[str]) -> list[Step]:
    """The optimized nodes with their kernels. Adds the names of 8-bit tensors to `codes`."""
    graph = pairing.optimized
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    codes.difference_update(types)
    codes |= {name for name, dtype in types.items() if dtype in _EIGHT_BITS}
    steps = []
    for node, origin in zip(graph.node, pairing.origins, strict=True):
        op = node.op_type
        if _gives_codes(node, codes):
            codes.update(name for name in node.output[: None if op == "Split" else 1] if not types.get(name))
        int8 = (
            op.startswith("QLinear")
            or op in INTEGER_KERNELS
            or any(found.name == "accuracy_level" and found.i == _INT8_ACCURACY_LEVEL for found in node.attribute)
            or (op not in CONVERSIONS and op != "Cast" and not codes.isdisjoint(node.output[:1]))
        )
        steps.append(Step(node, Kernel(op, int8), origin, not codes.isdisjoint(node.output[:1])))
    return steps


def _gives_codes(node: onnx.NodeProto, codes: set[str]) -> bool:
    """Whether the first output is 8-bit. The optimized graph states the types of few tensors, or none."""
    op = node.op_type
    if op in ("QuantizeLinear", "DynamicQuantizeLinear") or op.startswith("QLinear"):
        return True
    if op == "QGemm":
        return any(node.input[_QGEMM_OUTPUT_SCALE:])
    if op in ("Cast", "ConstantOfShape"):
        return any(found.i in _EIGHT_BITS or found.t.data_type in _EIGHT_BITS for found in node.attribute)
    data = node.input[1:2] if op in ("Where", "CastLike") else node.input[:1]
    return op not in _CHANGES_TYPE and not codes.isdisjoint(data)


def _absorb(nodes: list[ir.Node], steps: list[Step], constants: set[ir.Node]) -> dict[ir.Node, Step]:
    """Give each node its own step, or the one that it was fused into."""
    step_of = {step.origin: step for step in steps if step.origin is not None}
    loose = [node for node in nodes if node not in step_of]
    computed = [node for node in loose if node not in constants]
    surviving = {name for step in steps for name in step.node.output}
    ends = {name: step for step in steps if _is_pattern(step) for name in step.node.output}

    def makers(node: ir.Node) -> list[Step]:
        found = (value.producer() for value in node.inputs if value and value.name not in surviving)
        return [step_of[maker] for maker in found if maker in step_of and maker.op_type not in CONVERSIONS]

    def readers(node: ir.Node) -> list[Step]:
        found = (reader for value in node.outputs if value.name not in surviving for reader in value.consumers())
        return [step_of[reader] for reader in found if reader in step_of]

    def assign(node: ir.Node, candidates: Iterable[Step | None]) -> None:
        if node not in step_of and (step := next(filter(None, candidates), None)):
            step_of[node] = step

    for node in computed:  # a pattern runs from its heart to its output
        if node.op_type in _PATTERN_TAIL:
            assign(node, (step for step in makers(node) if step.kernel.op in PATTERNS and _is_pattern(step)))
    named = {name_of(value) for node in nodes for value in node.outputs}
    for node in reversed(computed):  # and back to the tensors that survive, which in a blocked layout none do
        near = node.op_type in _PATTERN_TAIL - {"Add"} and len(node.outputs[0].consumers()) == 1
        later = [step for step in readers(node) if _is_pattern(step) and (near or step.node.output[0] in named)]
        found = filter(None, [*(ends.get(name_of(value)) for value in node.outputs), *later])
        assign(node, (step for step in found if not is_layer(node.op_type) or "Attention" in step.kernel.op))
    for node in computed:  # any other kernel takes in what follows it
        assign(node, (step for step in makers(node) if _takes_after(step, node)))
    for node in reversed(loose):  # and what leads up to it
        assign(node, (step for step in readers(node) if _takes_before(step, node, constants)))
    return {node: step for node, step in step_of.items() if node.op_type not in _NO_OPS or step.origin is node}


def _is_pattern(step: Step) -> bool:
    if step.origin is None:
        return step.kernel.op not in _ADDED_BY_THE_RUNTIME
    return step.kernel.op in PATTERNS and step.kernel.op != step.origin.op_type


def _takes_after(step: Step, node: ir.Node) -> bool:
    if node.op_type in ("QuantizeLinear", *_CLAMPS, *_NO_OPS):
        return step.kernel.int8 or kind_of(step.kernel.op) in _TAKES_AFTER
    shapes_only = node.op_type in ("Shape", "Size", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")
    return kind_of(step.kernel.op) in _TAKES_AFTER and not shapes_only and not is_layer(node.op_type)


def _takes_before(step: Step, node: ir.Node, constants: set[ir.Node]) -> bool:
    if node.op_type in ("DequantizeLinear", "DynamicQuantizeLinear"):
        return step.kernel.int8 or step.kernel.op == "MatMulNBits"
    if node.op_type in _CLAMPS:
        return step.kernel.op == "QuantizeLinear"
    return node not in constants and node.op_type in _TAKES_BEFORE.get(kind_of(step.kernel.op), ())
