"""Each node is paired with the kernel that onnxruntime runs for it."""

import numpy as np
import pytest
from inspect_models import codes, qdq, random, write
from written import kernels_by_node

from qtool.analysis.execution.runs import FOLDED, REMOVED, Kernel
from qtool.api.inspect import inspect
from qtool.graph.load import load_model
from qtool.runtime.session import open_optimized

RANGE = {"s": np.float32(0.05), "z": np.uint8(0)}


@pytest.fixture(params=["named", "unnamed"])
def kernels_of(request):
    """Kernels by name. The runtime is given the model with or without its node names."""

    def find(path):
        model = load_model(path).model
        names = {node: node.name for node in model.graph.all_nodes()}
        if request.param == "unnamed":
            for node in names:
                node.name = ""
        optimized = open_optimized(model, 1)[1]
        for node, name in names.items():
            node.name = name
        return kernels_by_node(model, optimized)

    return find


def test_a_channels_last_region_keeps_its_identities(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[1, 16, 8, 8] x) => (float[1, 16, 4, 4] y) {{
            {qdq("x", "a")}
            w = DequantizeLinear(w_q, w_s)
            [one] b = Conv<pads = [1, 1, 1, 1]>(a, w)
            [relu] c = Relu(b)
            {qdq("c", "d")}
            [two] e = Conv<pads = [1, 1, 1, 1]>(d, w)
            {qdq("e", "f")}
            [add] g = Add(d, f)
            {qdq("g", "h")}
            [sub] i = Sub(h, d)
            {qdq("i", "j")}
            [pool] k = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(j)
            {qdq("k", "l")}
            [tail] y = Conv<pads = [1, 1, 1, 1]>(l, w)
        }}""",
        **RANGE,
        **codes("w", random(16, 16, 3, 3)),
    )
    kernels = kernels_of(path)
    assert kernels["one"] == kernels["relu"] == kernels["two"] == kernels["d_Q"] == Kernel("QLinearConv", True)
    assert kernels["add"] == Kernel("QLinearAdd", True)
    assert kernels["sub"] == Kernel("Sub", False)
    assert kernels["pool"].int8 and kernels["pool"].op.endswith("MaxPool")
    assert kernels["tail"] == Kernel("Conv", False)
    assert kernels["a_Q"] == Kernel("QuantizeLinear", False)


def test_float_fusions_folding_and_removal(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        """g (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) {
            [cast] wf = Cast<to = 1>(w_q)
            [scale] w = Mul(wf, w_s)
            [one] a = Conv(x, w)
            [copy] b = Identity(a)
            [relu] c = Relu(b)
            [two] d = Conv(c, v)
            [div] e = Div(d, root)
            [erf] f = Erf(e)
            [plus] g = Add(f, unit)
            [times] h = Mul(d, g)
            [halve] i = Mul(h, half)
            [three] y = Conv(i, v)
        }""",
        **codes("w", random(32, 32, 1, 1)),
        v=random(32, 32, 1, 1, seed=1),
        root=np.float32(1.4142135),
        unit=np.float32(1),
        half=np.float32(0.5),
    )
    kernels = kernels_of(path)
    assert kernels["cast"] == kernels["scale"] == FOLDED
    assert kernels["copy"] == REMOVED
    assert all(kernels[name].op.endswith("Conv") for name in ("one", "relu", "two", "three"))
    assert {kernels[name].op for name in ("div", "erf", "plus", "times", "halve")} == {"Gelu"}
    assert not any(kernel.int8 for kernel in kernels.values())


def test_data_movement_is_int8_only_on_codes(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[N, 4, 6] x) => (float[N, ?, ?] y, int64[3] size) {{
            {qdq("x", "a")}
            [turn] b = Transpose<perm = [0, 2, 1]>(a)
            bq = QuantizeLinear(b, s, z)
            [pad] c = Pad(bq, pads, z)
            [shape] size = Shape(c)
            d = DequantizeLinear(c, s, z)
            [exp] e = Exp(d)
            [float_pad] y = Pad(e, pads)
        }}""",
        **RANGE,
        pads=np.array([0, 1, 1, 0, 1, 1]),
    )
    kernels = kernels_of(path)
    assert kernels["turn"] == Kernel("Transpose", True)
    assert kernels["pad"] == Kernel("Pad", True)
    assert kernels["float_pad"] == Kernel("Pad", False)
    assert not kernels["shape"].int8


def test_codes_are_followed_through_kernels_whose_first_input_is_not_data(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[N, 4] x, bool[N, 4] keep) => (float[8, N] y) {{
            xq = QuantizeLinear(x, s, z)
            [where] a = Where(keep, xq, z)
            size = Shape(a)
            [fill] b = ConstantOfShape<value = uint8[1] {{7}}>(size)
            ad = DequantizeLinear(a, s, z)
            bd = DequantizeLinear(b, s, z)
            [join] c = Concat<axis = 1>(ad, bd)
            {qdq("c", "d", "wide")}
            [turn] e = Transpose(d)
            {qdq("e", "y", "wide")}
        }}""",
        **RANGE,
        wide=np.float32(0.1),
    )
    kernels = kernels_of(path)
    expected = {"where": "Where", "fill": "ConstantOfShape", "join": "QLinearConcat", "turn": "Transpose"}
    assert {name: kernels[name] for name in expected} == {name: Kernel(op, True) for name, op in expected.items()}


def test_a_dynamic_product_takes_in_its_whole_pattern(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        """g (float[N, T, 32] x) => (float[N, T, 8] y) {
            [range] xq, xs, xz = DynamicQuantizeLinear(x)
            [scales] both = Mul(xs, w_s)
            [product] a = MatMulInteger(xq, w_q, xz, wz)
            [cast] b = Cast<to = 1>(a)
            [rescale] c = Mul(b, both)
            [bias] y = Add(c, offset)
        }""",
        **codes("w", random(32, 8)),
        wz=np.int8(0),
        offset=random(8),
    )
    assert set(kernels_of(path).values()) == {Kernel("DynamicQuantizeMatMul", True)}


@pytest.mark.parametrize("condition", ["input", "constant"])
def test_branches_of_an_if(tmp_path, kernels_of, condition):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[2, 32] x, bool input) => (float[2, 32] y) {{
            [choice] y = If({condition}) <
                then_branch = a () => (float[2, 32] out) {{
                    {qdq("x", "xd")}
                    w = DequantizeLinear(w_q, w_s)
                    [quick] mid = MatMul(xd, w)
                    [tanh] out = Tanh(mid)
                }},
                else_branch = b () => (float[2, 32] out) {{
                    [slow] mid = MatMul(x, v)
                    out = Tanh(mid)
                }}
            >
        }}""",
        **RANGE,
        **codes("w", random(32, 32)),
        v=random(32, 32),
        constant=np.array(True),
    )
    kernels = kernels_of(path)
    assert kernels["quick"] == Kernel("MatMulIntegerToFloat", True)
    assert kernels["tanh"] == Kernel("Tanh", False)
    assert kernels["slow"] == (Kernel("MatMul", False) if condition == "input" else REMOVED)


def test_codes_from_the_outer_graph_stay_codes_in_a_branch(tmp_path, kernels_of):
    path = write(
        tmp_path / "m.onnx",
        """g (float[2, 32] x, bool flip) => (float[?, ?] y) {
            q = QuantizeLinear(x, s, z)
            y = If(flip) <
                then_branch = a () => (float[?, ?] out) {
                    [turn] turned = Transpose(q)
                    out = DequantizeLinear(turned, s, z)
                },
                else_branch = b () => (float[?, ?] out) {
                    out = DequantizeLinear(q, s, z)
                }
            >
        }""",
        **RANGE,
    )
    assert kernels_of(path)["turn"] == Kernel("Transpose", True)


def test_the_share_weighs_nodes_by_their_multiply_adds(tmp_path):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[N, 32] x) => (float[N, 8] y) {{
            {qdq("x", "xd")}
            w = DequantizeLinear(w_q, w_s)
            a = MatMul(xd, w)
            b = Tanh(a)
            y = MatMul(b, v)
        }}""",
        **RANGE,
        **codes("w", random(32, 24)),
        v=random(24, 8),
    )
    assert inspect(path, threads=1).int8_percent == pytest.approx(80)
