"""The user's program: run on the float models for feeds and a reference, and then on others to judge them."""

import hashlib
import math
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from qtool.errors import InputError, counted, listed
from qtool.files import cause_of
from qtool.programs.agreement import ChangedLine
from qtool.programs.criteria import Criteria, ProgramResult, Score, Shortfall, Timing
from qtool.programs.scrambled import save_scrambled
from qtool.programs.text import lines_of
from qtool.programs.varying import expect, marked, side_by_side
from qtool.progress import activity, stage
from qtool.recording.captured import has_input, run_captured
from qtool.recording.harvest import take_feeds, why_nothing_ran
from qtool.recording.hook.sampling import SampleLimits
from qtool.recording.hook.staging import ModelSource, StagedModel, read_notes, read_opened, source_of
from qtool.runtime.scratch import no_room, scratch_folder

_NO_FEEDS = SampleLimits(0)
_HANG_SECONDS = 5.0
_SCRAMBLED_PATIENCE = 2.0  # a program that takes longer has noticed
_FEWER_RUNS = 0.9
_FEW, _KEPT_LINES = 20, 200
_CACHE_REMEDY = "switch the program's cache off, or let the command clear it first"


class Use(NamedTuple):
    """How one run used a model: how often, and for how many seconds inside onnxruntime."""

    runs: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class _Run:
    printed: str
    seconds: float
    failure: str
    uses: Mapping[str, Use]  # by the key of each model that was opened


class Answer(NamedTuple):
    """A run on other models. `timings` goes by the float models' paths."""

    result: ProgramResult
    timings: Mapping[Path, Timing]


class Program:
    """Making one runs it twice on the float `models`, and raises InputError if it cannot serve as a judge.

    `uses` has the models that it opened, and `feeds` a folder for each whose feeds could be recorded. `stand_ins` has
    other files that the command may name, each with the float model that it then gets in its place.
    """

    def __init__(
        self,
        command: Sequence[str],
        criteria: Criteria,
        models: Sequence[Path],
        work: Path,
        limits: SampleLimits,
        *,
        timeout: float = math.inf,
        stand_ins: Mapping[Path, Path] | None = None,
    ) -> None:
        self.criteria, self._command, self._work = criteria, tuple(command), work
        self.runs, self.notes, self.feeds = 0, list[str](), dict[Path, Path]()
        self._keys = {model: {source_of(model).key} for model in models}
        for other, model in (stand_ins or {}).items():
            self._keys[model] |= {source_of(other).key, _content_key(other)}
        self._seen_keys: set[str] = set()
        self._has_unknown_bytes = False
        self._staging = work / "staging"
        first = self._run_in_float(limits, timeout)
        self._opened = self._identify(read_opened(self._staging))
        for model, keys in self._opened.items():
            self._keys[model] |= keys
        self._take_feeds(first, limits)
        second = self._run_in_float(_NO_FEEDS, timeout)
        self.uses = {model: self._steady_use(model, first, second) for model in self._opened}
        self.seconds = max(first.seconds, second.seconds)
        self._expected = expect(lines_of(first.printed), lines_of(second.printed))
        self._score = criteria.score_in(first.printed)
        self._check_reference(first, second)

    def ask(self, candidates: Mapping[Path, Path], patience: float = 4.0) -> Answer:
        """Run the program with these files in the place of the float models.

        It has hung once it takes `patience` times as long as on those, and a few seconds more.
        """
        timeout = _HANG_SECONDS + patience * self.seconds
        run = self._run(
            {model: candidates.get(self.twin_of(model), model) for model in self._opened}, _NO_FEEDS, timeout
        )
        uses = {model: run.uses.get(source_of(candidates[model]).key, Use()) for model in candidates}
        uses |= {model: self._use(model, run) for model in self._opened if model not in candidates}
        result = self._judged(run, sum(use.seconds for use in self._distinct(uses)))
        idle = [model for model in candidates if self.uses[model].runs and not uses[model].runs]
        # Other answers of one model may leave the next without work. The same answers cannot.
        if idle and not run.failure and (len(idle) == len(candidates) or not result.changed_lines):
            fact = f"did not run what qtool gave it for {idle[0]}, so its output says nothing about that model"
            raise InputError(self._subject, fact, _CACHE_REMEDY)
        timed = (model for model, use in uses.items() if use.seconds and not run.failure)
        return Answer(result, {model: Timing(self.uses[model].seconds, uses[model].seconds) for model in timed})

    def warn_if_blind(self) -> None:
        """Add a note if the program meets its limits on ruined models too. The limits are still the user's word."""
        with scratch_folder() as folder, stage("running the program on scrambled weights", 0.03):
            models = [model for model, use in self.uses.items() if use.runs and self.twin_of(model) == model]
            files = {model: folder / f"{at}.onnx" for at, model in enumerate(models)}
            files = {model: file for model, file in files.items() if save_scrambled(model, file)}
            if not files or not (result := self.ask(files, _SCRAMBLED_PATIENCE).result).passed:
                return
        if (score := result.score) and score.max_drop is not None:
            fact = f"scores {score.model:g} with scrambled weights and {score.reference:g} in float"
            remedy = "capture a score that is higher when better, such as 1 less an error rate, or tighten the limit"
        else:
            fact = f"keeps {result.agreement:.1f}% of its {result.compare} even with scrambled weights"
            remedy = "let it print its answers and little else on standard output, or tighten the limit"
        self.notes.append(f"the program {fact}, so any model would pass; {remedy}")

    def may_need(self, model: Path) -> bool:
        """Return whether any run opened the model, or bytes that the program may have made from it."""
        return self._has_unknown_bytes or not self._seen_keys.isdisjoint(self._keys[model])

    def shortfall(self, result: ProgramResult) -> Shortfall:
        return self.criteria.shortfall(result, len(self._expected))

    @property
    def _subject(self) -> str:
        return f"`{shlex.join(self._command)}`"

    def _run(self, files: Mapping[Path, Path], limits: SampleLimits, timeout: float) -> _Run:
        swaps = {key: str(file.absolute()) for model, file in files.items() for key in self._keys[model]}
        swaps = {key: file for key, file in swaps.items() if source_of(file).key != key}
        self.runs += 1
        try:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            with activity(f"run {self.runs} of the program"):
                ran = run_captured(self._command, self._staging, limits, swaps, timeout)
            staged = {source.key: StagedModel(self._staging / source.key) for source in read_opened(self._staging)}
            uses = {key: Use(model.runs(), model.seconds()) for key, model in staged.items()}
        except OSError as error:
            raise no_room(cause_of(error)) from error
        self._seen_keys.update(uses)
        return _Run(ran.printed, ran.seconds, ran.failure, uses)

    def _run_in_float(self, limits: SampleLimits, timeout: float) -> _Run:
        with stage("running the program on the float models", 0.05):
            run = self._run({model: model for model in self._keys}, limits, timeout)
        if run.failure:
            when = "on the float models" if self.runs == 1 else "in its second run on the float models"
            remedy = "make it work without qtool" if self.runs == 1 else "make sure that it can run several times"
            remedy = "raise --time-limit, or give it less work" if run.seconds > timeout else remedy + _input_hint()
            raise InputError(self._subject, f"{run.failure} {when}", remedy)
        return run

    def _identify(self, sources: Sequence[ModelSource]) -> dict[Path, set[str]]:
        """Return the models that the program opened, each with the keys under which the hook saw it."""
        if not sources:
            remedy = "or give --data in place of the command"
            raise InputError(self._subject, why_nothing_ran(self._staging), f"change that, {remedy}")
        keys = {source.key for source in sources}
        contents = {model: {_content_key(model)} for model in self._keys if any(not s.path for s in sources)}
        found = {model: own for model in self._keys if (own := {source_of(model).key, *contents.get(model, ())} & keys)}
        unknown = [source for source in sources if not any(source.key in own for own in found.values())]
        others = [source.path or "a model given as bytes" for source in unknown]
        self._has_unknown_bytes = not all(source.path for source in unknown)
        if not found:
            fact = f"opened none of the models given to qtool, but {listed(others, quote='')}"
            remedy = "let the command name the same float models as qtool"
            remedy += ", and give InferenceSession their paths or their unchanged bytes" * self._has_unknown_bytes
            raise InputError(self._subject, fact, remedy)
        if others:
            self.notes.append(f"the program also opened {listed(others, quote='')}, which qtool left as it is")
        return found

    def _take_feeds(self, run: _Run, limits: SampleLimits) -> None:
        if not any(self._use(model, run).runs for model in self._opened):
            fact = f"opened {listed(map(str, self._opened), quote='')}, but no run succeeded"
            raise InputError(self._subject, fact, f"give it work{_input_hint()}, and switch off any cache of results")
        for number, (model, keys) in enumerate(self._opened.items()):
            staged = StagedModel(self._staging / max(sorted(keys), key=lambda key: run.uses[key].runs))
            twin = next((other for other in self.feeds if self._opened[other] == keys), None)
            self.notes += [f"{model}: {note}" for note in read_notes(staged.folder)]
            if not twin and take_feeds(staged, limits, folder := self._work / f"feeds-{number}"):
                self.feeds[model] = folder

    def twin_of(self, model: Path) -> Path:
        """Return the first of the models that are the same file as this one, as links to one file are."""
        return next(other for other, keys in self._opened.items() if keys == self._opened[model])

    def _use(self, model: Path, run: _Run) -> Use:
        keys = {*self._opened[model], source_of(model).key}
        uses = [run.uses.get(key, Use()) for key in keys]
        return Use(sum(use.runs for use in uses), sum(use.seconds for use in uses))

    def _distinct(self, uses: Mapping[Path, Use]) -> list[Use]:
        return [use for model, use in uses.items() if self.twin_of(model) == model]

    def _steady_use(self, model: Path, first: _Run, second: _Run) -> Use:
        before, after = self._use(model, first), self._use(model, second)
        fact = f"ran {model} {counted(before.runs, 'time')} at first, and {counted(after.runs, 'time')} when run again"
        if before.runs and not after.runs:
            raise InputError(self._subject, f"{fact}. A cached result would agree with any model", _CACHE_REMEDY)
        if after.runs < _FEWER_RUNS * before.runs:
            self.notes.append(f"the program {fact}. What it has cached agrees with any model; {_CACHE_REMEDY}")
        return after

    def _check_reference(self, first: _Run, second: _Run) -> None:
        criteria = self.criteria
        if not self._expected and not criteria.judges and not criteria.score:
            self.notes.append("the program printed nothing on standard output, so it is only a source of feeds")
        elif not self._expected:
            remedy = f"let it print its answers there{_input_hint()}, or use `qtool record` and --data"
            raise InputError(self._subject, "printed nothing on standard output", remedy)
        if criteria.score and self._score is None:
            fact = f"captures no number in the program's output, whose last line is '{self._expected[-1].text[:100]}'"
            raise InputError(f"--score '{criteria.score.pattern}'", fact, "put the number in parentheses")
        again = self._judged(second, 0.0)
        steady = "seed what it draws at random, and print times on standard error"
        if criteria.min_agreement is not None and not again.count:
            raise InputError(self._subject, "printed nothing that was the same in two runs on the float models", steady)
        if criteria.min_agreement is not None and again.count < _FEW:
            printed = counted(again.count, criteria.compare.removesuffix("s"))
            self.notes.append(
                f"the program prints only {printed}, which says little about the models: give it more work"
            )
        if not again.agrees:
            fact = f"agrees with itself on only {again.agreement:.1f}% of its {criteria.compare} in a second float run"
            raise InputError(self._subject, fact, f"use --compare lines if their order varies, or {steady}")
        if again.score and again.score.max_drop is not None:
            drop = math.inf if again.score.drop is None else abs(again.score.drop)
            if drop > again.score.max_drop:
                fact = f"scored {self._score} and then {again.score.model} on the float models, which no limit allows"
                raise InputError(self._subject, fact, f"raise --max-metric-drop, or {steady}")

    def _judged(self, run: _Run, seconds: float) -> ProgramResult:
        criteria = self.criteria
        difference = criteria.difference(self._expected, lines_of(run.printed))
        agreement, score = difference.agreement, None
        count = sum(difference.totals)
        if self._score is not None:
            got = criteria.score_in(run.printed)
            score = Score(self._score, got, None if got is None else self._score - got, criteria.max_score_drop)
        varying = [line for line in self._expected if line.varies]
        changes = () if run.failure else difference.lines
        result = ProgramResult(
            command=self._command,
            compare=criteria.compare,
            tolerance=criteria.tolerance,
            count=count,
            agreement=max(agreement.value, 0.0) if count else None,
            agreement_interval=None if agreement.low is None else (agreement.low, agreement.high or agreement.value),
            min_agreement=criteria.min_agreement,
            score=score,
            passed=False,
            failure=run.failure,
            reference_seconds=sum(use.seconds for use in self._distinct(self.uses)),
            seconds=None if run.failure else seconds,
            changed_lines=len(changes),
            changes=tuple(map(self._starred, changes[:_KEPT_LINES])),
            varying_lines=len(varying),
            varying=tuple(dict.fromkeys(map(marked, varying[:_KEPT_LINES]))),
            runs=self.runs,
        )
        return replace(result, passed=not run.failure and result.agrees and (score is None or score.holds))

    def _starred(self, change: ChangedLine) -> ChangedLine:
        if change.reference is None or change.model is None:
            return change
        return ChangedLine(change.number, *side_by_side(self._expected[change.number - 1], change.model))


def _content_key(model: Path) -> str:
    with model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _input_hint() -> str:
    return "" if has_input() else " (it gets standard input only from a file, as with `< FILE`)"
