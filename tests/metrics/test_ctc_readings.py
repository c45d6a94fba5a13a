"""A recognizer is judged by what is left once repeats and blanks are dropped."""

import numpy as np
import pytest
from nets import Net, floats
from scoring import scored

CLASSES = 10


def recognizer(batch, layout=(0, 1, 2), blank=0, head="Identity"):
    """Each line has three symbols of two frames each, in twelve frames."""

    def draw(rng, _):
        frames = np.full((batch, 12), blank)
        frames[:, [1, 2, 5, 6, 9, 10]] = rng.integers(1, CLASSES - 1, (batch, 3)).repeat(2, axis=1)
        return (8 * np.eye(CLASSES)[frames] + rng.random((batch, 12, CLASSES))).reshape(batch, -1)

    net = Net()
    x = net.Reshape(net.input((batch, 12 * CLASSES), draw=draw), [batch, 12, CLASSES])
    return scored(net, net.Transpose(net.node(head, net.MatMul(x, floats(np.eye(CLASSES)))), perm=layout))


def with_frames(frames, symbol, layout=(0, 1, 2)):
    def alter(y):
        y.transpose(np.argsort(layout))[:, frames, symbol] = 20
        return y

    return alter


@pytest.mark.parametrize("blank", [0, CLASSES - 1])
@pytest.mark.parametrize("layout", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("batch", [1, 3, 20])
def test_only_a_changed_reading_counts(batch, layout, blank):
    found = recognizer(batch, layout, blank)
    shorter, lost = (found.headline(with_frames(frames, blank, layout)) for frames in ([1], [1, 2]))
    assert (shorter.kind, shorter.answers, shorter.agreement) == ("ctc", 6 * 3 * batch, 100)
    assert lost.agreement == pytest.approx(200 / 3)


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
def test_classes_may_stand_before_the_frames(head):
    output = recognizer(2, (0, 2, 1), head=head).headline()
    assert (output.kind, output.answers) == ("ctc", 36)


def test_nan_reads_as_nothing():
    assert recognizer(2).headline(lambda y: y * np.nan).agreement == 0


def test_a_regression_over_time_is_no_recognizer():
    net = Net()
    y = net.Add(net.linear(net.input((2, 30, 16))), floats([1.5] + [0] * 15))
    assert scored(net, y).kinds == ["signal"]
