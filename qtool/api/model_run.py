"""One model on its way through `quantize`: prepared and calibrated, then searched, then checked and written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qtool.analysis.suspect_data import data_warnings
from qtool.analysis.unreached_experts import unreached_experts
from qtool.analysis.verification import Verification
from qtool.api.calibration_files import from_calibrations, read_calibrations
from qtool.api.goals import GoalOptions, check_labels_arrived, own_metric, stored_with_labels
from qtool.api.last_logits import narrowed
from qtool.api.never_slower import never_slower
from qtool.api.quantize_result import QuantizeResult, result_of
from qtool.api.reference import open_reference
from qtool.api.stages import calibrate_model, heeding_training, prepare_model, wanted_by
from qtool.api.verify import verify
from qtool.calibration.collect import complete, fails_on
from qtool.calibration.fit import check_feeds
from qtool.calibration.statistics import Calibration
from qtool.config.schema import Config
from qtool.config.write import config_text
from qtool.data.options import DataOptions
from qtool.decisions import METADATA_KEY
from qtool.errors import InputError, Refuse, listed, refuse
from qtool.feeds import Feed, Feeds
from qtool.files import check_output, write_text
from qtool.formats.blocks import BLOCKS4
from qtool.graph.load import ModelFile
from qtool.graph.query import op_of, output_names
from qtool.graph.save import save_model
from qtool.metrics.scorecard import Scorecard, stated_goals
from qtool.ops.layers.product import PRODUCT
from qtool.plan.planner import make_plan
from qtool.progress import stage
from qtool.render.fidelity import nothing_judged, too_little_data
from qtool.rewrite.emulation import is_foreign
from qtool.runtime.saturation import open_without_saturation
from qtool.runtime.scratch import move_weights_to_disk
from qtool.runtime.session import RuntimeRefusal
from qtool.search.budget import Deadline
from qtool.search.frontier import ModelFrontier
from qtool.search.judge import Judge
from qtool.search.run import SearchResult, search_model, without_data
from qtool.search.setup import SearchSetup, set_up
from qtool.search.speed import Corrections
from qtool.targets.choose import ChosenTarget
from qtool.targets.kernels import LayerShape
from qtool.targets.support import missing_nodes, state_attributes
from qtool.targets.target import FLOAT_PRICES, ONNXRUNTIME

logger = logging.getLogger(__name__)

_PROMPT = LayerShape(PRODUCT, 128, 1024, 1024, 128 * 1024)


@dataclass(frozen=True)
class Request:
    """What the user asked for, for each model of a run."""

    settings: Config
    cpu: ChosenTarget
    goals: GoalOptions
    tune: bool
    threads: int
    deadline: Deadline
    save_config: Path | None
    data_options: DataOptions | None
    page: Path | None

    def check_outputs(self, outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
        """Refuse these outputs, the saved config or the page if one cannot be written, or would replace an input."""
        outputs = [*outputs, *filter(None, (self.save_config, self.page))]
        for at, output in enumerate(outputs):
            check_output(output, (*inputs, *outputs[:at]))


class ModelRun:
    """Making one prepares and calibrates the model, from `feeds` or from `calibrations`."""

    def __init__(
        self,
        source: ModelFile,
        request: Request,
        feeds: Feeds | None,
        calibrations: Sequence[Path] = (),
        unused: Refuse = refuse,
    ) -> None:
        self._source, self._request, self._feeds, self._unused = source, request, feeds, unused
        settings, threads, deadline = request.settings, request.threads, request.deadline
        self._own = own_metric(settings, request.goals, output_names(source.model))
        self._parts = read_calibrations(calibrations, source)
        if feeds is not None:
            with stage("rewriting in float", 0.07):
                prepared = prepare_model(source, settings, feeds, threads, deadline=deadline, unused=unused)
            with stage("calibrating", 0.2):
                found = calibrate_model(source, prepared, settings, feeds, threads, deadline)
                found = complete(found, prepared.model, wanted_by(prepared.info, prepared.choices), threads)
        elif self._parts:
            with stage("rewriting in float", 0.15):
                prepared, found = from_calibrations(self._parts, source, settings, threads)
            found = stored_with_labels(found, settings, ", ".join(map(str, self._parts)))
        else:
            with stage("rewriting in float", 0.3):
                prepared = prepare_model(source, settings, None, threads, unused=unused)
            found = Calibration(source.path.name, "", 0, {})
            searches = request.tune or settings.search_speed or settings.search_fidelity or settings.default_goals
            if searches or stated_goals(settings) or make_plan(prepared.info, prepared.choices).observers:
                remedy = "give --data or --calibration, or use --config dynamic without a goal"
                raise InputError("no data", f"this run of the config '{settings.preset}' needs some", remedy)
        self._checked: tuple[SearchResult, Verification] | None = None
        self._correction = ""
        self._found, (self.settings, self._prepared) = found, heeding_training(settings, prepared)

    def search(self) -> SearchResult:
        """Return the best model by the goals on its own outputs."""
        prepared, threads = self._prepared, self._request.threads
        if not self._found.feed_count:
            with stage("quantizing", 0.4):
                return without_data(prepared.model, prepared.info, prepared.choices, [*prepared.floats.feeds], threads)

        def search(corrections: Corrections) -> tuple[None, SearchResult]:
            with stage("searching", 0.6):
                return None, search_model(self._set_up(corrections), self.settings)

        try:
            if not self._is_timed:
                return search(Corrections())[1]
            _, outcome, checked, self._correction = never_slower(search, prepared.floats, self._found, threads)
            self._checked = outcome, checked
            return outcome
        except RuntimeRefusal:
            for file, part in self._parts.items():
                check_feeds(part, file, prepared.model, threads)
            raise

    def frontier(self, deadline: Deadline) -> ModelFrontier:
        """Return the search for a judge from outside. `deadline` is that of the whole run."""

        def search(corrections: Corrections) -> tuple[ModelFrontier, SearchResult]:
            found = ModelFrontier(self._set_up(corrections), self.settings, deadline)
            return found, found.result(found.first.candidate)

        with stage("searching", 0.7):
            if not self._is_timed:
                return ModelFrontier(self._set_up(Corrections()), self.settings, deadline)
            frontier, _, _, self._correction = never_slower(
                search, self._prepared.floats, self._found, self._request.threads
            )
            return frontier

    @property
    def _is_timed(self) -> bool:
        """Whether this machine's timings may correct the prices. `--tune` times its candidates itself."""
        request = self._request
        return request.cpu.is_auto and self.settings.search_speed and not request.tune

    def _set_up(self, corrections: Corrections) -> SearchSetup:
        prepared, request = self._prepared, self._request
        check_labels_arrived(self._found, self.settings)
        subject = prepared.model, prepared.info, prepared.choices, self.settings, self._found, self._judge
        with stage("running the float model", 0.2):
            return set_up(
                *subject, request.deadline, request.cpu.prices, corrections, timed=request.tune, threads=request.threads
            )

    def _judge(self, feeds: Sequence[Feed]) -> Judge:
        floats, threads, workload = self._prepared.floats, self._request.threads, self._found.workload
        reference = open_reference(
            floats, threads, self.settings.profile.codes, skip_padding=self.settings.skip_padding
        )
        labels, carried = [self._found.provenance.labels_of(feed, workload) for feed in feeds], workload.carried(feeds)
        try:
            return Judge(
                reference,
                feeds,
                labels,
                workload,
                lambda calls: Scorecard(reference, calls, carried, self.settings, self._own, unused=self._unused),
                lambda: open_without_saturation(floats.reference, threads).run,
            )
        except RuntimeRefusal as error:
            raise (fails_on(self._feeds.source, error) if self._feeds else error) from None

    def finished(self, model: ir.Model) -> ir.Model:
        """Return a candidate with the outputs that the user asked for. The search judges all positions."""
        output = self._prepared.last_logits
        return narrowed(model, output, self._prepared.floats, self._request.threads) if output else model

    def write(self, outcome: SearchResult, destination: Path) -> QuantizeResult:
        cpu, found = self._request.cpu, self._found
        if found.feed_count == 1:
            logger.warning("with one feed, fidelity is measured on the data that set the ranges, which flatters it")
        with stage("checking and writing", 0.1):
            move_weights_to_disk(outcome.model)
            if self._prepared.last_logits:
                outcome = replace(outcome, model=self.finished(outcome.model))
            if self._checked and self._checked[0] is outcome:
                checked = self._checked[1]
            else:
                elsewhere = None if cpu.prices.runtime == ONNXRUNTIME else self.settings.profile
                checked = verify(self._prepared.floats, outcome, found, self._request.threads, elsewhere)
            state_attributes(outcome.model, self.settings.profile)
            decisions = replace(outcome.plan.decisions(self.settings.preset), target=cpu.name, nodes=checked.decisions)
            decisions = replace(decisions, last_logits=self._prepared.last_logits, codes=self.settings.profile.codes)
            outcome.model.metadata_props[METADATA_KEY] = decisions.to_json()
            size = save_model(outcome.model, destination)
        is_at_hand, estimate = cpu.is_at_hand, 1 / outcome.time if outcome.time and cpu.source else None
        notes = *self._notes(outcome), *checked.speed_notes(is_at_hand=is_at_hand, estimate=estimate), *checked.notes
        result = result_of(destination, size, self._source, self.settings, outcome, replace(checked, notes=notes))
        return replace(result, target=cpu.name, target_is_at_hand=is_at_hand, estimated_speedup=estimate)

    def save_config(self, outcome: SearchResult, asked: Config) -> None:
        """`asked` is the config that still has the program's limits."""
        if (path := self._request.save_config) is not None:
            drop = asked.max_metric_drop if asked.metric or asked.score else None
            target = self._request.cpu.as_setting(path.parent)
            saved = replace(asked, default_goals=self.settings.default_goals, max_metric_drop=drop, target=target)
            write_text(path, config_text(saved, outcome.choices))

    def _notes(self, outcome: SearchResult) -> list[str]:
        found, feeds, judged = self._found, self._feeds, outcome.assessment
        notes = data_warnings(found, self._prepared.info) if found.feed_count else []
        notes += unreached_experts(self._prepared.model, self._prepared.info, found, self._request.threads)
        if feeds and feeds.count and found.feed_count < feeds.count:
            notes.append(f"the time limit left room for {found.feed_count:,} of the {feeds.count:,} feeds")
        notes += filter(None, [outcome.costly_guess, self._correction, self._slow_blocks(outcome)])
        # Whoever quantizes on Arm without naming a target may not expect this.
        codes, cpu = self.settings.profile.codes, self._request.cpu
        if codes.on_x86 and (cpu.is_auto or is_foreign(codes)) and any(n.int8 for n in outcome.plan.nodes.values()):
            notes.append(f"this model is for {cpu.name or 'its target'} only: on x86, {codes.on_x86}")
        profile, asked = self.settings.profile, self.settings.layers.format
        if asked and all(asked != form.name for node in outcome.plan.nodes.values() if (form := node.weight_format)):
            why = "the target's runtime has no quick kernel for it" if asked in profile.skip_formats else ""
            notes.append(f"no layer has the format '{asked}': {why or '`qtool inspect --nodes` gives the reasons'}")
        if missing := sorted({op_of(node) for node in missing_nodes(outcome.model, profile)}):
            notes.append(f"the model will not load on the target, whose runtime lacks {listed(missing, quote='')}")
        for form in dict.fromkeys(node.weight_format for node in outcome.plan.nodes.values()):
            if form and form.needs_release:
                fact = f"layers in the format '{form.name}' need onnxruntime {form.needs_release} or later"
                notes.append(f"{fact}; for an older one, list it in `skip_formats` under [profile]")
        if judged.unjudged:
            notes.append(nothing_judged(judged.unjudged))
        if doubt := too_little_data(judged.goals, judged.feeds):
            remedy = "give more, or gate with `qtool inspect`"
            notes.append(f"{doubt}, and only a part of the data gives the verdict: {remedy}")
        return notes

    def _slow_blocks(self, outcome: SearchResult) -> str:
        """4 bits are kept on any CPU, so say where their kernel loses to float."""
        cpu, formats = self._request.cpu, {planned.format for planned in outcome.plan.nodes.values()}
        in_float, in_blocks = (cpu.prices.layer_time(_PROMPT, name) for name in (FLOAT_PRICES, BLOCKS4.name))
        if BLOCKS4 not in formats or not cpu.source or in_blocks <= in_float:
            return ""
        fact = f"4-bit products run at about {in_float / in_blocks:.1f}x the speed of float on {cpu.name}"
        return f"{fact} when they take many rows, as in a prompt. The default config is quicker there"
