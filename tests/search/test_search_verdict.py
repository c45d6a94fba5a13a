"""The feeds for statistics, for steering and for the verdict are apart, or the result says that they are not."""

from collections import Counter
from unittest import mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import Net
from test_search_fidelity import ROWS, chain, linear
from written import quantize_model

from qtool.calibration.reservoir import content_rank
from qtool.calibration.statistics import TensorStatistics
from qtool.cli import main
from qtool.search.judge import Judge


def by_role(feeds):
    """The feeds of lowest rank are held out, and the first half of those steer."""
    ranked, fifth = sorted(feeds, key=content_rank), len(feeds) // 5
    return ranked[2 * fifth :], ranked[:fifth], ranked[fifth : 2 * fifth]


def test_each_feed_has_one_role_and_the_verdicts_are_compared_once():
    net = Net()
    model, feeds = net.model(chain(net)), net.feeds(30)
    observed, compared, add, tally = set(), Counter(), TensorStatistics.add, Judge.tally

    def observing(self, array, *axes):
        observed.add(array.tobytes())
        add(self, array, *axes)

    def comparing(self, run, *which):
        return tally(self, lambda feed: compared.update([feed["x"].tobytes()]) or run(feed), *which)

    with mock.patch.object(TensorStatistics, "add", observing), mock.patch.object(Judge, "tally", comparing):
        out = quantize_model(model, feeds, feeds[:1], config="default")
    statistics, steering, verdict = ({feed["x"].tobytes() for feed in role} for role in by_role(feeds))
    assert (out.summary.verdict, out.summary.judged_on, out.summary.passed) == ("independent", len(verdict), True)
    assert observed & (statistics | steering | verdict) == statistics
    assert set(compared) == steering | verdict
    assert all(compared[feed] == 1 for feed in verdict) and all(compared[feed] > 2 for feed in steering)


def test_a_goal_that_fails_only_on_the_verdicts_feeds_is_reached_and_the_result_says_how():
    net = Net()
    model, feeds = net.model(linear(net, net.input(ROWS), "layer")), net.feeds(30)
    # An outlier that no range covers, drawn again until its rank puts it among the verdict's feeds.
    candidates = ([*feeds[:-1], {"x": 30 * feed["x"]}] for feed in net.feeds(100, seed=1))
    data = next(data for data in candidates if any(feed is data[-1] for feed in by_role(data)[2]))
    config = '[layers]\nranges = "static"\nper_row = false\n'
    usual, out = (quantize_model(model, given, [data[-1]], config=config) for given in (feeds, data))
    assert usual.summary.verdict == "independent" and usual.decisions["layer"].int8 and usual.sqnr < 10
    assert out.summary.verdict == "reused" and out.summary.passed and out.sqnr > 20


@pytest.mark.parametrize(
    ("count", "config", "flatters"),
    [(19, "default", True), (20, "default", False), (19, "full", False), (1, "full", True)],
)
def test_the_summary_says_when_there_are_too_few_feeds_to_keep_apart(tmp_path, count, config, flatters):
    net = Net()
    onnx.save(net.model(linear(net, net.input(ROWS))), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", np.stack([feed["x"] for feed in net.feeds(count)]))
    arguments = ["quantize", tmp_path / "model.onnx", "--data", tmp_path / "data.npy", "-o", tmp_path / "out.onnx"]
    run = CliRunner().invoke(main, [*map(str, arguments), "--config", config])
    assert run.exit_code == 0 and ("there are too few" in run.stdout) == flatters


def test_a_first_trial_far_from_the_goals_does_not_set_the_units_of_the_later_ones():
    net = Net()
    model, feeds = net.model(chain(net, weak=None)), net.feeds(30)
    distance, factors = Judge.distance, iter([300])

    def first_is_far(self, *tallies):
        found, factor = distance(self, *tallies), next(factors, 1)
        return found._replace(excess=factor * found.excess, upper=factor * found.upper)

    usual = quantize_model(model, feeds, feeds[:1], config="default").summary
    with mock.patch.object(Judge, "distance", first_is_far):
        found = quantize_model(model, feeds, feeds[:1], config="default").summary
    assert found.passed and found.int8_layers == usual.int8_layers > 0
