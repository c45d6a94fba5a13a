"""Giving each row its own range where the samples of a batch spoil each other's. No one feed shows that."""

from collections.abc import Iterator

from qtool.search.evaluator import RecipeEvaluator
from qtool.search.loop import History, Move, Proposer
from qtool.search.methods import ALL_ROWS
from qtool.search.recipes import Recipe

_NOTABLE_NOISE = 0.5  # below this, a probe is not worth its work
_MOST_LEFT = 0.5  # the batch must cause at least as much noise as all else


class BatchRows(Proposer[Recipe]):
    activity = "trying batches"

    def __init__(self, evaluator: RecipeEvaluator) -> None:
        self._evaluator = evaluator
        self._left: float | None = None  # the share of the noise that the samples have by themselves

    def probe(self, history: History[Recipe]) -> bool:
        best = history.best
        if self._left is not None or best.figures.noise < _NOTABLE_NOISE or ALL_ROWS in best.candidate.methods:
            return False
        self._left = self._evaluator.noise_left_unbatched(best.candidate)
        return True

    def propose(self, history: History[Recipe]) -> Iterator[Move[Recipe]]:
        recipe, now = history.best.candidate, history.best.figures
        if (left := self._left) is not None and left < _MOST_LEFT:
            rows = Recipe(recipe.methods | {ALL_ROWS}, recipe.settings)
            yield Move(rows, self._evaluator.recipes.figures(rows, now.noise * left, now.excess * left))
