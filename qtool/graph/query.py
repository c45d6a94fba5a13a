"""Questions about nodes and values. Nothing here changes a model."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from qtool.feeds import InputSpec

T = TypeVar("T")

FEEDABLE_DEFAULTS_IR = 4  # before it, every initializer is listed as an input and none can be fed
RANDOM_OPS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def op_of(node: ir.Node) -> str:
    """Return the operator's name, with its domain unless it is standard ONNX."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise LookupError(f"{node.name} has no input {index}")
    return value


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    # A mapped file stays resident once touched; reading it instead keeps huge models out of memory.
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        return flat.reshape(tensor.shape.numpy())
    return tensor.numpy()


def mapped(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return the content to read, without a copy. The pages of a file leave the memory with the array."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8 and tensor.size:
        return np.asarray(np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy()))
    return tensor.numpy()


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the value's content, if it is an initializer."""
    return None if value is None or value.const_value is None else array_of(value.const_value)


def constant_at(node: ir.Node, index: int) -> np.ndarray:
    """Return the content of an input that is known to be constant."""
    array = constant(input_at(node, index))
    if array is None:
        raise LookupError(f"input {index} of {node.name} is not constant")
    return array


def scalar(value: ir.Value | None) -> float | None:
    """Return the number in a constant of one element, or None for any other value."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return None if value.const_value.dtype == ir.DataType.STRING else float(array_of(value.const_value).item())


def static_size(size: object) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def shape_of(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """Return the shape if it is known, with None for a dynamic axis."""
    if value is None:
        return None
    shape = value.const_value.shape if value.const_value is not None else value.shape
    return None if shape is None else tuple(map(static_size, shape))


def rank_of(value: ir.Value | None) -> int | None:
    shape = shape_of(value)
    return None if shape is None else len(shape)


def is_optional(value: ir.Value) -> bool:
    return isinstance(value.type, ir.OptionalType)


def holds_tensor(value: ir.Value) -> bool:
    """Return whether the value is a tensor or an optional tensor."""
    return isinstance(value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type, ir.TensorType)


def is_float(value: ir.Value | None) -> bool:
    """Return whether the value is a float32 tensor, the only kind that is quantized."""
    if value is not None and value.const_value is not None:
        return value.const_value.dtype == ir.DataType.FLOAT
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def weight_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the shape of a float32 constant, and an empty one for any other value."""
    tensor = None if value is None else value.const_value
    return tuple(tensor.shape.numpy()) if tensor is not None and is_float(value) else ()


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return the node that computes the value, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and op_of(node) in ops else None


def behind(value: ir.Value | None, *ops: str) -> ir.Value | None:
    """Follow first inputs back through any number of these operators, and return the value before them."""
    while node := producer(value, *ops):
        value = node.inputs[0]
    return value


def reachable(starts: Iterable[T | None], step: Callable[[T], Iterable[T | None]], depth: float = math.inf) -> list[T]:
    """Return the starts and all that up to `depth` steps lead to from them, nearest first and each once."""
    distances = {start: 0 for start in starts if start is not None}
    found = list(distances)
    for item in found:
        for other in step(item) if distances[item] < depth else ():
            if other is not None and other not in distances:
                distances[other] = distances[item] + 1
                found.append(other)
    return found


def sole_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the value's only consumer, if it is in the same graph, is one of `ops`, and the value is no output."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0] if not ops or op_of(readers[0]) in ops else None


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def constant_after(value: ir.Value, op: str) -> tuple[ir.Node, np.ndarray] | None:
    """Return the node and `c`, if the value's only reader computes `value op c` for a constant `c`."""
    reader = sole_reader(value, op)
    array = constant(other_operand(reader, value)) if reader else None
    return None if reader is None or array is None else (reader, array)


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    """Yield the subgraphs directly under a node."""
    for found in node.attributes.values():
        if not found.is_ref() and found.type == ir.AttributeType.GRAPH:
            yield found.as_graph()
        elif not found.is_ref() and found.type == ir.AttributeType.GRAPHS:
            yield from found.as_graphs()


def nodes_under(node: ir.Node) -> list[ir.Node]:
    """Return the nodes in a node's subgraphs, at any depth."""
    return [inner for body in bodies(node) for inner in body.all_nodes()]


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    """Return a graph's inputs and the outputs of its own nodes."""
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def top_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph and the bodies of local functions."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def captured(body: ir.Graph) -> list[ir.Value]:
    """Return the values of enclosing graphs that a subgraph reads."""
    inner = {body, *body.subgraphs()}
    read = (value for node in body.all_nodes() for value in node.inputs if value is not None)
    return list(dict.fromkeys(value for value in read if value.graph not in inner))


def read_by(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that its subgraphs read."""
    return [*filter(None, node.inputs), *(value for body in bodies(node) for value in captured(body))]


def input_specs(model: ir.Model, *, defaults_too: bool = False) -> tuple[InputSpec, ...]:
    """Return the inputs that a caller feeds. `defaults_too` adds those that have a default value.

    An optional input that holds no tensor is not among them, and so is always left out.
    """
    specs = []
    for value in model.graph.inputs:
        if is_optional(value) and not holds_tensor(value):
            continue
        if not is_constant(value) or (defaults_too and model.ir_version >= FEEDABLE_DEFAULTS_IR):
            shape = None if value.shape is None else tuple(_axis(size) for size in value.shape)
            dtype = np.dtype((value.dtype or ir.DataType.FLOAT).numpy())
            specs.append(InputSpec(name_of(value), dtype, shape, is_constant(value), is_optional(value)))
    return tuple(specs)


def _axis(size: int | ir.SymbolicDim) -> int | str | None:
    return static_size(size) if isinstance(size, int) or size.value in ("", "?") else size.value


def output_names(model: ir.Model) -> list[str]:
    return [name_of(value) for value in model.graph.outputs]


def initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value
