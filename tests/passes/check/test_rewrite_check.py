"""Rewrites are checked on the shapes in the data, cheaply, and change no bit before a rounding."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import WIDTH, Net, declare, floats
from preparing import ops_of, prepare, rewritten
from written import untimed

import qtool
from qtool.data.workloads import Stream
from qtool.feeds import Workload
from qtool.numerics.sketch import Sketch
from qtool.passes import pipeline
from qtool.passes.check.feeds import choose_check_feeds
from qtool.passes.pattern import at_each
from qtool.runtime.session import Session


def rows_of(net, counts):
    return net.input(("rows", WIDTH), draw=lambda rng, i: rng.standard_normal((counts[i % len(counts)], WIDTH)))


@pytest.fixture
def wrong_on_two_rows(monkeypatch):
    """In place of `gelu`, a rewrite that takes a sum over the rows for the rows themselves."""

    @at_each("CumSum")
    def wrong(editor, node):
        editor.bypass(node, node.inputs[0])

    rewrites = [pipeline.Rewrite(r.name, wrong) if r.name == "gelu" else r for r in pipeline.REWRITES]
    monkeypatch.setattr(pipeline, "REWRITES", tuple(rewrites))


@pytest.mark.parametrize("by_file", [False, True])
def test_a_rewrite_that_is_wrong_on_one_late_shape_is_left_out(tmp_path, wrong_on_two_rows, caplog, by_file):
    net = Net()
    y = net.linear(net.CumSum(net.Identity(rows_of(net, [1] * 17 + [2])), np.int64(0)))
    onnx.save(net.model(y), model := tmp_path / "model.onnx")
    given = {"data": net.feeds(20)}
    if by_file:
        (tmp_path / "plain.toml").write_text('extends = "default"\n[prepare]\nskip = ["gelu"]\n')
        qtool.calibrate(model, net.feeds(20), tmp_path / "file", config=tmp_path / "plain.toml", threads=1)
        given = {"calibration": tmp_path / "file"}
    with untimed():
        qtool.quantize(model, tmp_path / "int8.onnx", config="full", threads=1, **given)
    ops = ops_of(onnx.load(tmp_path / "int8.onnx"))
    assert "CumSum" in ops and "Gemm" in ops and "Identity" not in ops
    assert caplog.text.count("changes this model's outputs") == 1 and "'gelu'" in caplog.text


def test_a_rewrite_is_checked_with_a_state_that_has_grown(tmp_path, wrong_on_two_rows):
    net = Net()
    present = net.Concat(net.input(("past", WIDTH), "past"), net.input((1, WIDTH)), axis=0)
    model = net.model(net.Sin(net.CumSum(present, np.int64(0))), present)
    feeds = [{"x": net.random(1, WIDTH)} for _ in range(3)]
    feeds[0]["past"] = np.zeros((0, WIDTH), np.float32)
    assert prepare(tmp_path, model, feeds, workload=Stream({present: "past"})).skipped == ("gelu",)


def test_a_model_that_draws_random_numbers_is_checked_without_data(tmp_path):
    net = Net()
    x = net.input()
    assert prepare(tmp_path, net.model(net.Add(net.Identity(x), net.RandomNormalLike(x))), None).skipped == ()


def test_many_shapes_take_two_sessions(tmp_path, monkeypatch):
    net, runs = Net(), []
    model, run = net.model(net.linear(rows_of(net, range(1, 31)))), Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: runs.append(self) or run(self, feed))
    prepare(tmp_path, model, net.feeds(60))
    assert len(runs) == 2 * 30 and len(set(runs)) == 2


def test_of_very_many_shapes_a_cheap_and_varied_share_is_chosen():
    net = Net()
    net.constant(np.zeros(1 << 22, np.int8))
    lengths = np.random.default_rng(0).permutation(np.arange(1, 601))
    model = ir.serde.deserialize_model(net.model(net.Relu(rows_of(net, lengths))))
    chosen = [len(feed["x"]) for feed in choose_check_feeds(model, net.feeds(600), Workload())]
    assert chosen[0] == lengths[0] and {1, 600} <= set(chosen) and sum(chosen) <= lengths.sum() / 6
    assert all(len({length % modulus for length in chosen}) == modulus for modulus in (7, 32))


def test_data_of_a_fixed_shape_is_not_read_again():
    net = Net()
    model = ir.serde.deserialize_model(net.model(net.Relu(net.input())))
    feeds = iter(net.feeds(5))
    assert len(choose_check_feeds(model, feeds, Workload())) == 1 and len(list(feeds)) == 4


def test_each_value_of_a_flag_is_checked():
    net = Net()
    model = ir.serde.deserialize_model(net.model(net.Where(net.flag(), net.input(), 0.0)))
    assert [bool(feed["flag"]) for feed in choose_check_feeds(model, net.feeds(6), Workload())] == [False, True]


@pytest.mark.parametrize("mask", [0, -1e9, -np.inf, np.nan])
def test_a_sketch_is_small_and_sees_one_wrong_value_among_masks(mask):
    array = Net().random(500, 400)
    array[:, 200:] = mask
    changed = array.copy()
    changed[123, 45] += 3
    before, after = Sketch.of(array).values, Sketch.of(changed).values
    assert before.size < 4096 and 30 < 10 * np.log10(np.square(before).sum() / np.square(before - after).sum()) < 70


def in_a_branch(net, x):
    return net.Ceil(net.branch(net.Less(net.ReduceMin(x), 1e9), lambda: net.Div(x, 7.0), lambda: net.Neg(x)))


ROUNDINGS = {
    "ceil": lambda n, x: n.Ceil(n.Div(x, 7.0)),
    "floor": lambda n, x: n.Floor(n.Neg(n.Div(x, 7.0))),
    "round": lambda n, x: n.Round(n.Div(x, 14.0)),
    "cast": lambda n, x: n.Cast(n.Div(n.Mul(x, 41.0), 41.0), to=7),
    "compare": lambda n, x: n.Cast(n.Greater(n.Div(x, 7.0), 3.0), to=1),
    "mod": lambda n, x: n.Mod(n.Div(x, 7.0), 1.0, fmod=1),
    "range": lambda n, x: n.Range(0.0, n.Div(n.ReduceMax(x, keepdims=0), 7.0), 1.0),
    "resize": lambda n, x: n.Resize(floats([1] * 41), None, n.Div(n.ReduceMax(x), 41.0)),
    "hard-swish": lambda n, x: n.Ceil(n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    "branch": in_a_branch,
    "clipped layer": lambda n, x: n.Ceil(n.Div(n.Clip(n.MatMul(n.Expand(x, [WIDTH]), n.matrix()), 0.0, 21.0), 7.0)),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_division_before_a_rounding_stays(tmp_path, name):
    net = Net()
    model = net.model(ROUNDINGS[name](net, net.input((1,), draw=lambda _, index: [index + 1])))
    proto = rewritten(tmp_path, model, net.feeds(64))
    assert "Div" in {node.op_type for node in ir.serde.deserialize_model(proto).graph.all_nodes()}


def test_rewrites_go_on_before_a_layer_a_shape_or_an_argmax(tmp_path):
    net = Net()
    x = net.Div(net.input((8, WIDTH)), 7.0)
    y = net.Div(net.linear(x), 3.0)
    model = net.model(net.ArgMax(y, axis=1), net.Greater(net.Sigmoid(y), 0.5), net.Shape(x))
    assert "Div" not in ops_of(rewritten(tmp_path, model, net.feeds(2)))


def test_a_stale_shape_that_misleads_the_runtime_in_the_float_model_is_reported(tmp_path, caplog):
    net = Net()
    x = net.Relu(rows_of(net, [4, 6]))
    model = net.model(net.Mul(x, net.Cast(net.Gather(net.Shape(x), [0]), to=1)))
    model.graph.value_info.append(declare(x, shape=(4, WIDTH)))
    result, feed = prepare(tmp_path, model, net.feeds(2)), net.feeds(2)[1]
    for each in (result.model, result.reference):
        assert np.array_equal(*Session(each, 1).run(feed).values(), 6 * np.maximum(feed["x"], 0))
    assert "stale declared shape" in caplog.text
