"""One model with its statistics, from which any set of choices can be planned and built."""

from __future__ import annotations

import onnx_ir as ir

from qtool.config.schema import Choices
from qtool.rewrite.model import rewrite
from qtool.rules.plan import Plan
from qtool.rules.planner import make_plan
from qtool.tune.evidence import Evidence
from qtool.tune.parameters import Resolver


class Workbench:
    def __init__(self, model: ir.Model, evidence: Evidence) -> None:
        self.model, self.evidence, self.facts = model, evidence, evidence.facts
        self._resolver = Resolver(evidence)

    def plan(self, choices: Choices) -> Plan:
        return make_plan(self.facts, choices, self.evidence.spans)

    def build(self, plan: Plan) -> ir.Model:
        return rewrite(self.model, plan, self._resolver.resolve(plan))
