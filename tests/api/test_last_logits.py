"""`--last-logits`, on decoders in each form that exporters give them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from decoders import Sizes, feed_for, genai, gpt2, llama, merged
from nets import ROWS, Net, open_session
from written import sqnr, untimed

import qtool
from qtool.runtime.trace import trace_shapes

SIZES = Sizes(vocabulary=2500, layers=1, head_size=32, hidden=256)


def texts(model):
    return [feed_for(model, 16, seed=seed, sizes=SIZES) for seed in range(6)]


def written(tmp_path, model, feeds, name="last.onnx", **options):
    onnx.save(model, tmp_path / "float.onnx")
    with untimed():
        options = {"data": feeds, "last_logits": True, "threads": 1, "effort": "quick"} | options
        return qtool.quantize(tmp_path / "float.onnx", tmp_path / name, **options)


def rows_of_products(path, feed, ops=("MatMul", "Gemm")):
    model = ir.load(path)
    shapes = trace_shapes(model, [feed], 1)
    products = (node for node in model.graph.all_nodes() if node.op_type.startswith(ops))
    products = (node for node in products if node.inputs[0].const_value is None)  # not those that unpack weights
    return [shapes[name][0][-2] for node in products if (name := node.outputs[0].name) in shapes]


@pytest.mark.parametrize(
    ("build", "config", "short"),
    [(llama, "default", 5), (llama, "full", 5), (gpt2, "dynamic", 4), (merged, "default", 4), (genai, "int4", 5)],
)
def test_only_the_last_row_is_computed(tmp_path, caplog, build, config, short):
    model = build(SIZES)
    written(tmp_path, model, texts(model), config=config)
    assert "last row" not in caplog.text
    before, after = open_session(model), open_session(tmp_path / "last.onnx")
    assert after.get_outputs()[0].shape[1:] == [1, SIZES.vocabulary]
    for new, past, batch in [(9, 0, 2), (1, 7, 2)]:
        feed = feed_for(model, new, past, batch, seed=50, sizes=SIZES)
        (logits, *caches), (last, *kept) = before.run(None, feed), after.run(None, feed)
        assert last.shape == (batch, 1, SIZES.vocabulary) and sqnr([logits[:, -1:]], [last]) > 12
        assert [cache.shape for cache in caches] == [cache.shape for cache in kept]
    assert rows_of_products(tmp_path / "last.onnx", feed_for(model, 9, sizes=SIZES)).count(1) == short


@pytest.mark.parametrize("tied", ["copy", None])
def test_the_slice_moves_up_through_rotations(tmp_path, caplog, tied):
    model, config = llama(SIZES, tied=tied), tmp_path / "rotated.toml"
    config.write_text('extends = "dynamic"\n[layers]\nrotation = true\n')
    written(tmp_path, model, texts(model), config=config)
    rows = rows_of_products(tmp_path / "last.onnx", feed_for(model, 9, sizes=SIZES), "MatMulInteger")
    assert "last row" not in caplog.text and set(rows[-5:]) == {1}


def test_the_search_judges_every_position_and_inspect_the_last(tmp_path):
    model = llama(SIZES)
    full = written(tmp_path, model, texts(model), "all.onnx", last_logits=False)
    last = written(tmp_path, model, texts(model), save_config=tmp_path / "saved.toml")
    assert last.outputs == full.outputs and last.int8_percent == full.int8_percent
    written(tmp_path, model, texts(model), "again.onnx", last_logits=False, config=tmp_path / "saved.toml")
    assert open_session(tmp_path / "again.onnx").get_outputs()[0].shape[1] == 1

    padded = feed_for(model, 16, batch=2, sizes=SIZES)
    padded["attention_mask"][0, :5] = 0
    with untimed():
        options = {"reference": tmp_path / "float.onnx", "data": [*texts(model), padded], "threads": 1}
        report = qtool.inspect(tmp_path / "last.onnx", max_kl=0.05, **options)
    logits = report.outputs[0]
    assert report.last_logits == "logits" and report.passed and logits.kind == "tokens" and logits.kl > 0
    assert qtool.inspect(tmp_path / "all.onnx").last_logits is None


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    net = Net()
    with pytest.raises(qtool.InputError, match=r"--last-logits.*not a decoder"):
        written(tmp_path, net.model(net.linear(net.input(ROWS))), net.feeds(4))


@pytest.mark.parametrize("mixing", [lambda n, y: n.Softmax(y, axis=1), lambda n, y: n.CumSum(y, np.int64(1))])
def test_a_head_whose_positions_are_mixed_is_refused(tmp_path, mixing):
    net = Net()
    ids = net.input((2, 5), "input_ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 50, (2, 5)))
    y = net.Neg(mixing(net, net.linear(net.Gather(net.random(50, 16), ids))), outputs=["logits"])
    with pytest.raises(qtool.InputError, match="would save nothing"):
        written(tmp_path, net.model(y), net.feeds(4))
