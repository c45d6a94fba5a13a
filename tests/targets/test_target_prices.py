"""The cost model, and the files that hold its prices."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from nets import Net

from qtool.config.read import target_names
from qtool.errors import InputError
from qtool.ops.sizes import Sizes
from qtool.runtime.trace import trace_shapes
from qtool.targets.costs import node_costs
from qtool.targets.kernels import KERNELS, LayerShape, kernel_terms
from qtool.targets.measure import fit_prices
from qtool.targets.survey import layer_shapes
from qtool.targets.target import load_target


def product(rows, inputs=576, outputs=1536):
    return LayerShape("matrix", rows, inputs, outputs, rows * inputs)


def speedup(name, shape, format_name="int8"):
    target = load_target(name)
    return target.layer_time(shape, "float") / target.layer_time(shape, format_name)


@pytest.mark.parametrize("name", target_names())
def test_a_class_is_known_by_the_speedup_that_its_prices_give(name):
    assert speedup(name, product(512, 1024, 1024)) == pytest.approx(load_target(name).int8_speedup, rel=0.12)


@pytest.mark.parametrize("format_name", ["dynamic", "blocks4", "blocks8"])
def test_slow_int8_pays_only_where_memory_is_the_limit(format_name):
    assert speedup("avx2-slow", product(1), format_name) > 2 > 1.2 > speedup("avx2-slow", product(128), format_name)


@pytest.mark.parametrize("name", ["vnni-amd", "vnni-intel", "avx512", "avx2", "avx2-slow", "avx-vnni", "amx"])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 8), (2, 2), (3, 6)])
def test_narrow_groups_are_slower_in_int8(name, inputs, outputs):
    assert speedup(name, LayerShape("conv", 784, inputs, outputs, 784 * 32 * inputs, 1, 32, 9, True)) < 0.8


@pytest.mark.parametrize("name", ["vnni-amd", "vnni-intel", "avx2"])
def test_depthwise_is_not_dense(name):
    dense = LayerShape("conv", 784, 64, 64, 784 * 64, taps=9, planar=True)
    assert speedup(name, dense) > 1.7 and speedup(name, dense._replace(inputs=1, outputs=1, groups=64)) < 1


def test_a_format_has_its_own_prices_or_else_those_of_int8(tmp_path):
    (path := tmp_path / "own.toml").write_text('extends = "avx2"\n[kernels.product.novel]\nmultiply_add = 2\n')
    target, shape = load_target(str(path)), product(3, 10, 10)
    assert target.name == "own" and target.layer_time(shape, "novel") == target.node + 600
    assert target.layer_time(shape, "unheard-of") == load_target("avx2").layer_time(shape, "int8")


@pytest.mark.parametrize("rows", [(65, 1, 1, 1), (1, 1, 1, 65)])
def test_weights_are_read_once_a_call_whatever_its_rows(rows):
    net = Net()
    model = ir.from_proto(net.model(net.MatMul(net.input(("rows", 64)), net.matrix(64, 32))))
    sizes = Sizes(trace_shapes(model, [{"x": net.random(count, 64)} for count in rows], 1))
    target = load_target("avx2")
    mean = np.mean([target.layer_time(product(count, 64, 32), "float") for count in rows])
    assert node_costs(target, model.graph[0], None, sizes)[0] == pytest.approx(mean)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("block", [8, 16])
def test_the_survey_has_more_shapes_for_each_kernel_than_it_has_prices(block, int8):
    found = [kernel_terms(shape, block, int8=int8) for shape in layer_shapes()]
    for kernel in KERNELS:
        own = [terms for name, terms in found if name == kernel]
        assert len(own) > len(own[0]), kernel


def test_a_fit_finds_the_prices_and_leaves_out_the_terms_that_cost_nothing():
    samples = [kernel_terms(shape, 8, int8=False)[1] for shape in layer_shapes() if shape.kind == "matrix"]
    timed = [(terms, 900 + 0.02 * terms["multiply_add"] + 0.1 * terms["weight"]) for terms in samples]
    assert fit_prices(timed) == {"call": 900, "multiply_add": 0.02, "weight": 0.1}
    assert min(fit_prices([(terms, time - 0.5 * terms["read"]) for terms, time in timed]).values()) > 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("node = = 1", "not valid TOML"),
        ("", "missing required field"),
        ("version = 2", "upgrade qtool"),
        ('extends = "avx3"', "did you mean 'avx2'"),
        ("extends = [1]", "no CPU class"),
        ('extends = "avx2"\nnodes = 1', "unknown field `nodes`"),
        ('extends = "avx2"\nchannel_block = 0', "channel_block"),
        ('extends = "avx2"\nkernels.product.int8.speed = 1', "speed"),
        *((f'extends = "avx2"\npasses.quantize = {price}', "passes.quantize") for price in (-1, math.nan, math.inf)),
        (load_target("avx2").to_toml().replace("stem.float", "stem.other"), "[kernels.stem.float] is missing"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_bad_price_file_is_refused(tmp_path, text, words):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        load_target(str(path))
    assert words in str(raised.value) and "bad.toml" in str(raised.value)
