"""Each finding appears on a model with that fault, names its cause, and stays away from a sound model."""

import numpy as np
import pytest
from inspect_models import codes, mlp_pair, qdq, random, write
from runtimes import not_on_old

from qtool.api.inspect import inspect

RANGE = {"s": np.float32(0.05), "z": np.uint8(128)}


def findings(path, code):
    return [finding for finding in inspect(path, threads=1).findings if finding.code == code]


def conv(tmp_path, body, outputs="float[1, 32, 8, 8] y", **constants):
    text = f"g (float[1, 32, 8, 8] x) => ({outputs}) {{ {qdq('x', 'a')} w = DequantizeLinear(w_q, w_s) {body} }}"
    return write(tmp_path / "m.onnx", text, **RANGE | codes("w", random(32, 32, 3, 3)) | constants)


FUSED_ANYWAY = not_on_old("gives this group an int8 kernel without checking it")
CONV = "[conv] b = Conv<pads = [1, 1, 1, 1]>(a, w)"


def test_a_sound_model_has_no_findings(tmp_path):
    assert inspect(mlp_pair(tmp_path)[1], threads=1).findings == ()
    assert inspect(conv(tmp_path, CONV + qdq("b", "y")), threads=1).findings == ()


@pytest.mark.parametrize(
    ("body", "constants", "cause"),
    [
        (f"{CONV} y = Tanh(b)", {}, "No Q follows"),
        (f"{CONV} {qdq('b', 'c')} y = Sub(b, c)", {}, "besides its Q"),
        (f"{CONV} c = Relu(b) {qdq('c', 'y')}", {}, "Relu or Clip"),
        (f"{CONV} {qdq('b', 'c')} y = Sub(a, c)", {"z": np.int8(0)}, "int8, not uint8"),
        ("[conv] b = Conv<pads = [1, 1, 1, 1]>(x, w) y = Sub(a, b)", {}, "Only some of their inputs"),
        (f"[conv] b = ConvTranspose<pads = [1, 1, 1, 1]>(a, w) {qdq('b', 'y')}", {}, "no int8 ConvTranspose"),
        pytest.param(
            f"o = DequantizeLinear(o_q, s) [conv] b = Conv<pads = [1, 1, 1, 1]>(a, w, o) {qdq('b', 'y')}",
            {"o_q": np.ones(32, np.int32)},
            "bias",
            marks=FUSED_ANYWAY,
        ),
        (
            f"{qdq('x', 'p', 'each', 'zeros')} [conv] b = Conv<pads = [1, 1, 1, 1]>(p, w) {qdq('b', 'y')}",
            {"each": np.full(32, 0.05, np.float32), "zeros": np.zeros(32, np.int8)},
            "a scale for each channel",
        ),
    ],
    ids=["no-output-q", "second-reader", "relu", "signed", "weight-only", "transposed", "bias-scale", "per-channel"],
)
def test_an_unfused_group_is_given_its_cause(tmp_path, body, constants, cause):
    report = inspect(conv(tmp_path, body, **constants), threads=1)
    (finding,) = [finding for finding in report.findings if finding.code == "unfused"]
    assert finding.nodes == ("conv",) and cause in finding.cause and finding.remedy
    (row,) = [row for row in report.nodes if row.name == "conv"]
    assert (row.int8, row.reason) == (False, finding.cause) and "unfused" in row.findings
    assert "weight-dequantized" in {finding.code for finding in report.findings}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("w = DequantizeLinear(w_q, w_s, zero) y = Gemm(a, w, bias)", "float addend"),
        ("w = DequantizeLinear(w_q, w_s, zero) b = MatMul(a, w) y = Add(b, bias)", "float addend"),
        ("w = DequantizeLinear(w_q, w_s, zero) y = Gemm<alpha = 2.0>(a, w, bias)", "alpha or beta"),
        pytest.param("w = DequantizeLinear(w_q, w_s) y = Gemm(a, w)", "zero point", marks=FUSED_ANYWAY),
        pytest.param(
            "w = DequantizeLinear<axis = 0>(w_q, scales, zeros) y = Gemm(a, w)", "output channels", marks=FUSED_ANYWAY
        ),
    ],
)
def test_why_a_gemm_stays_float(tmp_path, body, cause):
    text = f"g (float[4, 32] x) => (float[4, 8] y) {{ {qdq('x', 'a')} {body} }}"
    constants = {"bias": random(8), "zero": np.int8(0), "scales": abs(random(32)), "zeros": np.zeros(32, np.int8)}
    path = write(tmp_path / "m.onnx", text, **RANGE, **codes("w", random(32, 8)), **constants)
    assert cause in findings(path, "unfused")[0].cause


@pytest.mark.parametrize(
    ("column", "saturates"),
    [((127, 1, 0, 0), False), ((127, -127, 0, 0), False), ((0, 127, 127, 0), False), ((0, 0, -65, -64), True)],
)
@pytest.mark.parametrize("form", ["MatMul", "Gemm", "MatMulInteger", "folded Q"])
def test_only_real_pairs_saturate(tmp_path, column, saturates, form):
    weight = np.tile(np.array(column, np.int8)[:, None], (1, 6))
    body = {
        "MatMul": "w = DequantizeLinear(stored, s) [layer] y = MatMul(a, w)",
        "Gemm": "w = DequantizeLinear(stored, s, signed) [layer] y = Gemm<transB = 1>(a, w)",
        "MatMulInteger": "[layer] i = MatMulInteger(a_q, stored) y = Cast<to = 1>(i)",
        "folded Q": qdq("stored", "w", "s", "signed") + "[layer] y = MatMul(a, w)",
    }[form]
    stored = {"Gemm": weight.T, "folded Q": weight * RANGE["s"]}.get(form, weight)
    text = f"g (float[2, 4] x) => (float[2, 6] y) {{ {qdq('x', 'a')} {body} }}"
    found = findings(write(tmp_path / "m.onnx", text, **RANGE, stored=stored, signed=np.int8(0)), "saturation")
    assert [finding.nodes for finding in found] == [("layer",)] * saturates
    assert all(finding.cause.startswith("6 pairs") for finding in found)


def test_convolutions_pair_channels_and_depthwise_ones_are_safe(tmp_path):
    along_width, along_channels = np.zeros((2, 32, 32, 3, 3), np.int8)
    along_width[:, 0, 0, :2] = along_channels[:, :2, 0, 0] = 127
    assert not findings(conv(tmp_path, CONV + qdq("b", "y"), w_q=along_width), "saturation")
    assert findings(conv(tmp_path, CONV + qdq("b", "y"), w_q=along_channels), "saturation")
    depthwise = "b = Conv<pads = [1, 1, 1, 1], group = 32>(a, w)" + qdq("b", "y")
    assert not findings(conv(tmp_path, depthwise, w_q=np.full((32, 1, 3, 3), 127, np.int8)), "saturation")


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "saturates"), [(1, 1, 3, False), (1, 8, 3, True), (1, 8, 1, False), (4, 8, 3, True)]
)
def test_one_input_channel_pairs_its_taps_unless_it_has_one_output(tmp_path, inputs, outputs, taps, saturates):
    text = f"""g (float[1, {inputs}, 8, 8] x) => (float[1, {outputs}, H, W] y) {{
        {qdq("x", "a")} w = DequantizeLinear(w_q, s) b = Conv<group = {inputs}>(a, w) {qdq("b", "y")}
    }}"""
    path = write(tmp_path / "m.onnx", text, **RANGE, w_q=np.full((outputs, 1, taps, taps), 127, np.int8))
    assert bool(findings(path, "saturation")) == saturates


BRANCH = """y = If(flag) <
    then_branch = a () => (float[2, 32] t) { t = Neg(x) },
    else_branch = b () => (float[2, 32] e) { [dq] w = DequantizeLinear(w_q, w_s) e = Gemm<transB = 1>(x, w) }
>"""


@pytest.mark.parametrize(
    ("inputs", "body", "shape"),
    [
        (", bool flag", BRANCH, (32, 32)),
        ("", "[dq] w = com.microsoft.DequantizeLinear(w_q, w_s) y = Gemm<transB = 1>(x, w)", (32, 32)),
        (", int8[32, 32] w_q", "[dq] c = Cast<to = 1>(w_q) w = Mul(c, w_s) y = MatMul(x, w)", (32, 32)),
        ("", "[dq] w = DequantizeLinear(w_q, w_s) y = Mul(x, w)", (32,)),
    ],
    ids=["branch-not-taken", "runtime-domain", "cast-not-folded", "gain"],
)
def test_a_weight_dequantized_on_every_run_always_has_a_finding(tmp_path, inputs, body, shape):
    text = f"g (float[2, 32] x{inputs}) => (float[2, 32] y) {{ {body} }}"
    (finding,) = findings(write(tmp_path / "m.onnx", text, **codes("w", random(*shape))), "weight-dequantized")
    assert finding.nodes == ("dq",)


def test_a_weight_that_is_folded_at_load_has_none(tmp_path):
    text = "g (float[2, 32] x) => (float[2, 32] y) { c = Cast<to = 1>(w_q) w = Mul(c, w_s) y = MatMul(x, w) }"
    assert not findings(write(tmp_path / "m.onnx", text, **codes("w", random(32, 32))), "weight-dequantized")


def test_float_weights_that_the_runtime_quantizes(tmp_path):
    body = "[conv] b = Conv<pads = [1, 1, 1, 1]>(a, v)" + qdq("b", "y")
    report = inspect(conv(tmp_path, body, v=random(32, 32, 3, 3)), threads=1)
    flagged = [finding.nodes for finding in report.findings if finding.code == "quantized-at-load"]
    assert flagged == [("conv",)] * (report.int8_percent == 100)  # older runtimes leave the layer alone


def test_one_scale_for_unlike_channels(tmp_path):
    weight = random(32, 32, 3, 3) * np.geomspace(1, 0.02, 32, dtype=np.float32).reshape(-1, 1, 1, 1)
    path = conv(tmp_path, CONV + qdq("b", "y"), **codes("w", weight))
    assert findings(path, "coarse-weights")[0].nodes == ("conv",)


@pytest.mark.parametrize(
    ("scale", "zero", "reader", "code"),
    [
        (1.3e36, 255, "Tanh", "mask-in-range"),
        (39.3, 255, "Softmax", "mask-in-range"),
        (39.3, 255, "Tanh", None),
        (1e12, 128, "Tanh", "absurd-scale"),
        (0.0, 0, "Tanh", "absurd-scale"),
        (float("nan"), 0, "Tanh", "absurd-scale"),
    ],
)
def test_scales_that_leave_no_codes(tmp_path, scale, zero, reader, code):
    text = f"g (float[2, 4] x) => (float[2, 4] y) {{ {qdq('x', 'a')} y = {reader}(a) }}"
    report = inspect(write(tmp_path / "m.onnx", text, s=np.float32(scale), z=np.uint8(zero)), threads=1)
    errors = [(finding.code, finding.nodes) for finding in report.findings if finding.severity == "error"]
    assert errors == ([(code, ("a_Q",))] if code else [])


def test_a_table_dequantized_before_its_gather(tmp_path):
    def embedding(body):
        text = f"g (int64[1, T] ids) => (float[1, T, 16] y) {{ {body} }}"
        return inspect(write(tmp_path / "m.onnx", text, **codes("t", random(500, 16))), threads=1).findings

    (finding,) = embedding("[whole] t = DequantizeLinear(t_q, t_s) y = Gather(t, ids)")
    assert (finding.code, finding.nodes) == ("weight-dequantized", ("whole",)) and "8 k values" in finding.cause
    assert embedding("rows = Gather(t_q, ids) y = DequantizeLinear(rows, t_s)") == ()


def test_a_depthwise_island_between_float_nodes(tmp_path):
    body = f"[conv] b = Conv<pads = [1, 1, 1, 1], group = 32>(a, w) {qdq('b', 'c')} [tanh] y = Tanh(c)"
    path = conv(tmp_path, body, **codes("w", random(32, 1, 3, 3)))
    assert findings(path, "costly-island")[0].nodes[0] == "conv"
    (overhead,) = findings(path, "conversion-overhead")
    assert overhead.nodes == ("tanh",) and "1 Tanh" in overhead.cause


def test_the_runtimes_own_pair_after_a_change_of_layout_is_no_island(tmp_path):
    second = f"{qdq('d', 'e')} f = Conv<pads = [1, 1, 1, 1]>(e, w) {qdq('f', 'y')}"
    assert not findings(conv(tmp_path, f"{CONV} {qdq('b', 'c')} d = Add(x, c) {second}"), "costly-island")


def test_a_pair_of_the_models_own_around_nothing_is_an_island(tmp_path):
    path = conv(tmp_path, f"{CONV} {qdq('b', 'c')} d = Tanh(c) {qdq('d', 'e')} y = Tanh(e)")
    (island,) = findings(path, "costly-island")
    assert island.nodes == ("e_Q", "e_DQ") and "no int8 kernel at all" in island.cause


def test_an_lstm_that_static_quantization_passed_over(tmp_path):
    text = f"""g (float[5, 1, 32] x) => (float[5, 1, 1, 16] y) {{
        {qdq("x", "a")} w = DequantizeLinear(w_q, w_s) b = MatMul(a, w)
        [memory] y = LSTM<hidden_size = 16>(b, W, R)
    }}"""
    path = write(
        tmp_path / "m.onnx", text, **RANGE, **codes("w", random(32, 32)), W=random(1, 64, 32), R=random(1, 64, 16)
    )
    (finding,) = findings(path, "float-layer")
    assert finding.nodes == ("memory",) and "DynamicQuantizeLSTM" in finding.remedy
    assert "75% of the work" in finding.title
