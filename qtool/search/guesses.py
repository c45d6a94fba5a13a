"""Telling the user when a guess about an output has cost most of what int8 could gain."""

from qtool.plan.types import Plan
from qtool.search.evaluator import RecipeEvaluator
from qtool.search.loop import History
from qtool.search.recipes import Recipe

_LITTLE = 0.5  # of the gain in time or of the int8 layers that the search began with


def costly_guess(history: History[Recipe], evaluator: RecipeEvaluator) -> str:
    """Return a warning that names the guess and the flag that settles it, or "" if no guess cost that much."""
    plain = [trial for trial in history.trials if not trial.candidate.settings]
    start, result = min(plain or history.trials[:1], key=lambda trial: trial.figures.excess), history.best
    goal = evaluator.evaluate(start.candidate).distance.goal
    if start.figures.meets_goals or goal is None or not (guess := evaluator.judge.scorecard.guess_behind(goal.metric)):
        return ""
    before, after = (_int8_layers(evaluator.recipes.plan(trial.candidate)) for trial in (start, result))
    is_slow = 1 - result.figures.time < _LITTLE * (1 - start.figures.time) and start.figures.time < 1
    if not is_slow and after >= _LITTLE * before:
        return ""
    cost = f"to reach {goal.wording}, only {after} of {before} layers stay in int8"
    return f"{cost}. That goal rests on a guess: {guess.fact}. Say what it holds with {guess.flag}"


def _int8_layers(plan: Plan) -> int:
    return sum(bool(planned.layer and planned.int8) for planned in plan.nodes.values())
