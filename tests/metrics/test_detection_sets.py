"""A detector's rows are matched as a set, however they are laid out."""

import numpy as np
import pytest
from detectors import OBJECTS, ROWS, dense_rows, queries, scene
from nets import Net, floats
from onnx import TensorProto
from scoring import scored


def best_rows(net, side=1.0):
    x = net.input((1, ROWS, 6), draw=lambda rng, _: scene(rng, side=side))
    _, places = net.TopK(net.Gather(x, np.int64(4), axis=2), [8], outputs=2)
    return net.Gather(x, net.Squeeze(places, [0]), axis=1)


def suppressed(net, objects, cutoff=0.3):
    x = net.input((1, ROWS, 6), draw=lambda rng, index: scene(rng, objects(index)))
    scores = net.Transpose(net.Gather(x, [4], axis=2), perm=[0, 2, 1])
    kept = net.NonMaxSuppression(net.Gather(x, [0, 1, 2, 3], axis=2), scores, [99], floats([0.5]), floats([cutoff]))
    return net.Gather(net.Squeeze(x, [0]), net.Gather(kept, np.int64(2), axis=1))


@pytest.mark.parametrize("side", [1.0, 640.0])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (5, 4, 0, 1, 2, 3), (0, 1, 2, 3, 5, 4), (4, 0, 1, 2, 3)])
def test_one_table(order, side):
    net = Net()
    found = scored(net, net.Gather(best_rows(net, side), list(order), axis=2))

    def first_row(column, change):
        def alter(y):
            y[0, 0, order.index(column)] += change
            return y

        return found.headline(alter).agreement

    shuffled = found.headline(lambda y: y[:, ::-1])
    assert (shuffled.kind, shuffled.answers, shuffled.agreement, shuffled.sqnr_db) == ("detections", 24, 100, 200)
    assert first_row(4, -0.05) == first_row(0, side / 1000) == 100
    assert first_row(4, -0.49) < 80 and first_row(0, -side / 10) < 80
    assert 5 not in order or first_row(5, 1) < 80


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize("varying", [False, True])
def test_several_outputs_are_read_together(order, varying):
    net = Net()
    rows = suppressed(net, lambda _: OBJECTS) if varying else best_rows(net)
    boxes, scores, classes = (net.Gather(rows, at, axis=-1) for at in ([0, 1, 2, 3], np.int64(4), np.int64(5)))
    outputs = boxes, scores, net.Cast(classes, to=TensorProto.INT64)
    found = scored(net, *(outputs[index] for index in order))
    (output,) = found.assess(lambda *ys: tuple(np.flip(y, 0 if varying else 1) for y in ys)).outputs
    assert found.kinds == ["detections"] * 3 and (output.name, output.answers, output.agreement) == (boxes, 24, 100)


def test_the_first_images_may_show_nothing():
    net = Net()
    found = scored(net, suppressed(net, lambda index: index % 4 if index > 8 else 0), count=16)
    assert (found.kinds, found.headline().answers) == (["detections"], 12)
    assert found.headline(lambda y: y[1:]).agreement == 50
    invented = floats([[2, 2, 3, 3, 0.9, 1]])
    assert found.headline(lambda y: np.vstack([y, invented])).agreement == pytest.approx(100 * 12 / 28)


def test_a_row_may_slip_under_the_cutoff_that_the_model_has():
    net = Net()
    found = scored(net, suppressed(net, lambda _: OBJECTS, cutoff=0.6))
    assert found.headline(lambda y: y[y[:, 4] > 0.68]).agreement == 100
    assert found.headline(lambda y: y[y[:, 4] > 0.8]).agreement < 90


def test_lost_objects_are_noise():
    net = Net()
    found = scored(net, suppressed(net, lambda _: OBJECTS), min_sqnr=20)
    assert found.assess().passed and not any(found.assess(lambda y, n=n: y[:n]).passed for n in (0, 3))


def test_a_detector_that_never_finds_anything_is_not_judged():
    net = Net()
    y = suppressed(net, lambda _: 0)
    assert scored(net, y).assess().unjudged == (y,)


def test_outputs_without_a_selection_can_be_stated():
    net = Net()
    x = net.input((1, ROWS, 6), draw=lambda rng, _: scene(rng))
    outputs = net.Gather(x, np.int64(4), axis=2), net.Gather(x, [0, 1, 2, 3], axis=2)
    assert scored(net, *outputs).kinds == ["signal"] * 2
    assert scored(net, *outputs, output_kinds=dict.fromkeys(outputs, "detections")).headline().answers == 24


HEADS = {
    "softmax queries": queries,
    "sigmoid queries": lambda net: queries(net, no_object=False),
    "joined": lambda net: [dense_rows(net)],
    "objectness": lambda net: [dense_rows(net, objectness=True)],
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("stated", [False, True])
def test_a_head_without_a_selection_is_read_as_objects(head, stated):
    net = Net()
    outputs = HEADS[head](net)
    found = scored(net, *outputs, output_kinds={outputs[0]: "detections"} if stated else {})
    verdict = found.assess(lambda *ys: tuple(np.flip(y, int(np.argmax(y.shape))) for y in ys))
    output = verdict.outputs[0]
    assert (output.kind, output.answers, output.agreement) == ("detections", 6 * OBJECTS, 100)
    # Only the user's word says that the order of the rows does not matter.
    assert verdict.passed == bool(output.left_out) == stated


def test_a_count_that_is_wrong_loses_the_objects():
    net = Net()
    rows = suppressed(net, lambda index: 1 + index % 4)
    count = net.Cast(net.ReduceSum(net.Sign(net.Gather(rows, np.int64(4), axis=1))), to=TensorProto.INT64)
    found = scored(net, rows, count)
    assert found.assess(lambda y, n: (y[::-1], n)).passed and not found.assess(lambda y, n: (y, n - 1)).passed


def test_low_scores_are_objects_if_there_are_no_others():
    net = Net()
    found = scored(net, net.Mul(best_rows(net), floats([1, 1, 1, 1, 0.1, 1])))
    assert found.headline().answers >= 24 and not found.assess(lambda y: y * floats([-1, 1, 1, 1, 1, 1])).passed
