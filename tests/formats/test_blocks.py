"""Weights in 6 bits, or in blocks of 4 or 8: products, tables, and the head that shares a table's codes."""

import numpy as np
import pytest
from decoders import Sizes, feed_for, llama, merged
from nets import Net
from runtimes import not_on_old
from written import FULL, override, quantize_model, quantized

SIZES = Sizes(vocabulary=2500, head_size=32, hidden=256)
needs_byte_blocks = not_on_old("has no MatMulNBits for 8 bits")
FORMATS = ["blocks4", "six-bit", pytest.param("blocks8", marks=needs_byte_blocks)]


def uneven_product(rows):
    """Outliers in other channels in each row, which only a range for each block leaves out of the others."""
    net = Net()

    def draw(rng, _):
        x = rng.normal(size=(rows, 512))
        x[np.arange(rows), rng.integers(0, 512, rows)] *= 8
        return x

    return net, net.linear(net.input((rows, 512), draw=draw), "it", 512, 512)


@needs_byte_blocks
def test_blocks_of_8_bits_have_less_noise_than_a_range_per_row_and_name_the_release_they_need():
    rows, blocks = (
        quantized(*uneven_product(16), config=FULL + f'[layers]\nformat = "{name}"\n')
        for name in ("per-row", "blocks8")
    )
    assert blocks.kernel("it") == "MatMulNBits" and blocks.sqnr > rows.sqnr + 4
    assert [any("1.23 or later" in note for note in out.summary.notes) for out in (rows, blocks)] == [False, True]


@needs_byte_blocks
@pytest.mark.parametrize(
    ("rows", "goal", "profile", "is_used"),
    [(1, 41, "", True), (1, 20, "", False), (512, 41, "", False), (1, 41, 'skip_formats = ["blocks8"]', False)],
)
def test_the_search_takes_them_only_for_a_goal_and_where_they_are_far_quicker_than_float(rows, goal, profile, is_used):
    config = f'[layers]\nranges = "dynamic"\n[profile]\n{profile}\n'
    out = quantized(*uneven_product(rows), config=config, min_sqnr=goal, target="avx2")
    assert out.summary.passed and bool(out.running_ops["MatMulNBits"]) == is_used


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_six_bits_take_three_quarters_of_the_bytes_and_run_on_the_int8_kernel(transposed, rounding):
    net = Net()
    x = net.input((16, 256))
    y = net.Gemm(x, net.random(*(96, 256)[:: 1 if transposed else -1]), transB=int(transposed), name="it")
    six, eight = (
        quantized(net, y, config=FULL + f'[layers]\nformat = "{name}"\nrounding = "{rounding}"\n')
        for name in ("six-bit", "per-row")
    )
    assert [array.size for array in six.initializers(np.uint8, 9)] == [96 * 256 * 3 // 4]
    assert six.int8("it") and six.running_ops == eight.running_ops and 27 < six.sqnr < eight.sqnr


@pytest.mark.parametrize(("form", "least"), [("blocks4", 20), ("six-bit", 30), ("blocks8", 44)])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 0)])
def test_a_table_in_blocks_is_read_by_indices_of_any_shape(form, least, shape):
    net = Net()
    ids = net.input(shape, "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(-300, 300, shape))
    more = net.input((9,), "more", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 300, 9))
    table = net.constant(net.random(300, 128))
    outputs = net.Gather(table, ids, name="a"), net.Gather(table, more, name="b")
    out = quantized(net, *outputs, config=FULL + override(op="Gather", format=form))
    (codes,) = out.initializers(np.uint8, 9)
    assert codes.size == 300 * 128 * {"blocks4": 4, "six-bit": 6, "blocks8": 8}[form] // 8 and out.sqnr > least


@pytest.mark.parametrize("build", [llama, merged])
@pytest.mark.parametrize("form", FORMATS)
def test_a_head_in_blocks_shares_its_smoothed_and_rotated_codes_with_the_table(build, form):
    model = build(SIZES)
    feeds = [feed_for(model, 24, seed=seed, sizes=SIZES) for seed in range(10)]
    config = FULL + "[prepare]\nskip = []\n"
    config += "".join(override(op=op, format=form) for op in ("Gather", "Gemm", "MatMul"))
    methods = '[layers]\nsmoothing = 0.3\nrotation = true\nrounding = "compensated"\n'
    plain, out = (quantize_model(model, feeds[:8], feeds[8:], config=config + more) for more in ("", methods))
    tables = [array for kind in (np.int8, np.uint8) for array in out.initializers(kind, 2500 * SIZES.width // 2)]
    assert [array.dtype for array in tables] == [np.uint8]
    assert (
        out.summary.outputs[0].kl
        < 2 * plain.summary.outputs[0].kl
        < {"blocks4": 1, "six-bit": 0.2, "blocks8": 0.01}[form]
    )
