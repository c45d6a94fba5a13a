"""One model with its statistics, from which any set of choices can be planned and built."""

import functools
from collections import OrderedDict
from collections.abc import Hashable

import onnx_ir as ir

from qtool.config.schema import Choices
from qtool.parameters.activations import ActivationData
from qtool.parameters.rotation import best_rotation
from qtool.parameters.solver import ParameterSolver
from qtool.plan.planner import make_plan
from qtool.plan.types import Plan
from qtool.rewrite.model import rewrite

_REMEMBERED_PLANS = 8


class Candidates:
    def __init__(self, model: ir.Model, activations: ActivationData) -> None:
        self.model, self.activations, self.info = model, activations, activations.info
        self.solver = ParameterSolver(activations)
        self.best_rotation = functools.cache(functools.partial(best_rotation, activations))
        self.planned = 0  # how many nodes it has planned, for a budget to count
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def plan(self, choices: Choices) -> Plan:
        if (key := (choices.common, frozenset(choices.nodes.items()))) not in self._plans:
            self._plans[key] = make_plan(self.info, choices, self.activations.spans)
            self.planned += len(self.info)
        self._plans.move_to_end(key)
        if len(self._plans) > _REMEMBERED_PLANS:
            self._plans.popitem(last=False)
        return self._plans[key]

    def build(self, plan: Plan) -> ir.Model:
        return rewrite(self.model, plan, self.solver.resolve(plan))
