"""One model with its statistics, from which any set of choices can be planned and built."""

from __future__ import annotations

import onnx_ir as ir

from qtool.config.schema import Choices
from qtool.parameters.activations import ActivationData
from qtool.parameters.solver import ParameterSolver
from qtool.plan.planner import make_plan
from qtool.plan.types import Plan
from qtool.rewrite.model import rewrite


class Candidates:
    def __init__(self, model: ir.Model, activations: ActivationData) -> None:
        self.model, self.activations, self.info = model, activations, activations.info
        self._solver = ParameterSolver(activations)

    def plan(self, choices: Choices) -> Plan:
        return make_plan(self.info, choices, self.activations.spans)

    def build(self, plan: Plan) -> ir.Model:
        return rewrite(self.model, plan, self._solver.resolve(plan))
