"""Sending each node down its path. The code here knows paths; which operator takes which is in the table."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from qtool.config.schema import (
    Choices,
)
from qtool.rules.draft import Draft
from qtool.rules.facts import Facts
from qtool.rules.gains import plan_gains
from qtool.rules.layer_steps import layer_step, observe_layer, share_between_steps
from qtool.rules.operator_steps import note_fills, operator_step
from qtool.rules.plan import Plan
from qtool.rules.sharing import Span
from qtool.rules.strands import find_strands


def make_plan(facts: Mapping[str, Facts], choices: Choices, spans: Mapping[str, Span] | None = None) -> Plan:
    """Without `spans`, the range guards let everything pass."""
    draft = Draft(facts, choices, spans or {})
    # Layers come first: whether another node finds its inputs quantized depends on them, wherever they stand.
    draft.steps.update({name: layer_step(draft, known) for name, known in facts.items() if known.layer})
    for name, known in facts.items():
        if name not in draft.steps:
            draft.steps[name] = operator_step(draft, known)
        elif draft.steps[name].layer:
            observe_layer(draft, name, known)
    share_between_steps(draft)
    note_fills(draft)
    steps = {name: draft.steps[name] for name in facts}
    plan = Plan(steps, draft.groups.observers(), {}, frozenset(draft.unclamped), find_strands(facts))
    return dataclasses.replace(plan, gains=plan_gains(facts, plan, draft.groups.is_alone))
