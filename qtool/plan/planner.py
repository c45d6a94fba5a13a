"""Sending each node down its path. The code here knows paths; which operator takes which is in the table."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from qtool.config.schema import Choices
from qtool.plan.builder import PlanBuilder
from qtool.plan.equalization import find_equalization_groups
from qtool.plan.layer_rules import observe_layer, plan_layer, share_between_steps
from qtool.plan.node_info import NodeInfo
from qtool.plan.operator_rules import note_fills, plan_operator
from qtool.plan.sharing import ValueRange
from qtool.plan.smoothing import plan_gains
from qtool.plan.types import Plan


def make_plan(info: Mapping[str, NodeInfo], choices: Choices, spans: Mapping[str, ValueRange] | None = None) -> Plan:
    """Plan every node by its rule and its choice. Without `spans`, no node stays float because of its range."""
    builder = PlanBuilder(info, choices, spans or {})
    # Layers come first: whether another node finds its inputs quantized depends on them, wherever they stand.
    builder.nodes.update({name: plan_layer(builder, known) for name, known in info.items() if known.layer})
    for name, known in info.items():
        if name not in builder.nodes:
            builder.nodes[name] = plan_operator(builder, known)
        elif builder.nodes[name].layer:
            observe_layer(builder, name, known)
    share_between_steps(builder)
    note_fills(builder)
    nodes = {name: builder.nodes[name] for name in info}
    observers, equalizable = builder.groups.observers(), find_equalization_groups(info)
    activation_type = next((known.activation_type for known in info.values()), np.uint8)
    plan = Plan(nodes, observers, {}, frozenset(builder.unclamped), equalizable, activation_type)
    return dataclasses.replace(plan, gains=plan_gains(info, plan, builder.groups.is_alone))
