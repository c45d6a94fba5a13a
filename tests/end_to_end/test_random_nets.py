"""On random graphs and configs, the result is valid, runs, is close to float and keeps the plan's promises."""

import os

import pytest
from random_nets import RandomNet
from written import FULL, quantized

SEEDS = int(os.environ.get("QTOOL_TEST_SEEDS", "150"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(seed):
    case = RandomNet(seed)
    result = quantized(case.net, *case.outputs, config=case.config())
    assert result.broken_promises() == {}
    assert result.sqnr > 18


def test_the_search_mends_a_graph_that_the_rule_table_alone_cannot_serve():
    """A Loop spreads a tensor over a range of 90, and a Clip then keeps 2.5 of that: seven codes."""
    case = RandomNet(2371)
    assert quantized(case.net, *case.outputs).sqnr < 18
    assert quantized(case.net, *case.outputs, config=FULL + "[search]\nfidelity = true\n", min_sqnr=20).sqnr > 20
