"""A model that runs as another does and gives wrong answers, to see whether a judge notices."""

from pathlib import Path

import onnx_ir as ir

from qtool.graph.load import load_model
from qtool.graph.query import array_of, initializers
from qtool.graph.save import save_model


def save_scrambled(model: Path, destination: Path) -> bool:
    """Write the model with the numbers of each weight in reverse order. Return False if it has no weights."""
    loaded = load_model(model).model
    weights = [(value, tensor) for value, tensor in initializers(loaded) if _is_weight(tensor)]
    for value, tensor in weights:
        value.const_value = _reversed(tensor)
    nodes = [node for graph in loaded.graphs() for node in graph]
    held = [(node, own) for node in nodes for own in node.attributes.values() if own.type == ir.AttributeType.TENSOR]
    constants = [(node, own) for node, own in held if _is_weight(own.as_tensor())]
    for node, own in constants:
        node.attributes[own.name] = ir.AttrTensor(own.name, _reversed(own.as_tensor()))
    if weights or constants:
        save_model(loaded, destination)
    return bool(weights or constants)


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and len(tensor.shape) > 1 and tensor.size > 1


def _reversed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def read() -> ir.Tensor:
        array = array_of(tensor)
        return ir.Tensor(array.reshape(-1)[::-1].reshape(array.shape).copy())

    return ir.LazyTensor(read, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)
