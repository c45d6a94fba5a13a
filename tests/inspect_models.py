"""Small float and quantized models, as other quantizers write them, for the tests of `inspect`."""

from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner, Result
from onnx import numpy_helper

from qtool.cli import main

HEADER = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'


def write(path: Path, text: str, header: str = HEADER, **constants: np.ndarray) -> Path:
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def random(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def codes(name: str, weight: np.ndarray, limit: int = 63) -> dict[str, np.ndarray]:
    """A weight as int8 codes NAME_q, with their scale NAME_s."""
    scale = np.float32(np.abs(weight).max() / limit)
    return {f"{name}_q": np.round(weight / scale).astype(np.int8), f"{name}_s": scale}


def qdq(source: str, target: str, scale: str = "s", zero: str = "z") -> str:
    return f"""
        [{target}_Q] {target}_q = QuantizeLinear({source}, {scale}, {zero})
        [{target}_DQ] {target} = DequantizeLinear({target}_q, {scale}, {zero})
    """


def write_feeds(folder: Path, count: int = 4, **shapes: tuple[int, ...]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        np.savez(
            folder / f"{index:03}.npz", **{name: random(*shape, seed=99 + index) for name, shape in shapes.items()}
        )
    return folder


def mlp_pair(folder: Path, middle_scale: float = 0.04, limit: int = 63) -> tuple[Path, Path]:
    """Two products, in float and as QDQ. `middle_scale` quantizes the tensor between them."""
    first, second = random(64, 64, seed=1) / 8, random(64, 10, seed=2) / 8
    reference = write(
        folder / "float.onnx",
        """g (float[N, 64] x) => (float[N, 10] y) {
            [first] a = MatMul(x, w1)
            [relu] b = Relu(a)
            [second] y = MatMul(b, w2)
        }""",
        w1=first,
        w2=second,
    )
    quantized = write(
        folder / "int8.onnx",
        f"""g (float[N, 64] x) => (float[N, 10] y) {{
            {qdq("x", "xd")}
            [w1_DQ] w1 = DequantizeLinear(w1_q, w1_s)
            [first] a = MatMul(xd, w1)
            [relu] b = Relu(a)
            {qdq("b", "bd", "middle", "zero")}
            [w2_DQ] w2 = DequantizeLinear(w2_q, w2_s)
            [second] y = MatMul(bd, w2)
        }}""",
        s=np.float32(0.03),
        z=np.uint8(128),
        middle=np.float32(middle_scale),
        zero=np.uint8(0),
        **codes("w1", first, limit),
        **codes("w2", second, limit),
    )
    return reference, quantized


def chain_pair(folder: Path, layers: int, name: str = "layer") -> tuple[Path, Path]:
    """A long row of small products, in float and as QDQ, with four nodes to a layer."""
    weights = {f"w{i}": np.linalg.qr(random(16, 16, seed=i))[0] for i in range(layers)}
    signature = f"g (float[N, 16] t0) => (float[N, 16] t{layers})"
    plain = "\n".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(layers))
    quantized = "\n".join(
        f"{qdq(f't{i}', f'd{i}')} w{i} = DequantizeLinear(w{i}_q, w{i}_s) t{i + 1} = MatMul(d{i}, w{i})"
        for i in range(layers)
    )
    stored = {key: array for label, weight in weights.items() for key, array in codes(label, weight).items()}
    paths = (
        write(folder / "float.onnx", f"{signature} {{ {plain} }}", **weights),
        write(folder / "int8.onnx", f"{signature} {{ {quantized} }}", s=np.float32(0.04), z=np.uint8(128), **stored),
    )
    for path in paths:
        model = onnx.load(path)
        for index, node in enumerate(node for node in model.graph.node if node.op_type == "MatMul"):
            node.name = f"{name}/{index}"
        onnx.save(model, path)
    return paths


def run(*arguments: object) -> Result:
    """`qtool inspect` on one thread."""
    return CliRunner().invoke(main, ["inspect", *map(str, arguments), "--threads", "1"], catch_exceptions=False)
