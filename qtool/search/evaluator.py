"""Measuring recipes on onnxruntime's kernels, and counting the work that this takes."""

import functools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.config.schema import FLOAT, OBSERVE, Choice
from qtool.decisions import Codes
from qtool.feeds import Run
from qtool.metrics.batches import AS_GIVEN, IN_BATCHES, worse
from qtool.metrics.scorecard import Tallied
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics.fidelity import noise_ratio
from qtool.parameters.solver import GPTQ_COST
from qtool.plan.node_info import weight_count
from qtool.plan.types import Plan
from qtool.rewrite.emulation import emulated
from qtool.rewrite.model import rewrite
from qtool.runtime.session import Session
from qtool.search.judge import Distance, Judge
from qtool.search.objective import Figures
from qtool.search.recipes import Recipe, Recipes
from qtool.search.roles import FeedRoles
from qtool.search.segments import Segments

_IN_FLOAT, _OBSERVED = Choice(path=FLOAT, store=False), Choice(path=OBSERVE)
_OVERSTATED = 4  # times; the confidence margin and chance explain less


class _Prices(NamedTuple):
    """The seconds that qtool's own work takes."""

    plan_node: float = 4e-5
    load_node: float = 5e-4
    load_weight: float = 3e-9
    round_weight: float = 1.2e-8
    compare_output: float = 2e-4
    compare_value: float = 4e-9


_PRICES = _Prices()


class Evaluation(NamedTuple):
    """`noise` has a number for each output that steers."""

    noise: np.ndarray
    distance: Distance


class RecipeEvaluator:
    """`seconds` has what each node takes for one feed in float. A probe runs the first `probed` steering feeds.

    A candidate takes `trial_feed` times its estimated share of the float model's time for one feed.
    """

    def __init__(
        self,
        recipes: Recipes,
        judge: Judge,
        roles: FeedRoles,
        seconds: Mapping[str, float],
        trial_feed: float,
        probed: int,
        threads: int,
        codes: Codes,
    ) -> None:
        self.codes = codes
        self.recipes, self.judge, self.roles, self.threads = recipes, judge, roles, threads
        self._candidates, self._seconds, self._probed = recipes.candidates, seconds, min(probed, len(roles.steering))
        info = self._candidates.info
        self._loading = _PRICES.load_node * len(info) + _PRICES.load_weight * weight_count(info)
        self._float_feed, self._trial_feed = sum(seconds.values()), trial_feed
        self._running, self.trial_work = 0.0, self._loading
        # Where samples share a range, a batch of unlike ones is nearly always the worst case, and so it steers.
        self.batchings: tuple[str, ...] = (IN_BATCHES,)
        self._tallies: dict[Hashable, list[Tallied]] = {}
        self._evaluations: dict[Recipe, Evaluation] = {}
        self._probes: dict[Hashable, np.ndarray] = {}
        self._units: np.ndarray | None = None
        self.noise_limit = math.inf  # a goal beside the others, for a judge that looks at no output

    @property
    def work(self) -> float:
        building = _PRICES.plan_node * self._candidates.planned + _PRICES.round_weight * self._candidates.solver.rounded
        return building + self._running + self._comparing

    @property
    def rounding_work(self) -> float:
        """The seconds that it takes to round all weights anew."""
        return _PRICES.round_weight * GPTQ_COST * weight_count(self._candidates.info)

    @property
    def _comparing(self) -> float:
        return _PRICES.compare_output * self.judge.comparisons + _PRICES.compare_value * self.judge.compared_values

    def open(self, model: ir.Model) -> Session:
        """Return a session that computes what the target will."""
        return Session(emulated(model, self.codes), self.threads)

    def measure(self, recipe: Recipe) -> Figures:
        noise, distance = self.evaluate(recipe)
        return self.recipes.figures(recipe, noise.max(initial=0), distance.excess.max(initial=0))

    def steer_by(self, roles: FeedRoles, batchings: tuple[str, ...]) -> None:
        """Steer by other feeds from now on. They may relate the losses to the goals in another way."""
        self.roles, self.batchings, self._units = roles, batchings, None
        self._evaluations.clear()

    def evaluate(self, recipe: Recipe) -> Evaluation:
        if recipe not in self._evaluations:
            tallies = self.tallies(recipe)
            loss, distance = self.judge.loss(tallies), self.distance(tallies)
            if self._units is None:
                # The first trial relates each output's loss to its goals. An output that tells nothing gets the floor.
                known = (loss > 0) & (distance.upper > 0)
                self._units = np.where(known, distance.upper / np.where(known, loss, 1), 1 / noise_ratio(FLOOR_DB))
            self._evaluations[recipe] = Evaluation(loss * self._units, distance)
        noise, distance = self._evaluations[recipe]
        return Evaluation(noise, distance._replace(excess=np.maximum(distance.excess, noise / self.noise_limit)))

    def renew_units(self, recipe: Recipe) -> bool:
        """Take the units from this recipe, if it is much nearer to the goals than the first trial's units say.

        Clipping, for one, can change many answers for little loss, and a later method may have put an end to that.
        """
        noise, distance = self.evaluate(recipe)
        if not self.judge.scorecard.goals or not 0 < _OVERSTATED * distance.upper.max(initial=0) < noise.max(initial=0):
            return False
        self.steer_by(self.roles, self.batchings)
        self.evaluate(recipe)
        return True

    def count_noise_from(self, recipe: Recipe) -> float:
        """Make this recipe's noise the unit, and return what it was in multiples of what the default goals allow."""
        noise = float(self.evaluate(recipe).noise.max(initial=0))
        if noise > 0 and self._units is not None:
            self._units = self._units / noise
            self._evaluations.clear()
        return noise

    def purpose(self, recipe: Recipe) -> str:
        """Return, in words, what this recipe is furthest from."""
        self.evaluate(recipe)
        noise, distance = self._evaluations[recipe]
        if noise.max(initial=0) / self.noise_limit > distance.excess.max(initial=0):
            return "to keep the program's answers"
        return f"to reach {distance.goal.wording}" if distance.goal else ""

    def distance(self, tallies: list[Tallied]) -> Distance:
        verdict = self.roles.verdict
        return self.judge.distance(tallies, tallies[verdict.start : verdict.stop])

    def tallies(self, recipe: Recipe) -> list[Tallied]:
        """Return the comparison on each steering feed."""
        plan = self.recipes.plan(recipe)
        tallies = self._tallies.setdefault((plan.key(), self.batchings_of(plan)), [])
        if missing := range(len(tallies), self.roles.steering.stop):
            before = self._running + self._comparing
            tallies += self.tally(self.open(self._candidates.build(plan)).run, plan, missing)
            runs = len(missing) * len(self.batchings_of(plan))
            self._running += self._loading + runs * self._trial_feed * self.recipes.price(recipe)[0]
            self.trial_work = self._running + self._comparing - before
        return tallies

    def tally(self, run: Run, plan: Plan, feeds: range) -> list[Tallied]:
        """Return each feed's worst comparison by the batchings that steer this plan."""
        runs = [self.judge.tally(run, feeds, batching) for batching in self.batchings_of(plan)]
        return [functools.reduce(worse, tallies) for tallies in zip(*runs, strict=True)]

    def batchings_of(self, plan: Plan) -> tuple[str, ...]:
        return self.batchings if plan.shares_ranges else (AS_GIVEN,)

    def probe(self, recipe: Recipe, nodes: Collection[str]) -> np.ndarray:
        """Return each output's noise when only these nodes round anything, measured on a few feeds."""
        changes = {}
        for name, planned in self.recipes.plan(recipe).nodes.items():
            if name not in nodes and planned.adds_noise:
                changes[name] = _IN_FLOAT
            elif name in nodes and not planned.layer:
                changes[name] = _OBSERVED
        plan = self._candidates.plan(self.recipes.choices(recipe).with_nodes(changes))
        if (key := plan.key()) not in self._probes:
            self._probes[key] = self.judge.loss(self._run_probe(plan))
        return self._probes[key] * self._units

    def noise_left_unbatched(self, recipe: Recipe) -> float:
        """Return the share of the worst output's noise that stays when the steering feeds run as they are given."""
        plan, feeds = self.recipes.plan(recipe), self.roles.steering
        if not plan.shares_ranges or not self.judge.groups(feeds, IN_BATCHES):
            return 1.0
        batched = self.evaluate(recipe).noise.max(initial=1e-30)
        self._running += self._loading + len(feeds) * self._trial_feed * self.recipes.price(recipe)[0]
        tallies = self.judge.tally(self.open(self._candidates.build(plan)).run, feeds)
        return float((self.judge.loss(tallies) * self._units).max(initial=0) / batched)

    def end_probing(self) -> None:
        """Let go of the segments, which hold the float model's weights."""
        self._segments.close()

    @functools.cached_property
    def _segments(self) -> Segments:
        feeds = self.judge.first_calls[: self._probed] if self.judge.first_calls_stand_alone else ()
        sizes = self.recipes.subject.sizes
        return Segments(self._candidates.model, self.judge.outputs, feeds, sizes, self._seconds, self.threads)

    def _run_probe(self, plan: Plan) -> list[Tallied]:
        if not self.judge.first_calls_stand_alone:
            self._running += self._loading + self._probed * self._float_feed
            return self.judge.tally(self.open(self._candidates.build(plan)).run, range(self._probed))
        parameters, segments = self._candidates.solver.resolve(plan), self._segments
        rounding = (name for name, planned in plan.nodes.items() if planned.format.rounds)
        biases = (layer.bias[0] for layer in plan.layers().values() if layer.bias)
        span = segments.span([*rounding, *biases, *parameters.rescaled])
        self._running += segments.share_of_nodes(span) * self._loading + self._probed * segments.seconds_from(span)
        results = segments.run(span, lambda piece: emulated(rewrite(piece, plan, parameters), self.codes))
        return [self.judge.tally_first_call(index, outputs) for index, outputs in enumerate(results)]
