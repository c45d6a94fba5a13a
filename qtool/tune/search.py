from __future__ import annotations

from dataclasses import dataclass

from qtool.graph.trace import trace_shapes
from qtool.graph.work import Sizes
from qtool.numerics.fidelity import decibels
from qtool.tune.evidence import Evidence
from qtool.tune.judge import Judge
from qtool.tune.workbench import Workbench


@dataclass
class Outcome:
    choices: object
    plan: object
    model: object
    sizes: object
    sqnr_db: dict
    judged_on: int
    passed: bool = True
    at_fault: tuple = ()
    notes: tuple = ()


def search(model, facts, choices, settings, calibration, timed, threads):
    bench = Workbench(model, Evidence(model, facts, calibration.tensors, calibration.samples[:16], threads))
    plan = bench.plan(choices)
    built = bench.build(plan)
    feeds = calibration.judging_feeds
    noise = Judge(model, feeds, calibration.state, threads).noise(built)
    return Outcome(
        choices,
        plan,
        built,
        Sizes(trace_shapes(model, list(feeds[:1]), threads)),
        {k: decibels(v) for k, v in noise.items()},
        len(feeds),
    )
