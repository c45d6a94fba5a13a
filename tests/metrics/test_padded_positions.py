"""Padded positions are left out, whatever the mask is called and whichever value marks them."""

import numpy as np
import onnx
import pytest
from encoders import Encoder
from nets import WIDTH, Net
from scoring import Scored, named, scored
from written import untimed

import qtool


def with_mask_named(name, model, feeds):
    for value in model.graph.input:
        value.name = name if value.name == "mask" else value.name
    for node in model.graph.node:
        node.input[:] = [name if given == "mask" else given for given in node.input]
    return model, [{"ids": feed["ids"], name: feed["mask"]} for feed in feeds]


@pytest.mark.parametrize(
    ("name", "masking", "dtype"),
    [("keep", "additive", np.int64), ("mask", "inverted", bool), ("padding_mask", "infinite", bool)],
)
def test_skipped_padding_is_no_error(tmp_path, name, masking, dtype):
    net = Encoder(masking, dtype=dtype)
    model, feeds = with_mask_named(name, net.model(net.hidden(1)), net.feeds(8))
    onnx.save(model, tmp_path / "float.onnx")
    with untimed():
        result = qtool.quantize(
            tmp_path / "float.onnx", tmp_path / "int8.onnx", data=feeds, config="dynamic", skip_padding=True, threads=1
        )
    assert any("NonZero" in node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node)
    assert 25 < result.outputs[0].sqnr_db < 70


@pytest.mark.parametrize("masking", ["additive", "inverted"])
def test_each_real_token_is_an_answer_wherever_the_padding_is(masking):
    net, real = Encoder(masking, dtype=bool), np.array([[0, 0, 1, 1, 1], [0, 1, 1, 0, 1]], bool)
    found = Scored(net.model(named(net, net.linear(net.hidden(1), fan_out=3), "logits")), [net.feed(real)])
    output = found.headline(lambda y: np.where(real[..., None], y, -y))
    assert (output.answers, output.agreement, output.sqnr_db) == (6, 100, 200)


def test_a_span_is_one_answer_among_the_real_tokens():
    net, real = Encoder(), np.arange(6) < [[3], [6]]
    ends = net.Split(net.linear(net.hidden(1), fan_out=2), [1, 1], axis=2, outputs=2)
    outputs = [
        named(net, net.Squeeze(x, [2]), name) for x, name in zip(ends, ("start_logits", "end_logits"), strict=True)
    ]
    verdict = Scored(net.model(*outputs), [net.feed(real)]).assess(lambda *ys: tuple(np.where(real, y, 50) for y in ys))
    assert [(output.answers, output.agreement) for output in verdict.outputs] == [(2, 100)] * 2


@pytest.mark.parametrize("head", ["classify", "mean_pool"])
def test_classes_and_features_are_no_tokens_though_they_are_as_many(head):
    net = Encoder()
    real = np.arange(4 if head == "classify" else WIDTH) < [[2], [3]]
    found = Scored(net.model(named(net, getattr(net, head)(net.hidden(1)), "logits")), [net.feed(real)])
    assert found.headline(lambda y: np.where(real, y, 50)).agreement == 0


@pytest.mark.parametrize(
    ("name", "ids", "counts"), [("mask", "ids", 4), ("attention_mask", "ids", 2), ("attention_mask", "decoder_ids", 4)]
)
def test_without_an_attention_only_the_usual_names_mark_padding(name, ids, counts):
    net = Net()
    net.input((1, 4), name, dtype=np.int64, draw=lambda *_: [[1, 1, 0, 0]])
    net.input((1, 4), ids, dtype=np.int64, draw=lambda *_: [[0, 1, 2, 3]])
    y = net.Softmax(net.linear(net.Gather(net.random(4, WIDTH), ids)))
    assert scored(net, y, count=1).headline().answers == counts
