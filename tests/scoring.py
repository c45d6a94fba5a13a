"""A model's scorecard on a few feeds, and its verdict on outputs that a test has altered."""

from dataclasses import replace

import onnx_ir as ir

from qtool.api.settings import load_config
from qtool.metrics.assessment import assess
from qtool.metrics.metric import Call
from qtool.metrics.reference import Reference
from qtool.metrics.scorecard import Scorecard, take_clues

DEFAULT = load_config("default")


class Scored:
    """`settings` are fields of the config."""

    def __init__(self, model, feeds, state=None, **settings):
        reference = Reference(ir.serde.deserialize_model(model), 1, skip_padding=settings.get("skip_padding", False))
        self.names = [output.name for output in model.graph.output]
        self.calls = [Call(feed, reference.run(feed)) for feed in feeds]
        self.reference = reference
        clues = take_clues(iter(self.calls), lambda call: call.outputs)
        self.card = Scorecard(reference, clues, state or {}, replace(DEFAULT, **settings))
        self.readings = {name: reading for reading in self.card.readings[::-1] for name in reading.metric.outputs}
        self.kinds = [self.readings[name].metric.kind for name in self.names]

    def assess(self, alter=lambda *outputs: outputs):
        """`alter` takes a copy of each output, and returns the other model's: a tuple, or one array."""
        kept, tallies = [self.card.keep(call) for call in self.calls], []
        self.card.fit(kept)
        for call, wanted in zip(self.calls, kept, strict=True):
            got = alter(*(call.outputs[name].copy() for name in self.names))
            got = dict(zip(self.names, got if isinstance(got, tuple) else (got,), strict=True))
            tallies.append(self.card.compare(wanted, got))
        return assess(self.card, tallies)

    def headline(self, alter=lambda *outputs: outputs):
        return self.assess(alter).outputs[0]


def scored(net, *outputs, count=6, **settings):
    return Scored(net.model(*outputs), net.feeds(count), **settings)


def named(net, value, name):
    return net.Identity(value, outputs=[name])
