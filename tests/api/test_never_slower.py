"""What `quantize` makes of timings on this machine. The timings are made up, so that no test depends on a time."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import Net
from written import quantized, untimed

from qtool.analysis.execution import dearer
from qtool.api import model_run, never_slower, verify
from qtool.cli import main
from qtool.runtime.profiler import profile_calls
from qtool.targets import choose
from qtool.targets.target import load_target


def network():
    net = Net()
    x = net.Relu(net.conv(net.input((1, 64, 16, 16)), "first", 64, 64))
    return net, net.conv(net.Relu(net.conv(x, "second", 64, 64)), "third", 64, 64)


@contextmanager
def machine(slow_layers, *, shows_in_profile=True):
    """An `avx2` CPU on which these layers take ten times as long in int8 as in float, and others half as long."""

    def verified(floats, outcome, *others):
        int8 = [name for name, planned in outcome.plan.layers().items() if outcome.plan.nodes[name].int8]
        time = sum(10 if name in slow_layers else 0.5 for name in int8) + 3 - len(int8)
        return replace(verify.verify(floats, outcome, *others), speedup=3 / time)

    def profiled(model, feeds, threads):
        def microseconds(call):
            if "Conv" not in call.op:
                return 0
            is_slow = shows_in_profile and any(call.node.startswith(name) for name in slow_layers)
            return 100 if call.op != "QLinearConv" else 1000 if is_slow else 50

        return [call._replace(microseconds=microseconds(call)) for call in profile_calls(model, feeds, threads)]

    with (
        mock.patch.multiple(
            choose, nearest_class=lambda: load_target("avx2"), is_near=lambda _: True, kept_prices=tuple
        ),
        mock.patch.multiple(never_slower, verify=verified, is_below=lambda *_: True),
        mock.patch.object(model_run, "verify", verified),
        mock.patch.object(dearer, "profile_calls", profiled),
    ):
        yield


def corrections(out):
    return [note for note in out.summary.notes if "searched again" in note]


def test_a_result_that_is_as_fast_as_priced_stands():
    with machine(()):
        out = quantized(*network(), config="default", target="auto")
    assert out.int8("first", "second", "third") and not corrections(out)


def test_a_layer_that_is_far_dearer_than_its_price_goes_to_float():
    with machine(("third",)):
        out = quantized(*network(), config="default", target="auto")
    assert out.int8("first", "second") and out.float("third") and out.summary.speedup == 1.5
    assert "1 node took far longer" in corrections(out)[0] and "when timed" in out.decisions["third"].reason


def test_float_with_stored_weights_is_the_floor():
    with machine(("first", "second", "third"), shows_in_profile=False):
        out = quantized(*network(), config="default", target="auto")
    assert out.float("first", "second", "third") and out.summary.size < 0.3 * out.summary.float_size
    assert "a first result ran at 0.10x" in corrections(out)[0] and "bytes may differ" in corrections(out)[0]


def test_a_named_target_keeps_its_prices():
    with machine(("third",)):
        out = quantized(*network(), config="default", target="avx2")
    assert out.int8("third") and any("slower than the float model" in note for note in out.summary.notes)


@pytest.mark.parametrize("target", ["avx2", "arm64"])
def test_a_target_that_is_not_at_hand_gets_an_estimate_and_no_warning(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, y = network()
    onnx.save(net.model(y), "model.onnx")
    np.save("feeds.npy", net.random(8, 64, 16, 16))
    with machine(("third",)), mock.patch.object(choose, "is_near", lambda _: False), untimed():
        done = CliRunner().invoke(main, f"quantize model.onnx --data feeds.npy -o out.onnx --target {target}".split())
    assert f"x on {target}, an estimate" in done.stdout and "slower" not in done.stderr and Path("out.onnx").exists()
