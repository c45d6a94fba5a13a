"""Preparing a float model, and seeing that it still computes the same."""

import onnx
from nets import open_session
from written import sqnr

from qtool.graph.load import load_model
from qtool.graph.save import serialize
from qtool.passes import pipeline


def prepare(tmp_path, model, feeds, skip=(), **options):
    onnx.save(model, tmp_path / "model.onnx")
    return pipeline.prepare(load_model(tmp_path / "model.onnx"), feeds, skip, threads=1, **options)


def rewritten(tmp_path, model, feeds):
    """The model after all rewrites. They see only the first feed, and must be right on every one."""
    result = prepare(tmp_path, model, feeds[:1])
    assert result.skipped == ()
    proto = serialize(result.folded)
    before, after = open_session(model), open_session(proto)
    for feed in feeds:
        for wanted, got in zip(before.run(None, feed), after.run(None, feed), strict=True):
            assert wanted.shape == got.shape and sqnr([wanted], [got]) > 90
    return proto


def ops_of(proto):
    return [node.op_type for node in proto.graph.node]
