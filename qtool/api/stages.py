"""The steps that the verbs have in common."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qtool.api.goals import labels_by_position, with_labels
from qtool.api.last_logits import output_to_narrow
from qtool.calibration.collect import Wanted, collect
from qtool.calibration.statistics import Calibration
from qtool.config.schema import FLOAT, Choice, Choices, Config
from qtool.data.export import find_model
from qtool.data.options import DataOptions
from qtool.data.source import Data, open_data
from qtool.data.workloads import workload_of
from qtool.decisions import METADATA_KEY
from qtool.errors import InputError, Refuse, refuse
from qtool.feeds import Feed, Feeds, Workload
from qtool.graph.load import ModelFile, load_model
from qtool.graph.query import holds_tensor, input_specs, is_constant, is_optional, operand, output_names
from qtool.metrics.scorecard import stated_goals
from qtool.ops.layers.attention import inputs_with_head_sizes
from qtool.ops.patterns.trained import trained_params
from qtool.passes.padding.skip import skip_padding
from qtool.passes.pipeline import FOLD_SCALARS, PADDING, FloatModels, prepare
from qtool.plan.node_info import NodeInfo, describe_nodes, without_excluded_biases
from qtool.plan.overrides import user_choices
from qtool.plan.planner import make_plan
from qtool.progress import track
from qtool.runtime.scratch import move_weights_to_disk
from qtool.runtime.session import RuntimeRefusal, Session, unoptimized
from qtool.search.budget import Deadline

logger = logging.getLogger(__name__)

_READING_SHARE = 0.1  # of a time limit, for finding the shapes in the data
_CALIBRATING_SHARE = 0.4  # of a time limit


@dataclass(frozen=True)
class PreparedModel:
    """A prepared model as one config sees it."""

    floats: FloatModels
    model: ir.Model
    info: dict[str, NodeInfo]
    choices: Choices
    last_logits: str | None  # the output of which only the last position is wanted


def load_float_model(path: Path) -> ModelFile:
    source = load_model(path := find_model(path))
    if METADATA_KEY in source.model.metadata_props:
        raise InputError(path, "is a model that qtool has quantized already", "give the float model it was made from")
    move_weights_to_disk(source.model)
    return source


def open_feeds(source: ModelFile, data: Data, options: DataOptions | None, *also_beside: Path) -> Feeds:
    for value in source.model.graph.inputs:
        if is_optional(value) and not holds_tensor(value):
            logger.warning("the optional input '%s' is left out, as qtool reads data for tensors only", value.name)
        elif not holds_tensor(value) and not is_constant(value):
            fact = f"its input '{value.name}' is not a tensor, and qtool reads data for tensors only"
            raise InputError(source.path, fact, "export it with tensor inputs, or use --config dynamic without data")
    if not input_specs(source.model):
        raise InputError(source.path, "has no inputs to give the data to", "export it with its inputs")
    inputs = inputs_with_head_sizes(source.model, defaults_too=True)
    beside, accepts = (source.path, *also_beside), _Acceptance(source.path)
    feeds = open_data(data, inputs, output_names(source.model), options or DataOptions(), beside, accepts)
    accepts.session = None
    return replace(feeds, workload=workload_for(source, feeds.state), class_count=_class_count(source.model))


@dataclass
class _Acceptance:
    """Says whether a model runs on a feed. It is loaded only if a reader asks."""

    path: Path
    session: Session | None = None

    def __call__(self, feed: Feed) -> bool:
        try:
            self.session = self.session or Session(self.path, 1, unoptimized)
            self.session.run(feed)
        except RuntimeRefusal:
            return False
        return True


def _class_count(model: ir.Model) -> int | None:
    """Known where the only output is a row of scores, or one score that decides between two classes."""
    output, *others = model.graph.outputs
    if others or not (output.dtype and output.dtype.is_floating_point() and output.shape and len(output.shape) == 2):
        return None
    return max(width, 2) if isinstance(width := output.shape[1], int) and width > 0 else None


def workload_for(source: ModelFile, state: Mapping[str, str]) -> Workload:
    return workload_of(state, input_specs(source.model), output_names(source.model))


def prepare_model(
    source: ModelFile,
    config: Config,
    feeds: Feeds | None,
    threads: int,
    skip: Sequence[str] = (),
    deadline: Deadline | None = None,
    unused: Refuse = refuse,
) -> PreparedModel:
    def in_time(data: Feeds) -> Iterator[Feed]:
        for feed in track(data, "reading the shapes", data.count):
            yield feed
            if deadline and deadline.has_passed(_READING_SHARE):
                return

    skipped = {*config.skip} - {FOLD_SCALARS.name} | {*skip}
    floats = prepare(source, feeds and in_time(feeds), skipped, threads, feeds.workload if feeds else Workload())
    if config.skip_padding or PADDING not in config.skip:
        floats = skip_padding(floats, floats.feeds, asked=config.skip_padding, threads=threads, data=feeds or ())
    model = floats.model if FOLD_SCALARS.name in config.skip else floats.folded
    move_weights_to_disk(model)  # those that the rewrites made
    logits = output_to_narrow(floats, source.path, unused) if config.last_logits else None
    info = describe_nodes(model, config)
    families = {name: known.family for name, known in info.items()}
    choices = user_choices(config, model, source.model, families, unused)
    return PreparedModel(floats, model, without_excluded_biases(info, choices), choices, logits)


def heeding_training(config: Config, prepared: PreparedModel) -> tuple[Config, PreparedModel]:
    """Switch the default goals off for a quantization-aware export, and round no weights that training did not.

    Any last bit moves such a model's roundings, so it is far from itself on other kernels too, and layers in float
    would not bring the result closer.
    """
    layers = {name: known for name, known in prepared.info.items() if known.layer}
    weights = {name for name, known in layers.items() if known.layer and known.layer.trained}
    trained = sum(
        bool((before := operand(layers[name].node, 0).producer()) and trained_params(before)) for name in weights
    )
    if not config.default_goals or 2 * trained <= len(layers):
        return config, prepared
    logger.warning(
        "%d of %d layers keep the scales that training chose, so no default goal applies; state one to hold them to it",
        trained,
        len(layers),
    )
    unjudged = (
        () if stated_goals(config) else (name for name in layers if name not in weights | prepared.choices.nodes.keys())
    )
    as_trained = Choice(FLOAT, "training left it in float, and no goal would judge it in int8", store=False)
    choices = prepared.choices.with_nodes(dict.fromkeys(unjudged, as_trained))
    return replace(config, default_goals=False), replace(prepared, choices=choices)


def wanted_by(info: dict[str, NodeInfo], *choices: Choices) -> Wanted:
    """The tensors whose ranges these choices can need, whatever a search sends back to float."""
    return {name: axes for chosen in choices for name, axes in make_plan(info, chosen).wanted().items()}


def calibrate_model(
    source: ModelFile,
    prepared: PreparedModel,
    config: Config,
    feeds: Feeds,
    threads: int,
    deadline: Deadline | None = None,
) -> Calibration:
    """Observe what any preset can need, so that one calibration serves them all."""
    floats, everything = prepared.floats, Choices(Choice())
    wanted = dict(wanted_by(prepared.info, everything, prepared.choices))
    if (other := floats.model if prepared.model is floats.folded else floats.folded) is not prepared.model:
        wanted |= wanted_by(describe_nodes(other, config), everything)
    failed = tuple(name for name in floats.skipped if name not in config.skip)
    blank = Calibration(source.path.name, "", 0, {}, skipped_rewrites=failed)
    labels, limit = labels_by_position(config, feeds), deadline or Deadline()
    found = collect(
        floats.model,
        dict(sorted(wanted.items())),
        feeds,
        blank,
        threads,
        counting=config.counts_answers,
        must_stop=lambda: limit.has_passed(_CALIBRATING_SHARE),
    )
    return with_labels(found, labels)
