"""What the rule table would do to a float model, before any data has a say."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from qtool.api.settings import load_config
from qtool.api.stages import prepare_model
from qtool.decisions import Decisions
from qtool.graph.load import ModelFile
from qtool.plan.planner import make_plan


def preview(source: ModelFile, config: str | Path = "full") -> tuple[ir.Model, Decisions]:
    """The prepared model, and a decision for each of its nodes."""
    settings = load_config(config)
    prepared = prepare_model(source, settings, None, threads=1)
    return prepared.model, make_plan(prepared.info, prepared.choices).decisions(settings.preset)
