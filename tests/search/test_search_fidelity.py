"""The fidelity floor, and the methods that the default preset tries before it gives a layer up."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import Net, floats, open_session
from written import FULL, override, quantize_model, quantized, sessions_opened, sqnr, untimed

import qtool
from qtool.cli import main

WIDTH = 128
ROWS = (64, WIDTH)


def linear(net, x, name=None):
    return net.linear(x, name, WIDTH, WIDTH)


def fragile(net, x, name):
    """A layer whose inputs are loud and nearly cancel, which no scale per channel or per row can mend."""
    loud, weight = net.Mul(net.Sin(net.Mul(x, 9.0)), 50.0), net.matrix(WIDTH // 2, WIDTH)
    quiet, loud = (net.Slice(part, [0], [WIDTH // 2], [1]) for part in (net.Tanh(x), loud))
    return net.MatMul(net.Concat(net.Add(quiet, loud), loud, axis=1), np.concatenate([weight, -weight]), name=name)


def chain(net, length=5, weak=2):
    x = net.input(ROWS)
    for index in range(length):
        x = fragile(net, x, "weak") if index == weak else net.Tanh(linear(net, x, f"layer{index}"))
    return x


def test_the_layer_that_breaks_the_floor_goes_to_float_and_no_other():
    net = Net()
    y = chain(net)
    assert quantized(net, y).sqnr < 12
    out = quantized(net, y, config="default")
    assert out.sqnr > 20 and out.summary.passed
    assert [name for name in ("layer0", "layer1", "weak", "layer3", "layer4") if not out.decisions[name].int8] == [
        "weak"
    ]
    assert "floor of 20 dB" in out.decisions["weak"].reason


def test_a_higher_floor_takes_more_layers():
    net = Net()
    out = quantized(net, chain(net), config="default", min_sqnr=45)
    assert out.sqnr > 45
    assert out.summary.int8_layers < 3


def test_probes_do_not_grow_with_the_layers():
    net = Net()
    y = chain(net, length=120, weak=117)
    with sessions_opened() as opened:
        out = quantized(net, y, config="[layers]\nsmoothing = 0\n", min_sqnr=12)
    assert not out.decisions["weak"].int8 and out.summary.int8_layers > 100
    assert opened.call_count < 120


def test_a_floor_that_cannot_be_met_exits_1_and_names_the_layer(tmp_path):
    net = Net()
    onnx.save(net.model(chain(net)), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", np.stack([feed["x"] for feed in net.feeds(12)]))
    (tmp_path / "pinned.toml").write_text(override(name="weak", path="observe"))
    arguments = ["quantize", tmp_path / "model.onnx", "--data", tmp_path / "data.npy", "-o", tmp_path / "out.onnx"]
    for more in (["--config", tmp_path / "pinned.toml"], ["--config", "full", "--min-sqnr", "20"]):
        run = CliRunner().invoke(main, [*map(str, arguments + more), "--json"])
        assert run.exit_code == 1, run.stderr
        assert json.loads(run.stdout)["at_fault"] == ["weak"]
        assert "below the floor of 20 dB" in run.stderr and "weak" in run.stderr


def test_fidelity_that_is_nearly_free_is_taken_above_the_floor():
    net = Net()
    x = net.input((1, 64, 16, 16))
    for _ in range(3):
        x = net.Relu(net.conv(x, fan_in=64, fan_out=64))
    rows = net.Reshape(net.MaxPool(x, kernel_shape=[1, 2], strides=[1, 2]), [64, WIDTH])
    y = fragile(net, rows, "weak")
    out = quantized(net, y, config="default", min_sqnr=0)
    assert out.running_ops["QLinearConv"] == 3
    assert not out.decisions["weak"].int8
    assert out.sqnr > 25


def test_small_scores_beside_large_boxes_are_judged_alone():
    net = Net()
    x = net.input(ROWS)
    y = net.Transpose(
        net.Concat(net.Mul(linear(net, x, "boxes"), 640.0), fragile(net, x, "scores"), axis=1), perm=[1, 0]
    )
    model, feed = net.model(y), net.feeds(1, seed=5)[0]
    out = quantize_model(model, net.feeds(12), [feed], config="default")
    wanted, got = (open_session(side).run(None, feed)[0] for side in (model, out.proto))
    assert sqnr([wanted[WIDTH:]], [got[WIDTH:]]) > 20
    assert out.decisions["boxes"].int8
    assert len(out.summary.outputs) == 3


def test_an_integer_output_must_agree():
    net = Net()
    model = net.model(net.ArgMax(chain(net, length=3), axis=1))
    out = quantize_model(model, net.feeds(40), net.feeds(1), config="default")
    sessions = open_session(model), open_session(out.proto)
    same = [np.equal(*(session.run(None, feed)[0] for session in sessions)).mean() for feed in net.feeds(20, seed=3)]
    assert np.mean(same) > 0.97


def test_an_output_whose_length_changes_is_no_fault():
    net = Net()
    y = linear(net, net.input(ROWS))
    model = net.model(net.Compress(net.Reshape(y, [-1]), net.Reshape(net.Greater(y, 1.0), [-1])))
    out = quantize_model(model, net.feeds(12), net.feeds(1), config="default")
    assert out.summary.passed and out.summary.outputs[0].sqnr_db >= 20


def test_random_operators_do_not_count_as_noise():
    net = Net()
    x = linear(net, net.input(ROWS), "layer")
    model = net.model(net.Add(x, net.RandomNormalLike(x)))
    out = quantize_model(model, net.feeds(12), net.feeds(1), config="default")
    assert out.decisions["layer"].int8
    assert out.summary.outputs[0].sqnr_db > 30
    (random,) = (node for node in out.proto.graph.node if node.op_type == "RandomNormalLike")
    assert not random.attribute


def test_a_single_feed_is_enough_and_is_said_to_flatter(caplog):
    net = Net()
    out = quantize_model(net.model(chain(net)), net.feeds(1), net.feeds(4, seed=1), config="default")
    assert out.sqnr > 20
    assert "one feed" in caplog.text


def test_smoothing_keeps_a_layer_with_loud_channels_in_int8_and_folds_into_the_norm():
    net = Net()
    gain = np.ones(WIDTH, np.float32)
    gain[::32] = 60
    x = net.LayerNormalization(net.input(ROWS), gain, np.zeros(WIDTH, np.float32))
    y = net.MatMul(x, net.matrix(WIDTH, WIDTH) / gain[:, None], name="layer")
    out = quantized(net, y, config="default")
    assert out.sqnr > quantized(net, y).sqnr + 15
    assert out.decisions["layer"].int8 and "Mul" not in out.running_ops


def loud_rows(net):
    loudness = floats(np.where(np.arange(512) % 128, 1, 100)[:, None])
    x = net.Mul(net.input((512, 512)), loudness)
    return net.Mul(net.MatMul(x, net.matrix(512, 512), name="layer"), 1 / loudness)


@pytest.mark.parametrize("opset", [13, 18])
def test_a_range_per_row_keeps_a_layer_with_loud_rows_in_int8(opset):
    net = Net(opset=opset)
    y = loud_rows(net)
    out = quantized(net, y, config="default")
    assert quantized(net, y).sqnr < 10 and out.sqnr > 33
    assert out.running_ops["DynamicQuantizeMatMul"] == 1
    assert "each row" in out.decisions["layer"].reason


def test_loud_rows_and_loud_channels_are_evened_out_together():
    net = Net()
    rows = channels = floats(np.where(np.arange(512) % 128, 1, 100))
    x = net.Mul(net.input((512, 512)), rows[:, None] * channels)
    y = net.Mul(net.MatMul(x, net.matrix(512, 512) / channels[:, None], name="layer"), 1 / rows[:, None])
    out = quantized(net, y, config="default")
    assert quantized(net, y, config=FULL + '[layers]\nranges = "dynamic"\nper_row = true\n').sqnr < 15
    assert out.decisions["layer"].int8 and out.sqnr > 25


def test_a_row_of_zeros_survives_a_range_per_row():
    net = Net()
    y = net.MatMul(net.Mul(net.input(ROWS), floats(np.arange(ROWS[0])[:, None])), net.matrix(WIDTH, WIDTH))
    out = quantized(net, y, config=FULL + '[layers]\nranges = "dynamic"\nper_row = true\n')
    assert out.sqnr > 33 and np.abs(out.got[y][0][0]).max() < 0.1


def test_portable_keeps_static_ranges_even_where_rows_are_loud():
    net = Net()
    out = quantized(net, loud_rows(net), config="portable")
    assert out.sqnr > 20
    assert "DynamicQuantizeLinear" not in {node.op_type for node in out.proto.graph.node}


def test_equalization_evens_out_a_residual_stream_without_a_node():
    net = Net()
    loudness = floats(np.geomspace(1, 50, 64))
    into, back = loudness[:, None, None, None], 1 / loudness[None, :, None, None]

    def conv(x, factor):
        return net.Conv(x, net.kernel(64, 64) * factor, pads=[1] * 4)

    stream = conv(net.input((1, 64, 16, 16)), into)
    stream = net.Relu(net.Add(stream, conv(net.Relu(conv(stream, back)), into)))
    y = conv(stream, back)
    plain, equalized = quantized(net, y), quantized(net, y, config=FULL + "[layers]\nequalize = true\n")
    assert equalized.running_ops == plain.running_ops
    assert equalized.sqnr > plain.sqnr + 10
    assert quantized(net, y, config="default").sqnr > plain.sqnr + 10


def test_compensated_rounding_pays_on_correlated_inputs():
    net = Net()
    mix = net.random(8, WIDTH)
    x = net.input(ROWS, draw=lambda rng, _: rng.standard_normal((ROWS[0], 8)) @ mix)
    y = linear(net, x, "layer")
    nearest, compensated = (
        quantized(net, y, config=FULL + override(name="layer", path="float", store=True, rounding=rounding))
        for rounding in ("nearest", "compensated")
    )
    assert compensated.sqnr > nearest.sqnr + 6


def test_no_codes_are_spent_where_the_next_function_is_flat():
    net = Net(opset=20)
    x = net.Conv(net.input(), net.kernel(), floats([-60] * 8 + [0] * 8), pads=[1] * 4)
    assert quantized(net, net.Gelu(x)).sqnr > 30
    assert quantized(net, net.Mul(x, net.Sigmoid(x))).sqnr > 30


def test_weights_of_float_layers_are_stored_in_8_bits_where_fidelity_allows():
    net = Net()
    x = net.input((1, 16, 8, 8))
    harmless = net.ConvTranspose(x, net.random(16, 16, 3, 3), name="harmless")
    # The large weights cancel, so the result rests on the small ones, which 8 bits lose.
    weight = net.matrix(WIDTH, WIDTH) + floats([500, -500] + [0] * (WIDTH - 2))[:, None]
    twins = net.input((1, WIDTH), "twins", draw=lambda rng, _: np.repeat(rng.standard_normal((1, WIDTH // 2)), 2, 1))
    delicate = net.MatMul(twins, weight, name="delicate")
    slow = net.MatMul(net.input((1, 32), "small"), net.matrix(32, 48), name="slow")
    out = quantized(net, harmless, delicate, slow, config="default")
    assert "stored in 8 bits" in out.decisions["harmless"].reason
    assert "stored in 8 bits" in out.decisions["slow"].reason and not out.decisions["slow"].int8
    assert "stored in 8 bits" not in out.decisions["delicate"].reason
    assert "Cast" not in out.running_ops
    assert sqnr(out.wanted[delicate], out.got[delicate]) > 60


def test_layers_before_a_rounding_do_not_keep_the_others_from_being_stored():
    net = Net()
    x = net.input((1, 16, 8, 8))
    durations = net.ConvTranspose(x, net.random(16, 64, 3, 3), name="durations")
    phases = net.Sin(net.Mul(net.Ceil(net.Mul(durations, 20.0)), 2.0))
    y = net.ConvTranspose(phases, net.random(64, 8, 3, 3), name="voice")
    out = quantized(net, y, config="default")
    assert "stored in 8 bits" in out.decisions["voice"].reason
    assert "stored in 8 bits" not in out.decisions["durations"].reason
    assert out.sqnr > 30


def test_drift_through_a_carried_state_counts():
    net = Net()
    state = net.input(ROWS, "state", spread=0)
    step = net.MatMul(net.input(ROWS), net.matrix(WIDTH, WIDTH))
    # Each step alone loses little, but what is lost never fades.
    model = net.model(net.Add(step, net.MatMul(state, floats(np.eye(WIDTH)), name="memory"), name="next"))
    options = qtool.DataOptions(state={"next_out": "state"})
    feeds = net.feeds(240)
    alone = quantize_model(model, feeds, feeds[:1], config="full")
    carried = quantize_model(model, feeds, feeds[:1], config="full", data_options=options)
    assert carried.summary.outputs[0].sqnr_db < alone.summary.outputs[0].sqnr_db - 8
    searched = quantize_model(model, feeds, feeds[:1], config="default", data_options=options, min_sqnr=32)
    assert searched.summary.passed and not searched.decisions["memory"].int8


@pytest.mark.parametrize("tune", [False, True])
def test_a_saved_config_gives_the_same_bytes_without_a_search(tmp_path, tune):
    net = Net()
    x = net.Reshape(chain(net, length=3), [1, 32, 16, 16])
    x = net.conv(net.Relu(net.conv(x, 'odd "name" [0]', 32, 64)), None, 64, 24)
    onnx.save(net.model(net.Conv(net.Tanh(x), net.random(24, 1, 3, 3), group=24)), tmp_path / "model.onnx")

    def run(name, **options):
        with untimed():
            qtool.quantize(tmp_path / "model.onnx", tmp_path / name, data=net.feeds(12), threads=1, **options)
        return (tmp_path / name).read_bytes()

    with sessions_opened() as searching:
        first = run("first.onnx", save_config=tmp_path / "saved.toml", exclude="layer0", tune=tune)
    with sessions_opened() as opened:
        assert run("again.onnx", config=tmp_path / "saved.toml") == first
    assert opened.call_count < searching.call_count
    assert tune or run("second.onnx", exclude="layer0") == first


@pytest.mark.parametrize("seed", range(2))
def test_where_noise_saturates_only_the_layers_that_cause_it_go_to_float(seed):
    net = Net(seed)
    x = durations = net.input(ROWS)
    for index in range(6):
        durations = net.Tanh(linear(net, durations, f"durations{index}"))
    # As in a speech synthesizer, one duration that changes shifts all that follows it.
    starts = net.CumSum(net.Reshape(net.Ceil(net.Mul(durations, 50.0)), [-1]), np.array(0))
    voice = net.Add(x, net.Mul(net.Sin(net.Reshape(starts, list(ROWS))), 3.0))
    voice = net.Add(voice, net.Mul(net.RandomNormalLike(voice, seed=1.0), 0.1))
    for index in range(12):
        voice = net.Add(voice, net.Mul(linear(net, voice, f"voice{index}"), 0.3))
    out = quantized(net, voice, config="default")
    assert out.summary.passed and out.summary.outputs[0].sqnr_db > 20
    assert not any(out.decisions[f"durations{index}"].int8 for index in range(6))
    assert all(out.decisions[f"voice{index}"].int8 for index in range(12))


def test_a_large_layer_that_goes_to_float_for_its_noise_keeps_its_weights_in_8_bits():
    net = Net()
    out = quantized(net, chain(net), config="default")
    assert not out.decisions["weak"].int8 and "stored in 8 bits" in out.decisions["weak"].reason
    assert not out.initializers(np.float32, least_size=WIDTH * WIDTH)


def test_the_frontier_runs_from_the_fast_and_noisy_start_to_a_model_that_meets_the_goals():
    net = Net()
    frontier = quantized(net, chain(net), config="default").summary.frontier
    assert frontier[0].excess > 1 >= frontier[-1].excess and frontier[0].time < frontier[-1].time < 1
