"""The goals hold for samples alone and in batches, and the user learns when a batch changes an answer."""

import numpy as np
import onnx
import pytest
from encoders import Encoder
from nets import Net, floats, open_session
from written import quantize_model, sqnr, untimed

import qtool

WIDE = 64
ANY_CPU = 'extends = "default"\n[search]\nspeed = false\n'


def embedder(batch_first=True, beside=None):
    net = Net()
    x = net.input(("batch", WIDE) if batch_first else (1, "batch", WIDE))
    hidden = net.Relu(net.MatMul(x, net.matrix(WIDE, 4 * WIDE), name="first"))
    y = net.LpNormalization(net.MatMul(hidden, net.matrix(4 * WIDE, 24), name="second"))
    return net.model(y, beside(net, y)) if beside else net.model(y)


def samples(count, seed, rows=1):
    """Their levels spread over 40 dB, as those of recordings do."""
    rng = np.random.default_rng(seed)
    return [{"x": floats(rng.standard_normal((rows, WIDE)) * 10 ** rng.uniform(-2, 0))} for _ in range(count)]


def stacked(feeds):
    return {"x": np.concatenate([feed["x"] for feed in feeds])}


def alone_and_together(session, feeds):
    return np.concatenate([session.run(None, feed)[0] for feed in feeds]), session.run(None, stacked(feeds))[0]


@pytest.mark.parametrize("rows", [1, 4])
def test_the_goals_hold_in_a_batch_of_unlike_samples(rows):
    out = quantize_model(embedder(), samples(64, 0, rows), [stacked(samples(32, 1))], config=ANY_CPU)
    assert out.summary.passed and out.summary.int8_layers and out.sqnr > 20


def test_a_shared_range_is_reported_and_misses_the_goal():
    summary = quantize_model(embedder(), samples(64, 0), samples(2, 1), config="dynamic", min_sqnr=25).summary
    (goal,), (batched,) = summary.goals, summary.batches
    assert summary.batch_dependent and not summary.passed and summary.outputs[0].sqnr_db > 30
    assert (goal.batching, goal.value) == ("in batches", batched.sqnr_db)


@pytest.mark.parametrize("config", ["dynamic", ANY_CPU])
def test_batch_invariant_gives_each_sample_the_same_answer(config):
    out = quantize_model(embedder(), samples(64, 0), samples(8, 1), config=config, batch_invariant=True)
    assert out.summary.int8_layers and out.sqnr > 25 and not out.summary.batch_dependent
    assert sqnr(*alone_and_together(out.session, samples(32, 2))) > 100


def test_batch_invariant_keeps_an_lstm_in_float():
    net = Net()
    weights = net.random(1, 128, 32, spread=0.2), net.random(1, 128, 32, spread=0.2)
    y = net.LSTM(net.input((5, "batch", 32)), *weights, hidden_size=32, name="memory")
    out = quantize_model(net.model(y), net.feeds(12), net.feeds(2), batch_invariant=True)
    assert out.float("memory") and "--batch-invariant" in out.decisions["memory"].reason


def test_the_batch_need_not_be_the_first_axis():
    feeds = [{"x": feed["x"][None]} for feed in samples(64, 0)]
    assert not quantize_model(
        embedder(batch_first=False), feeds, feeds[:2], config="dynamic", min_sqnr=25
    ).summary.passed


def test_texts_of_unlike_lengths_are_padded_into_a_batch():
    net = Encoder()
    model = net.model(net.hidden())
    feeds = [net.feed(np.ones((1, 3 + index), int)) for index in range(24)]
    summary = quantize_model(model, feeds, feeds[:2], config="dynamic", min_sqnr=15).summary
    assert summary.passed and [batch.batching for batch in summary.batches] == ["in batches"]


def test_a_model_that_mixes_its_rows_is_judged_as_it_is_fed():
    net = Net()
    x = net.input(("rows", WIDE))
    model = net.model(net.MatMul(net.Sub(x, net.ReduceMean(x, [0])), net.matrix(WIDE, WIDE)))
    summary = quantize_model(model, samples(24, 0, 4), samples(2, 1, 4), config="dynamic", min_sqnr=25).summary
    assert summary.passed and not summary.batches


@pytest.mark.parametrize("invariant", [False, True])
def test_inspect_gates_on_batches_too(tmp_path, invariant):
    onnx.save(embedder(), source := tmp_path / "float.onnx")
    with untimed():
        qtool.quantize(source, tmp_path / "int8.onnx", config="dynamic", batch_invariant=invariant)
        report = qtool.inspect(tmp_path / "int8.onnx", reference=source, data=samples(40, 0), min_sqnr=25, threads=1)
    assert report.passed == invariant != report.comparison.batch_dependent
    assert report.gates[0].scope == ("" if invariant else "in batches")
    assert invariant or sqnr(*alone_and_together(open_session(tmp_path / "int8.onnx"), samples(32, 2))) < 25


def inspected(tmp_path, model, reference, feeds, **gates):
    onnx.save(model, tmp_path / "model.onnx")
    onnx.save(reference, tmp_path / "float.onnx")
    with untimed():
        return qtool.inspect(tmp_path / "model.onnx", reference=tmp_path / "float.onnx", data=feeds, threads=1, **gates)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_with_a_fixed_batch_may_have_an_open_reference(tmp_path, rows):
    fixed = embedder()
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = rows
    assert inspected(tmp_path, fixed, embedder(), samples(8, 0, rows), min_sqnr=100).passed


@pytest.mark.parametrize("rows", [1, 4])
def test_an_output_of_the_whole_batch_leaves_the_others_judged_in_batches(rows):
    def worst(beside):
        model, feeds = embedder(beside=beside), samples(64, 0, rows)
        return quantize_model(model, feeds, feeds[:2], config="dynamic", min_sqnr=25).summary.goals

    (alone,), (first, mean) = worst(None), worst(lambda net, y: net.ReduceMean(net.Abs(y), keepdims=0))
    assert first.batching == "in batches" and first.value == pytest.approx(alone.value, abs=3) and not first.passed
    assert mean.passed


def test_a_silent_first_feed_does_not_show_that_rows_are_independent(tmp_path):
    net = Net()
    x = net.input(("rows", WIDE))
    model = net.model(net.MatMul(net.Sub(x, net.ReduceMean(x, [0])), net.matrix(WIDE, WIDE)))
    report = inspected(tmp_path, model, model, [{"x": floats(np.zeros((4, WIDE)))}, *samples(8, 0, 4)], min_sqnr=100)
    assert report.passed and not report.comparison.batch_dependent


def test_one_row_more_in_a_batch_is_not_the_loss_of_all(tmp_path):
    def keeping(least):
        net = Net()
        x = net.input(("batch", WIDE))
        return net.model(net.Compress(x, net.Greater(net.Gather(x, np.int64(0), axis=1), least), axis=0))

    rng = np.random.default_rng(0)
    feeds = [{"x": floats(rng.standard_normal((4, WIDE)))} for _ in range(40)]
    feeds[7]["x"][-1, 0] = 1e-6
    report = inspected(tmp_path, keeping(0.0), keeping(2e-6), feeds, min_sqnr=15)
    assert report.passed and not report.comparison.batch_dependent


def test_the_users_metric_sees_only_outputs_that_fit_their_feed(tmp_path):
    def closeness(outputs, reference, feed):
        return -sum(float(np.abs(outputs[name] - wanted).sum()) for name, wanted in reference.items())

    model = embedder(beside=lambda net, y: net.MatMul(y, net.Transpose(y)))  # each sample against each
    assert inspected(tmp_path, model, model, samples(8, 0, 4), metric=closeness, max_metric_drop=1e-3).passed
