"""On random graphs and configs, the result is valid, runs, is close to float and keeps the plan's promises."""

import os

import pytest
from random_nets import RandomNet
from written import quantized

SEEDS = int(os.environ.get("QTOOL_TEST_SEEDS", "150"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(seed):
    case = RandomNet(seed)
    result = quantized(case.net, *case.outputs, config=case.config())
    assert result.broken_promises() == {}
    assert result.sqnr > 18
