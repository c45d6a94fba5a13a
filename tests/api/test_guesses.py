"""What `quantize` and `inspect` do about their guesses: they print them, name the flag, and leave nothing out."""

import decoders
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoders import Encoder
from nets import Net, floats
from scoring import named
from written import quantize_model, quantized, untimed

import qtool
from qtool.cli import main

WIDE = 64
ANY_CPU = 'extends = "default"\n[search]\nspeed = false\n'


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"], catch_exceptions=False)


def layers(net, x, count=3):
    for _ in range(count):
        x = net.Tanh(net.MatMul(x, net.matrix(WIDE, WIDE)))
    return x


def test_a_guess_that_forbids_int8_is_named_with_its_flag():
    net = Net()
    alike = net.matrix(WIDE, 1) + 0.003 * net.matrix(WIDE, 8)  # eight readings of one price, of which any may be best
    y = named(net, net.MatMul(layers(net, net.input((64, WIDE)), 1), alike), "class_prices")
    guessed, told = (quantized(net, y, config=ANY_CPU, output_kinds=kinds).summary for kinds in ({}, {y: "signal"}))
    assert any(f"--output-kind {y}=classes|signal" in note for note in guessed.notes)
    assert guessed.int8_layers < told.int8_layers == 2 and not any("guess" in note for note in told.notes)


@pytest.mark.parametrize("last_only", [False, True])
def test_nearly_tied_tokens_get_int8(last_only):
    net = Net()
    ids = net.input((4, 16), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 200, (4, 16)))
    x = layers(net, net.Gather(net.random(200, WIDE), ids))
    x = net.Gather(x, np.int64(-1), axis=1) if last_only else x
    out = quantized(net, named(net, net.MatMul(x, net.matrix(WIDE, 200) / 4), "logits"), config=ANY_CPU)
    assert out.summary.passed and out.summary.int8_layers >= 4 and out.summary.outputs[0].kind == "tokens"


@pytest.mark.parametrize("past", [0, 5])
def test_a_cache_has_no_goal_only_if_later_steps_are_judged(past):
    model = decoders.llama()
    feeds = [decoders.feed_for(model, new=4, past=past, seed=seed) for seed in range(12)]
    summary = quantize_model(model, feeds, feeds[:2], config=ANY_CPU).summary
    assert ("present.1.value" in {goal.output for goal in summary.goals}) == bool(past)


def test_the_summary_gives_the_readings_and_what_is_left_out(tmp_path):
    net = Encoder()
    onnx.save(net.model(named(net, net.linear(net.hidden(1), fan_out=5), "logits")), tmp_path / "float.onnx")
    for index, feed in enumerate(net.feeds(12)):
        np.savez(tmp_path / f"{index}.npz", **feed)
    with untimed():
        made = run(
            "quantize", tmp_path / "float.onnx", "--data", tmp_path, "-o", tmp_path / "int8.onnx", "--config", "full"
        )
        seen = run(
            "inspect",
            tmp_path / "int8.onnx",
            "--reference",
            tmp_path / "float.onnx",
            "--data",
            tmp_path,
            "--min-agreement",
            100,
        )
    for text in (" ".join(result.stdout.split()) for result in (made, seen)):
        assert "read as classes (a guess: it is named as classes), and checked as signal, signs" in text
        assert "of logits: padded positions, as 'mask' masks every attention" in text


def test_inspect_counts_no_padding_in_any_figure(tmp_path):
    def write(name, at_padding):
        net = Encoder()
        is_padding = net.Unsqueeze(net.Equal("mask", np.int64(0)), [2])
        x = net.Where(is_padding, floats(at_padding), net.hidden(1), name="filled")
        onnx.save(net.model(net.Tanh(x, name="squashed")), tmp_path / name)
        return net

    feeds = write("float.onnx", 1).feeds(4)
    write("other.onnx", -1)
    with untimed():
        found = qtool.inspect(tmp_path / "other.onnx", reference=tmp_path / "float.onnx", data=feeds).comparison
    assert found.outputs[0].max_error == 0
    assert [layer.sqnr_db for layer in found.layers if layer.node in ("filled", "squashed")] == [200, 200]
