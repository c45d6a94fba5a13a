"""Sets declared shapes aside while the model is rewritten, and puts back those that nothing contradicts.

onnxruntime believes a declaration as it optimizes, and so folds a stale one into a wrong constant.
"""

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from qtool.graph.query import attribute, input_at, name_of, op_of, shape_of, static_size
from qtool.graph.shapes import infer_shapes, inferred_types, skeleton

Declarations = Mapping[str, ir.Shape | None]
# Dynamic axes get this size to see which outputs follow them. It halves often, and is no usual declared size.
_TRIAL_SIZE = 704
_LOOP_STATE = 2  # the step and the condition come first


def set_aside(model: ir.Model) -> Declarations:
    """Clear and return the outputs' shapes. Those of subgraphs are cut to their rank, unless a Loop stacks them."""
    declared = {name_of(value): value.shape for value in _computed(model.graph.outputs)}
    for node in model.graph.all_nodes():
        if op_of(node) == "Scan":
            for value in attribute(node, "body").inputs:
                value.shape = _rank_only(value.shape)
        elif op_of(node) == "Loop":
            body = attribute(node, "body")
            declared |= {name_of(v): v.shape for v in _computed(body.outputs[len(body.inputs) - 1 :])}
    for graph in model.graphs():
        for value in _computed(graph.outputs):
            declared.setdefault(name_of(value), _rank_only(value.shape))
            value.shape = None
    return declared


def infer_through_loops(model: ir.Model) -> None:
    """Infer shapes. A Loop's state keeps a declared size only if it starts with it and each step keeps it."""
    infer_shapes(model, outputs_too=True)
    while sum(_weaken_state(node) for node in model.graph.all_nodes() if op_of(node) == "Loop"):
        infer_shapes(model, outputs_too=True)


def _weaken_state(loop: ir.Node) -> bool:
    body, changed = attribute(loop, "body"), False
    for index, (value, result) in enumerate(zip(body.inputs[_LOOP_STATE:], body.outputs[1:], strict=False)):
        if (claimed := shape_of(value)) is None or not isinstance(value.type, ir.TensorType):
            continue
        first, then = (
            (None,) * len(claimed) if shape is None else shape
            for shape in (shape_of(input_at(loop, _LOOP_STATE + index)), shape_of(result))
        )
        sound = None
        if len(claimed) == len(first) == len(then):
            sound = tuple(a if a == b == c else None for a, b, c in zip(claimed, first, then, strict=True))
        named = any(isinstance(size, ir.SymbolicDim) and size.value for size in value.shape)
        changed |= named or sound != claimed
        value.shape = None if sound is None else ir.Shape(sound)
    return changed


def without_stale(model: ir.Model, declared: Declarations, seen: Mapping[str, Iterable[Sequence[int]]]) -> Declarations:
    """Return the declarations with each axis made dynamic that inference or the shapes `seen` on data contradict."""
    outputs = {name_of(value): value for graph in model.graphs() for value in graph.outputs}
    claims = {name: shape for name, shape in declared.items() if shape is not None and name in outputs}
    names = {size.value for v in model.graph.inputs for size in v.shape or () if isinstance(size, ir.SymbolicDim)}

    def on_trial(name: str) -> list[int | None]:
        """Return the declared shape at the trial size. A named axis counts only if some node reads the tensor."""
        tied = names - {None, "?"} if outputs[name].uses() else set()
        return [
            static_size(size) if isinstance(size, int) else _TRIAL_SIZE if size.value in tied else None
            for size in claims[name]
        ]

    def is_confirmed(name: str) -> bool:
        found = outputs[name].shape or ()
        pairs = zip(on_trial(name), claims[name], found, strict=False)
        return len(found) == len(claims[name]) and all(promise is None or a == b for promise, a, b in pairs)

    unconfirmed = [name for name in claims if any(on_trial(name)) and not is_confirmed(name)]
    dynamic = any(None in (shape_of(value) or ()) for value in model.graph.inputs)
    trial = _shapes_on_trial(model) if unconfirmed and dynamic else {}
    relaxed = dict(declared)
    for name, shape in claims.items():
        fixed = [static_size(size) for size in shape]
        evidence = [(fixed, found) for found in (shape_of(outputs[name]), *seen.get(name, ())) if found is not None]
        evidence += [(on_trial(name), trial[name])] if name in trial else []
        if ranks := {len(found) for _, found in evidence} - {len(shape)}:
            relaxed[name] = ir.Shape([None] * min(ranks))
            continue
        stale = {
            i for said, found in evidence for i, pair in enumerate(zip(said, found, strict=True)) if _differ(*pair)
        }
        relaxed[name] = ir.Shape([None if i in stale else size for i, size in enumerate(shape)]) if stale else shape
    return relaxed


def put_back(model: ir.Model, declared: Declarations) -> None:
    for graph in model.graphs():
        for value in _computed(graph.outputs):
            value.shape = declared.get(name_of(value), _rank_only(value.shape))


def _shapes_on_trial(model: ir.Model) -> dict[str, tuple[int | None, ...]]:
    proto = skeleton(model)
    for declared in proto.graph.input:
        for axis in declared.type.tensor_type.shape.dim:
            if not axis.HasField("dim_value"):
                axis.dim_value = _TRIAL_SIZE
    found = inferred_types(model, proto)
    outputs = (name_of(value) for graph in model.graphs() for value in graph.outputs if value.name in found)
    return {name: _sizes(found[name]) for name in outputs if found[name].tensor_type.HasField("shape")}


def _sizes(proto: onnx.TypeProto) -> tuple[int | None, ...]:
    return tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in proto.tensor_type.shape.dim)


def _differ(said: int | None, found: int | None) -> bool:
    return said is not None and found is not None and said != found


def _computed(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if value.producer() and isinstance(value.type, ir.TensorType)]


def _rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))
