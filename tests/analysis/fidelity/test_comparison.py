"""The figures measured against a reference are those that a direct computation gives."""

import tracemalloc

import numpy as np
import onnxruntime as ort
import pytest
from inspect_models import codes, mlp_pair, qdq, random, write, write_feeds

from qtool.api.inspect import inspect
from qtool.data.options import DataOptions


def test_output_figures_and_accuracy(tmp_path):
    reference, model = mlp_pair(tmp_path, middle_scale=0.5)
    inputs = random(40, 64, seed=5)
    wanted, got = (ort.InferenceSession(path).run(None, {"x": inputs})[0].astype(float) for path in (reference, model))
    labels = np.where(np.arange(40) < 30, wanted.argmax(1), wanted.argmin(1))
    np.save(tmp_path / "x.npy", inputs)
    np.savetxt(tmp_path / "labels.txt", labels, "%d")

    report = inspect(model, reference=reference, data=tmp_path / "x.npy", labels=tmp_path / "labels.txt", threads=1)

    (output,) = report.outputs
    # A row's offset is no signal, but nothing proves that a change of it is harmless.
    signal, noise = np.var(wanted, axis=1).mean(), np.mean(np.square(wanted - got))
    assert output.kind == "classes" and output.sqnr_db == pytest.approx(10 * np.log10(signal / noise), abs=0.1)
    assert output.cosine == pytest.approx(np.sum(wanted * got) / np.linalg.norm(wanted) / np.linalg.norm(got), abs=1e-5)
    assert output.max_error == pytest.approx(np.abs(wanted - got).max(), rel=1e-3)
    assert output.agreement == pytest.approx(100 * np.mean(wanted.argmax(1) == got.argmax(1)))
    assert output.agreement < 100
    accuracy = report.comparison.accuracy
    assert (accuracy.reference, accuracy.model) == pytest.approx((75, 100 * np.mean(got.argmax(1) == labels)))
    latency = report.comparison.latency
    assert 0 < latency.speedup.low <= report.speedup <= latency.speedup.high and latency.rounds >= 3


def test_the_layer_with_a_bad_range_is_blamed(tmp_path):
    reference, model = mlp_pair(tmp_path, middle_scale=0.001)
    report = inspect(model, reference=reference, data=write_feeds(tmp_path / "feeds", x=(8, 64)), threads=1)
    assert [layer.tensor for layer in report.comparison.layers] == ["x", "b", "y"]
    worst = report.comparison.worst_layers[0]
    assert (worst.node, worst.tensor, worst.range) == ("first", "b", pytest.approx((0, 0.255)))
    assert worst.input_sqnr_db > 35 and worst.sqnr_db < 5
    assert sum(worst.histogram.counts) == 4 * 8 * 64 and 30 < worst.histogram.clipped_percent < 50
    (finding,) = [finding for finding in report.findings if finding.code == "low-fidelity"]
    assert finding.severity == "error" and finding.nodes[0] == "first"


def test_kernel_counts_equal_the_profilers(tmp_path):
    weight, header = random(32, 32, 3, 3) / 17, "g (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y)"
    conv = "Conv<pads = [1, 1, 1, 1]>"
    reference = write(
        tmp_path / "float.onnx", f"{header} {{ b = {conv}(x, w) d = Tanh(b) y = {conv}(d, w) }}", w=weight
    )
    body = (
        f"{qdq('x', 'a')} w = DequantizeLinear(w_q, w_s) b = {conv}(a, w) {qdq('b', 'c')} d = Tanh(c) y = {conv}(d, w)"
    )
    model = write(
        tmp_path / "int8.onnx", f"{header} {{ {body} }}", s=np.float32(0.04), z=np.uint8(128), **codes("w", weight)
    )
    report = inspect(model, reference=reference, data=write_feeds(tmp_path / "feeds", x=(1, 32, 8, 8)), threads=1)
    counted = {}
    for kernel in report.kernels:
        counted[kernel.kernel] = counted.get(kernel.kernel, 0) + kernel.count
    assert counted == {time.kernel: time.calls for time in report.comparison.kernel_times if time.calls}
    assert counted["QLinearConv"] == 1 and report.int8_percent == 50


def test_each_model_carries_its_own_state(tmp_path):
    header = "g (float[1, 4] x, float[1, 4] h) => (float[1, 4] next, float[1, 4] y)"
    reference = write(tmp_path / "float.onnx", f"{header} {{ next = Add(h, x) y = Neg(next) }}")
    body = f"{qdq('x', 'a')} next = Add(h, a) y = Neg(next)"
    model = write(tmp_path / "int8.onnx", f"{header} {{ {body} }}", s=np.float32(1), z=np.uint8(0))
    steps = np.full((20, 4), 1.25, np.float32)  # each step loses 0.25
    np.savez(tmp_path / "steps.npz", x=steps)
    options = DataOptions(state={"next": "h"})
    report = inspect(model, reference=reference, data=tmp_path / "steps.npz", data_options=options, threads=1)
    assert [(output.name, output.max_error) for output in report.outputs] == [("y", 5), ("next", 5)]


def test_layers_inside_a_loop_are_compared(tmp_path):
    def looping(name, body, **constants):
        text = f"""g (float[2, 16] x) => (float[2, 16] y) {{
            y = Loop(turns, , x) <body = b (int64 i, bool go, float[2, 16] h) => (bool on, float[2, 16] out) {{
                on = Identity(go) {body} out = Tanh(mixed)
            }}>
        }}"""
        return write(tmp_path / name, text, turns=np.int64(3), **constants)

    weight = random(16, 16) / 4
    reference = looping("float.onnx", "[step] mixed = MatMul(h, w)", w=weight)
    body = f"{qdq('h', 'a')} w = DequantizeLinear(w_q, w_s) [step] mixed = MatMul(a, w)"
    model = looping("int8.onnx", body, s=np.float32(0.04), z=np.uint8(128), **codes("w", weight))
    report = inspect(model, reference=reference, data=write_feeds(tmp_path / "feeds", x=(2, 16)), threads=1)
    (row,) = [row for row in report.nodes if row.name == "step"]
    assert (row.kernel, row.subgraph, row.multiply_adds) == ("MatMulIntegerToFloat", "y", 3 * 2 * 16 * 16)
    assert 20 < next(layer.sqnr_db for layer in report.comparison.layers if layer.node == "step") < 50


def test_memory_does_not_grow_with_the_feeds(tmp_path):
    reference, model = mlp_pair(tmp_path)

    def peak(count):
        tracemalloc.start()
        try:
            feeds = lambda: ({"x": random(1000, 64, seed=seed)} for seed in range(count))  # noqa: E731
            assert inspect(model, reference=reference, data=feeds, threads=1).comparison.feeds == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < peak(10) + (2 << 20)  # keeping the feeds would take 50 MB more


def test_a_qlinear_layer_that_took_in_its_relu_is_not_blamed_for_it(tmp_path):
    weight, header = random(64, 64) / 8, "g (float[N, 64] x) => (float[N, 64] y)"
    reference = write(tmp_path / "float.onnx", f"{header} {{ a = MatMul(x, w) y = Relu(a) }}", w=weight)
    body = """xq = QuantizeLinear(x, s, z)
        [layer] a_quantized = QLinearMatMul(xq, s, z, w_q, w_s, signed, s, zero)
        y = DequantizeLinear(a_quantized, s, zero)"""
    constants = {"s": np.float32(0.03), "z": np.uint8(128), "zero": np.uint8(0), "signed": np.int8(0)}
    model = write(tmp_path / "int8.onnx", f"{header} {{ {body} }}", **constants, **codes("w", weight))
    report = inspect(model, reference=reference, data=write_feeds(tmp_path / "feeds", x=(8, 64)), threads=1)
    layer = report.comparison.layers[-1]
    assert (layer.node, layer.tensor) == ("layer", "y") and layer.sqnr_db == pytest.approx(report.outputs[0].sqnr_db)
