"""What a search spends, and that it keeps its goals however little that is."""

import itertools
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
from nets import Net, open_session
from test_search_fidelity import ROWS, chain, fragile, linear
from written import quantized, sessions_opened

import qtool
from qtool.graph.shapes import infer_shapes
from qtool.ops.sizes import Sizes
from qtool.search.loop import search
from qtool.search.segments import Segments

UNSMOOTHED = "[layers]\nsmoothing = 0\n"


def test_more_effort_buys_more_trials_and_each_effort_keeps_the_goal():
    net, counts = Net(), []
    y = net.input(ROWS)
    for index in range(80):  # finding each weak layer takes probes of its own
        y = net.Add(y, net.Mul(linear(net, y) if index % 10 else fragile(net, y, f"weak{index}"), 0.2))
    for effort in ("quick", "thorough"):
        with sessions_opened() as opened:
            out = quantized(net, y, config=UNSMOOTHED, effort=effort)
        assert out.summary.passed and out.sqnr > 20 and out.summary.int8_layers > 60
        counts.append(opened.call_count)
    assert counts[0] < counts[1]


def test_comparing_outputs_is_charged_to_the_budget():
    def work(copies):
        net = Net()
        y = net.linear(net.input((64, 128)), "layer", 128, 128)
        with mock.patch("qtool.search.run.search", wraps=search) as searches:
            quantized(net, net.Expand(y, [copies, 64, 128]), config="default")
        evaluator = searches.call_args.args[2]
        return evaluator.work, evaluator.judge.compared_values

    (narrow, few), (wide, many) = work(1), work(100)
    # Making an output's values costs a fraction of a nanosecond each, and comparing them several.
    assert many > 50 * few and wide - narrow > 2e-9 * (many - few)


def test_the_clock_has_no_say_without_a_time_limit():
    net = Net()
    y = chain(net)
    usual = quantized(net, y, config="default")
    with mock.patch("qtool.search.budget.time") as clock:
        clock.monotonic.side_effect = itertools.count(step=1000)
        assert quantized(net, y, config="default").proto == usual.proto


def test_a_time_limit_that_has_passed_still_gives_a_model_that_meets_the_goal():
    net = Net()
    y = chain(net)
    with sessions_opened() as unlimited:
        quantized(net, y, config="default")
    with sessions_opened() as limited:
        out = quantized(net, y, config="default", time_limit=1e-6)
    assert out.summary.passed and out.sqnr > 20 and limited.call_count < unlimited.call_count
    assert any("the time limit left room for" in note for note in out.summary.notes)


@pytest.mark.parametrize("given", [{"effort": "hard"}, {"time_limit": 0}, {"time_limit": float("nan")}])
def test_a_budget_that_makes_no_sense_is_refused(given):
    net = Net()
    with pytest.raises(qtool.InputError, match=next(iter(given)).replace("_", "-")):
        quantized(net, chain(net), config="default", **given)


@pytest.mark.parametrize("seed", range(4))
def test_segments_give_the_models_outputs_from_any_cut(seed):
    net = Net(seed)
    tensors = [net.input((4, 16))]
    for _ in range(24):  # with links that skip over any cut
        first, second = tensors[-1], tensors[net.rng.integers(len(tensors))]
        tensors.append(net.Tanh(net.Add(net.linear(first), second)))
    proto, feeds = net.model(tensors[9], tensors[-1]), net.feeds(2)
    model = ir.serde.deserialize_model(proto)
    infer_shapes(model, outputs_too=True)
    names, outputs = [node.name for node in model.graph], [tensors[9], tensors[-1]]
    segments = Segments(model, outputs, feeds, Sizes(), dict.fromkeys(names, 1.0), threads=1)
    assert segments.is_cut and segments.seconds_from(segments.span(names[-1:])) < len(names) / 4
    for name in names[::17]:
        for feed, found in zip(feeds, segments.run(segments.span([name]), lambda piece: piece), strict=True):
            assert np.allclose([found[output] for output in outputs], open_session(proto).run(None, feed), atol=1e-5)
