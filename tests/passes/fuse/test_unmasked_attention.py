"""An attention without a mask becomes one kernel, and a classifier's last one serves a single query."""

import numpy as np
import pytest
from encoders import HEADS, Encoder
from nets import WIDTH
from preparing import ops_of, prepare, rewritten
from written import quantize_model

from qtool.runtime.trace import trace_shapes

FUSED = "MultiHeadAttention"


def feeds_of(net):
    return [net.feed(np.ones(shape)) for shape in ((2, 5), (1, 1), (3, 40))]


def guarded(net, scores):
    return net.Where(net.IsNaN(weights := net.Softmax(scores)), 0.0, weights)


def constant_mask(net, scores, shown):
    return net.Softmax(net.Add(scores, net.Where(net.Expand(np.array(shown), net.Shape(scores)), 0.0, -1.0)))


@pytest.mark.parametrize(
    ("weigh", "fused"),
    [
        (lambda net, scores: net.Softmax(scores), 2),
        (lambda net, scores: net.Softmax(net.Div(scores, 3.0)), 2),
        (guarded, 2),
        (lambda net, scores: constant_mask(net, scores, True), 2),
        (lambda net, scores: constant_mask(net, scores, [[[True]], [[False]]]), 0),
        (lambda net, scores: net.Softmax(scores, axis=2), 0),
        (lambda net, scores: net.Softmax(net.Tanh(scores)), 0),
        (Encoder._mask_additive, 0),
    ],
)
def test_only_a_plain_softmax_over_the_keys_is_fused(tmp_path, weigh, fused):
    net = Encoder("none")
    net._mask_none = lambda scores: weigh(net, scores)
    ops = ops_of(rewritten(tmp_path, net.model(net.hidden()), feeds_of(net)))
    assert (ops.count(FUSED), ops.count("Softmax")) == (fused, 2 - fused)


def test_weights_that_are_given_out_are_not_computed_twice(tmp_path):
    net, weights = Encoder("none"), []
    net._mask_none = lambda scores: weights.append(net.Softmax(scores)) or weights[-1]
    ops = ops_of(rewritten(tmp_path, net.model(net.hidden(), weights[0]), feeds_of(net)))
    assert (ops.count(FUSED), ops.count("Softmax")) == (1, 1)


def test_heads_that_are_not_merged_token_by_token_stay(tmp_path):
    net = Encoder("none")
    heads = net.Transpose(net.Reshape(net.hidden(0), [0, 0, HEADS, -1]), perm=[0, 2, 1, 3])
    mixed = net.MatMul(net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2]))), heads)
    assert FUSED not in ops_of(rewritten(tmp_path, net.model(net.Reshape(mixed, [0, -1, WIDTH])), feeds_of(net)))


@pytest.mark.parametrize("token", [0, -1])
def test_a_classifiers_last_attention_takes_one_query_and_all_keys(tmp_path, token):
    net = Encoder("none")
    model = net.model(net.classify(net.hidden(pre_norm=True), token))
    rewritten(tmp_path, model, feeds := feeds_of(net))
    prepared = prepare(tmp_path, model, feeds).folded
    shapes = trace_shapes(prepared, feeds[-1:], 1)
    lengths = [[shapes[v.name][0][1] for v in node.inputs] for node in prepared.graph if node.op_type == FUSED]
    assert lengths == [[40, 40, 40], [1, 40, 40]]


@pytest.mark.parametrize(
    ("config", "fused"),
    [("default", 2), ("full", 0), ("portable", 0), ('extends = "portable"\n[prepare]\nskip = []\n', 0)],
)
def test_presets_and_patterns(config, fused):
    net = Encoder("none")
    model = net.model(net.hidden())
    written = quantize_model(model, net.feeds(12), net.feeds(4, 1), config=config, exclude="attention0_scores")
    assert written.written_ops[FUSED] == fused and written.sqnr > 20
