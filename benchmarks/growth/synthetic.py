"""Stacks of MatMul and Relu, of any depth and size."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.case import Case, Workload

ROWS, FEEDS = 8, 16


def write_stack(case: Case, layers: int, width: int) -> None:
    """The weights go to external data one by one, so the model need not fit in memory."""
    random = np.random.default_rng(0)
    data = Path(f"{case.model}.data")
    nodes, weights = [], []
    with data.open("wb") as file:
        for index in range(layers):
            weight = _weight(random, width, layers)
            weights.append(_external(f"w{index}", width, location=data.name, offset=file.tell(), length=weight.nbytes))
            file.write(weight.data)
            nodes.append(helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"y{index}"], f"matmul{index}"))
            nodes.append(helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"], f"relu{index}"))
    first, last = (helper.make_tensor_value_info(f"x{end}", TensorProto.FLOAT, (ROWS, width)) for end in (0, layers))
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), case.model)
    feeds = [{"x0": random.random((ROWS, width), np.float32)} for _ in range(FEEDS)]
    case.store(Workload("vector", feeds, ()))


def _weight(random: np.random.Generator, width: int, layers: int) -> np.ndarray:
    """Near the identity, or the signal would vanish or overflow over thousands of layers."""
    weight = random.standard_normal((width, width), np.float32)
    weight *= np.float32(0.5 / np.sqrt(width * layers))
    weight[np.diag_indices(width)] += 1
    return weight


def _external(name: str, width: int, **place: str | int) -> TensorProto:
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=(width, width))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
