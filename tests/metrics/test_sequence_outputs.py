"""Outputs that are sequences of tensors."""

import numpy as np
import pytest
from nets import ROWS, Net
from onnx import TensorProto, helper
from scoring import Scored


def sequence_model(net, tensor, name, element, *lengths, **attributes):
    model = net.model(tensor)
    net.SplitToSequence(tensor, *lengths, outputs=[name], **attributes)
    model.graph.node.append(net.nodes[-1])
    model.graph.initializer.extend(net.constants[len(model.graph.initializer) :])
    model.graph.output[0].CopyFrom(helper.make_tensor_sequence_value_info(name, element, None))
    return model


@pytest.mark.parametrize("lengths", [[8, 8], [4, 12]])
@pytest.mark.parametrize("name", ["y", "logits", "mask"])
def test_a_sequence_of_scores_is_judged_under_any_name(name, lengths):
    net = Net()
    found = Scored(
        sequence_model(net, net.linear(net.input(ROWS)), name, TensorProto.FLOAT, lengths, axis=1), net.feeds(4)
    )
    assert found.assess().passed
    assert found.headline(lambda parts: [1.1 * part for part in parts]).sqnr_db == pytest.approx(20, abs=0.2)


@pytest.mark.parametrize("element", [TensorProto.INT64, TensorProto.STRING])
def test_labels_stay_labels_when_a_feed_has_none(element):
    net = Net()
    x = net.input((3,), dtype=np.int64, draw=lambda _, index: [index, 2 * index, 3 * index])
    labels = net.Cast(net.Compress(x, net.Greater(x, [0]), axis=0), to=element)
    found = Scored(sequence_model(net, labels, "y", element), net.feeds(4))
    spare = found.calls[1].outputs["y"][:1]
    assert found.kinds == ["classes"] and found.headline().agreement == 100
    assert found.headline(lambda items: items or spare).agreement == pytest.approx(90)
