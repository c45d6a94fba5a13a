"""Models for Arm: what is written, and that x86 judges them as Arm computes them."""

import json
import sys
from collections import Counter
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import IMAGE, WIDTH, Net, floats, open_session
from written import FULL, open_exact, sqnr, untimed

import qtool
from qtool.decisions import Codes, stored_decisions
from qtool.rewrite import emulation
from qtool.runtime.saturation import can_saturate
from qtool.runtime.session import Session, fusing_signed, open_optimized
from qtool.targets import detect, measure
from qtool.targets.kernels import LayerShape
from qtool.targets.target import load_target

CLASSES = pytest.mark.parametrize("target", ["arm64", "arm64-basic"])
ON_X86 = pytest.mark.skipif(detect.architecture() != "x86-64", reason="it checks what x86 makes of a model for Arm")


def large(net, *shape):
    """Weights of which any two neighbours saturate without VNNI, once they use the whole range."""
    signs = net.rng.choice([-1, 1], shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return floats(signs * net.rng.uniform(0.7, 1, shape) / np.prod(shape[1:]))


def positive(net, shape):
    return net.input(shape, draw=lambda rng, _: rng.uniform(0.3, 1, shape))


def residual(net):
    x = net.Conv(positive(net, (1, 64, 16, 16)), large(net, 64, 64, 3, 3), pads=[1] * 4, name="first")
    y = net.Conv(x, net.random(64, 1, 3, 3, spread=0.3), group=64, pads=[1] * 4, name="depthwise")
    y = net.Add(x, net.Conv(y, net.kernel(64, 64, 1), name="pointwise"), name="sum")
    return net.conv(y, "last", 64, 64)


def product(net):
    return net.MatMul(positive(net, (64, 256)), large(net, 256, 256).T.copy())


def lstm(net):
    weights = (large(net, 4 * 64, 64)[np.newaxis] for _ in "WR")
    return net.LSTM(positive(net, (6, 4, 64)), *weights, hidden_size=64)


def quantize(folder, net, y, target, config="full", **options):
    onnx.save(net.model(y), folder / "float.onnx")
    if "\n" in config:
        (folder / "config.toml").write_text(config)
        config = folder / "config.toml"
    with untimed():
        options |= {"target": target, "config": config, "threads": 1}
        return qtool.quantize(folder / "float.onnx", folder / "arm.onnx", data=net.feeds(16), **options)


def inspect(folder, net, **options):
    with untimed():
        return qtool.inspect(
            folder / "arm.onnx", reference=folder / "float.onnx", data=net.feeds(4, 1), threads=1, **options
        )


def error_of(session, folder, net):
    feeds, original = net.feeds(4, 1), open_session(folder / "float.onnx")
    return sqnr(*([each.run(None, feed)[0] for feed in feeds] for each in (original, session)))


@pytest.mark.parametrize(("target", "dtype"), [("arm64", np.int8), ("arm64-basic", np.uint8)])
def test_the_codes_are_those_of_the_class_and_the_model_says_so(tmp_path, target, dtype):
    result = quantize(tmp_path, net := Net(), residual(net), target)
    model = ir.load(tmp_path / "arm.onnx")
    assert {node.inputs[2].dtype.numpy().type for node in model.graph if node.op_type == "QuantizeLinear"} == {dtype}
    codes = (
        next(node for node in model.graph if node.name == "first").inputs[1].producer().inputs[0].const_value.numpy()
    )
    assert np.abs(codes).max() == 127 and np.abs(codes).min() > 64
    stored = stored_decisions(model.metadata_props, "")
    assert (stored.target, stored.codes) == (target, Codes(dtype is np.int8, True))
    assert result.int8_percent == 100 and stored.nodes["sum"].int8 and not any("in float (" in n for n in result.notes)


@CLASSES
@pytest.mark.parametrize(
    ("build", "config"), [(residual, "default"), (product, "full"), (product, "dynamic"), (lstm, "full")]
)
def test_the_search_and_inspect_see_no_saturation(tmp_path, target, build, config):
    result = quantize(tmp_path, net := Net(), build(net), target, config, min_sqnr=25)
    report = inspect(tmp_path, net, min_sqnr=25, min_int8=50)
    assert result.passed and report.passed and report.int8_percent == pytest.approx(result.int8_percent)
    assert report.comparison.outputs[0].sqnr_db == pytest.approx(result.outputs[0].sqnr_db, abs=1)
    assert not {"saturation", "unfused", "slower"} & {finding.code for finding in report.findings}
    if can_saturate() and (target == "arm64-basic" or build is not residual):
        assert error_of(open_session(tmp_path / "arm.onnx"), tmp_path, net) < 20


@ON_X86
@CLASSES
def test_on_x86_both_verbs_say_what_the_model_is_for(tmp_path, target):
    result = quantize(tmp_path, net := Net(), residual(net), target)
    assert any(f"is for {target} only" in note for note in result.notes)
    (finding,) = (finding for finding in inspect(tmp_path, net).findings if finding.code == "other-cpu")
    assert finding.severity == "note" and target in finding.title
    with pytest.raises(qtool.InputError, match=f"--min-speedup.*made for {target}"):
        inspect(tmp_path, net, min_speedup=1)


def test_a_model_for_x86_stores_no_codes(tmp_path):
    quantize(tmp_path, net := Net(), product(net), "avx2")
    assert "codes" not in json.loads(ir.load(tmp_path / "arm.onnx").metadata_props["qtool.decisions"])


BETWEEN_LAYERS = {
    "Pad": lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]),
    "Clip": lambda net, x: net.Clip(net.Identity(x), -0.5, 1.0),
    "Add": lambda net, x: net.Add(x, net.random(WIDTH, 6, 6)),
    "HardSwish": lambda net, x: net.HardSwish(x),
    "Where": lambda net, x: net.Where(net.random(6, 6) > 0, x, 0.5),
    "MaxPool": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2]),
    "Concat": lambda net, x: net.Concat(x, net.Sigmoid(x), net.random(*IMAGE), axis=2),
    "fill": lambda net, x: net.Concat(x, net.ConstantOfShape(net.Shape(x)), axis=2),
    "MatMul": lambda net, x: net.MatMul(net.Softmax(x), x),
    "If": lambda net, x: net.branch(net.flag(), lambda: net.Add(net.conv(x), x), lambda: net.conv(x)),
}


@ON_X86
@pytest.mark.parametrize("op", BETWEEN_LAYERS)
def test_the_copy_has_the_values_and_the_kernels_of_the_signed_model(tmp_path, op):
    net = Net()
    x = net.conv(net.input(("batch", *IMAGE[1:]) if op == "fill" else IMAGE))
    quantize(tmp_path, net, net.conv(BETWEEN_LAYERS[op](net, x)), "arm64", FULL + '[layers]\nmethod = "minmax"\n')
    model = ir.load(tmp_path / "arm.onnx")
    (signed, kernels), (copy, own) = (
        open_optimized(model, 1, fusing_signed),
        open_optimized(emulation.emulated(model, Codes(True, True)), 1),
    )
    assert Counter(node.op_type for node in own.node) == Counter(node.op_type for node in kernels.node)
    assert sqnr(*([next(iter(each.run(feed).values())) for feed in net.feeds(4, 1)] for each in (signed, copy))) > 55


@ON_X86
@pytest.mark.parametrize("step", ["Abs(q)", "Pad(q, widths)", "Relu(q)"])
def test_codes_that_a_model_computes_with_stay_signed(step):
    model = ir.from_onnx_text(f"""<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[] y)
        <float s = {{0.1}}, int8 z = {{3}}, int64[2] widths = {{1, 1}}>
        {{ q = QuantizeLinear(x, s, z) r = {step} y = DequantizeLinear(r, s, z) }}""")
    assert emulation.emulated(model, Codes(True, True)) is model


@ON_X86
def test_with_vnni_the_copy_keeps_the_signed_weights(tmp_path):
    quantize(tmp_path, net := Net(), residual(net), "arm64")
    model = ir.load(tmp_path / "arm.onnx")
    with mock.patch.object(emulation, "can_saturate", return_value=False):
        assert emulation.emulated(model, Codes(False, True)) is model
        copy = emulation.emulated(model, Codes(True, True))
    weights = [value.dtype for value in copy.graph.initializers.values() if len(value.shape) == 4]
    assert weights == [ir.DataType.INT8] * 4
    here = Session(emulation.emulated(model, Codes(True, True)), 1).runtime
    exact = error_of(open_exact(ir.to_proto(copy)), tmp_path, net)
    assert error_of(here, tmp_path, net) == pytest.approx(exact, abs=0.2)


PROGRAM = """
import sys, numpy, onnxruntime
session, rng = onnxruntime.InferenceSession(sys.argv[1]), numpy.random.default_rng(0)
for _ in range(24):
    print(f"{abs(session.run(None, {'x': rng.uniform(0.3, 1, (64, 256)).astype('f')})[0]).mean():.4f}")
"""


def test_a_program_judges_what_arm_computes(tmp_path):
    net = Net()
    onnx.save(net.model(product(net)), model := tmp_path / "float.onnx")
    judge = {
        "command": [sys.executable, "-c", PROGRAM, str(model)],
        "tolerance": 0.01,
        "min_agreement": 100,
        "threads": 1,
    }
    with untimed():
        result = qtool.quantize(model, tmp_path / "arm.onnx", target="arm64-basic", config="full", **judge)
        assert result.passed and result.int8_percent == 100
        assert qtool.inspect(tmp_path / "arm.onnx", reference=model, **judge).passed


@CLASSES
def test_a_product_of_one_row_gains_from_its_smaller_weights(target):
    shape, prices = LayerShape("matrix", 1, 1024, 1024, 1024), load_target(target)
    assert prices.layer_time(shape, "float") > 2 * prices.layer_time(shape, "dynamic")


@CLASSES
def test_depthwise_convolutions_gain_and_take_the_quick_kernel_from_8_channels(target):
    shape, prices = LayerShape("conv", 784, 1, 1, 784 * 72, 1, 72, 9, True), load_target(target)
    assert prices.kernel_terms(shape, "int8")[0] == "depthwise" != load_target("avx2").kernel_terms(shape, "int8")[0]
    assert prices.layer_time(shape, "float") > 2 * prices.layer_time(shape, "int8")


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "kernels"),
    [
        (32, 32, 9, "unfolded unfolded dense"),
        (64, 24, 9, "unfolded dense dense"),
        (18, 10, 1, "pointwise pointwise unfolded"),
    ],
)
def test_each_class_has_its_own_conditions_for_the_quick_kernels(inputs, outputs, taps, kernels):
    shape = LayerShape("conv", 196, inputs, outputs, 196 * inputs, taps=taps, planar=True)
    found = [load_target(name).kernel_terms(shape, "int8")[0] for name in ("arm64", "arm64-basic", "avx2")]
    assert found == kernels.split()


@pytest.mark.parametrize(("target", "dtype"), [("arm64", np.int8), ("arm64-basic", np.uint8)])
def test_measure_times_the_activations_that_the_class_writes(target, dtype):
    types, base = set(), load_target(target)

    def profiled(model, feeds, threads):
        types.update(array.dtype.type for array in feeds[0].values() if array.itemsize == 1)
        return real(model, feeds[:1], threads)

    real, shapes = measure.profile_calls, {shape.kind: shape for shape in reversed([*measure.survey.layer_shapes()])}
    with (
        mock.patch.multiple(measure, nearest_class=lambda: base, profile_calls=profiled),
        mock.patch.multiple(
            measure.survey, layer_shapes=lambda: iter(shapes.values()), MAPS=[(1, 16, 8, 8)], SEQUENCES=[(1, 4, 64)]
        ),
    ):
        found = measure.measure_target("here", 1)
    assert types == {dtype} and (found.profile, found.int8_convolutions) == (base.profile, base.int8_convolutions)


def test_on_arm_a_run_without_a_target_writes_a_model_for_any_cpu(tmp_path):
    with mock.patch("qtool.targets.choose.possible_classes", return_value=[load_target("arm64")]):
        quantize(tmp_path, net := Net(), product(net), "auto")
    assert stored_decisions(ir.load(tmp_path / "arm.onnx").metadata_props, "").codes == Codes()
