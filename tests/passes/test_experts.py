"""Products with stacked weights, in the forms that exporters write, become one product for each expert."""

import numpy as np
import pytest
from nets import Net, open_session
from preparing import ops_of, rewritten

EXPERTS, DEEP, WIDE = 3, 512, 544


def tokens(n, *shape, name="x"):
    def draw(rng, index):
        return rng.standard_normal([(5, 1, 0)[index] if size == "t" else size for size in shape])

    return n.input(shape, name, draw=draw)


def picked(n, *, turned=False, shape=("t", 2), dtype=np.int64):
    def draw(rng, index):
        return rng.integers(-EXPERTS, EXPERTS, [(5, 1, 0)[index] if size == "t" else size for size in shape])

    return n.Gather(stack(n, turned=turned), n.input(shape, "picks", dtype=dtype, draw=draw))


def stack(n, *, turned=False):
    return n.random(EXPERTS, WIDE, DEEP) if turned else n.random(EXPERTS, DEEP, WIDE)


FORMS = {
    "picked": lambda n: n.MatMul(tokens(n, "t", 1, 1, DEEP), picked(n)),
    "picked by int32": lambda n: n.MatMul(tokens(n, "t", 2, 1, DEEP), picked(n, dtype=np.int32)),
    "picked and transposed": lambda n: n.MatMul(
        tokens(n, "t", 1, 1, DEEP), n.Transpose(picked(n, turned=True), perm=[0, 1, 3, 2])
    ),
    "picked on the left": lambda n: n.MatMul(picked(n, turned=True), tokens(n, "t", 1, DEEP, 1)),
    "one for all tokens": lambda n: n.MatMul(tokens(n, 2, "t", DEEP), picked(n, shape=())),
    "picked in an Einsum": lambda n: n.Einsum(tokens(n, "t", DEEP), picked(n, turned=True), equation="td,tkhd->tkh"),
    "picked and summed in an Einsum": lambda n: n.Einsum(tokens(n, "t", 2, DEEP), picked(n), equation="tkd,tkdh->th"),
    "batched on one input": lambda n: n.MatMul(tokens(n, "t", DEEP), stack(n)),
    "batched": lambda n: n.MatMul(tokens(n, EXPERTS, "t", DEEP), stack(n)),
    "batched after a batch": lambda n: n.MatMul(tokens(n, 2, EXPERTS, "t", DEEP), stack(n)[None]),
    "batched on the left": lambda n: n.MatMul(stack(n, turned=True), tokens(n, EXPERTS, DEEP, "t")),
    "batched in an Einsum": lambda n: n.Einsum(tokens(n, "t", EXPERTS, DEEP), stack(n), equation="ted,edh->teh"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_expert_gets_a_product_of_its_own(tmp_path, form):
    net = Net()
    y = FORMS[form](net)
    *feeds, empty = net.feeds(3)
    proto = rewritten(tmp_path, net.model(y), feeds)
    assert open_session(proto).run(None, empty)[0].size == 0  # onnxruntime's own Einsum ends the process on this
    assert sum(op in ("MatMul", "Gemm") for op in ops_of(proto)) == EXPERTS
    assert [list(w.dims) for w in proto.graph.initializer if len(w.dims) > 1 and w.data_type == 1] == [[DEEP, WIDE]] * 3


def test_small_experts_stay_in_one_product(tmp_path):
    net = Net()
    y = net.Einsum(tokens(net, "t", 4, 32), net.random(4, 48, 32), equation="ted,ehd->teh")
    proto = rewritten(tmp_path, net.model(y), net.feeds(2))
    assert ops_of(proto) == ["Transpose", "MatMul", "Transpose"]
