"""The steps that the verbs have in common."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from qtool.calibration.collect import Wanted, collect
from qtool.calibration.statistics import Calibration
from qtool.config.schema import Choice, Choices, Config
from qtool.data.options import DataOptions
from qtool.data.source import Data, open_data
from qtool.decisions import METADATA_KEY
from qtool.errors import InputError
from qtool.feeds import Feed, Feeds
from qtool.graph.load import ModelFile, load_model
from qtool.graph.query import input_specs, is_constant, output_names
from qtool.prepare.pipeline import FOLD_SCALARS, REWRITE_NAMES, Prepared, made_up_feeds, prepare
from qtool.rules.facts import Facts, gather_facts
from qtool.rules.overrides import user_choices
from qtool.rules.planner import make_plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    """A prepared model as one config sees it."""

    prepared: Prepared
    model: ir.Model
    facts: dict[str, Facts]
    choices: Choices


def load_float_model(path: Path) -> ModelFile:
    source = load_model(path)
    if METADATA_KEY in source.model.metadata_props:
        raise InputError(path, "is a model that qtool has quantized already", "give the float model it was made from")
    return source


def open_feeds(source: ModelFile, data: Data, options: DataOptions | None) -> Feeds:
    for value in source.model.graph.inputs:
        kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        if not isinstance(kind, ir.TensorType) and not is_constant(value):
            fact = f"its input '{value.name}' is not a tensor, and qtool reads data for tensors only"
            raise InputError(source.path, fact, "export it with tensor inputs, or use --config dynamic without data")
    if not input_specs(source.model):
        raise InputError(source.path, "has no inputs to give the data to", "export it with its inputs")
    return open_data(data, input_specs(source.model), output_names(source.model), options or DataOptions())


def first_feed(feeds: Feeds) -> list[Feed]:
    return list(itertools.islice(feeds, 1))


def make_subject(
    source: ModelFile, config: Config, feeds: Sequence[Feed] | None, threads: int, skip: Sequence[str] = ()
) -> Subject:
    """Without feeds, the rewrites are checked on a made-up one, and left out if the model takes none."""
    if feeds is None:
        feeds = made_up_feeds(source)
    unchecked = () if feeds else REWRITE_NAMES
    prepared = prepare(source, feeds, {*config.skip, *skip, *unchecked} - {FOLD_SCALARS.name}, threads)
    model = prepared.model if FOLD_SCALARS.name in (*config.skip, *skip, *unchecked) else prepared.folded
    facts = gather_facts(model, config)
    families = {name: known.family for name, known in facts.items()}
    return Subject(prepared, model, facts, user_choices(config, model, source.model, families))


def wanted_by(facts: dict[str, Facts], *choices: Choices) -> Wanted:
    """The tensors whose ranges these choices can need, whatever a search sends back to float."""
    return {name: axes for chosen in choices for name, axes in make_plan(facts, chosen).wanted().items()}


def calibrate_subject(source: ModelFile, subject: Subject, config: Config, feeds: Feeds, threads: int) -> Calibration:
    """Observe what any preset can need, so that one calibration serves them all."""
    prepared, everything = subject.prepared, Choices(Choice())
    wanted = dict(wanted_by(subject.facts, everything, subject.choices))
    if (other := prepared.model if subject.model is prepared.folded else prepared.folded) is not subject.model:
        wanted |= wanted_by(gather_facts(other, config), everything)
    failed = tuple(name for name in prepared.skipped if name not in config.skip)
    blank = Calibration(source.path.name, source.fingerprint(), 0, {}, skipped_rewrites=failed)
    return collect(prepared.model, dict(sorted(wanted.items())), feeds, blank, threads)
