"""Choosing a rung for each group so that the objective is least, on the assumption that prices and noise add up."""

from collections.abc import Collection, Sequence

import numpy as np

from qtool.search.objective import SIZE_WEIGHT, Figures, beats, cost

# Prices miss some of what a change of format costs. Moving every group counts as this much more time.
_TOLL = 0.05


class Knapsack:
    """`start` has the time and size with every group on its lowest rung.

    For each group and each rung that it may take, `prices` has what it adds to those two, and `noise` has each
    output's noise. `per_noise` turns an output's noise into its distance from the goals. `last_resorts` are the groups
    and rungs that are taken only while a goal is missed.
    """

    def __init__(
        self,
        start: tuple[float, float],
        prices: Sequence[Sequence[tuple[float, float]]],
        noise: Sequence[Sequence[np.ndarray]],
        per_noise: np.ndarray,
        size_weight: float = SIZE_WEIGHT,
        last_resorts: Collection[tuple[int, int]] = (),
    ) -> None:
        self._size_weight = size_weight
        (self.time, self._size), self._per_noise, self._groups = start, per_noise, np.arange(len(noise))
        self.tops = np.array([len(own) - 1 for own in noise])
        # A short ladder repeats its top rung, from which there is nothing to gain.
        rungs = [[min(rung, len(own) - 1) for rung in range(max(map(len, noise)))] for own in noise]
        self._noise = np.array([[own[rung] for rung in row] for own, row in zip(noise, rungs, strict=True)])
        self._prices = np.array([[own[rung] for rung in row] for own, row in zip(prices, rungs, strict=True)], float)
        self._prices[..., 0] += (np.array(rungs) > 0) * _TOLL * self.time / len(noise)
        self._for_goals = np.array([[(at, rung) in last_resorts for rung in row] for at, row in enumerate(rungs)])

    def solve(self) -> np.ndarray:
        """Return the best of the greedy choices, less the steps that later steps made needless."""
        rungs = np.zeros_like(self._groups)
        best, best_figures, steps = rungs.copy(), self._figures(rungs), []
        while step := self._best_step(rungs, self._closed(rungs)):
            group, rung = step
            steps.append((group, rungs[group], rung))
            rungs[group] = rung
            if beats(figures := self._figures(rungs), best_figures):
                best, best_figures = rungs.copy(), figures
        for group, before, after in reversed(steps):
            if best[group] == after:
                best[group] = before
                figures = self._figures(best)
                if cost(figures) <= cost(best_figures) or (figures.meets_goals and self._for_goals[group, after]):
                    best_figures = figures
                else:
                    best[group] = after
        return best

    def path(self) -> list[Figures]:
        """Return the figures after each greedy step."""
        rungs = np.zeros_like(self._groups)
        figures = [self._figures(rungs)]
        while step := self._best_step(rungs, np.zeros_like(self._for_goals)):
            rungs[step[0]] = step[1]
            figures.append(self._figures(rungs))
        return figures

    def next_steps(self, rungs: np.ndarray, count: int) -> list[np.ndarray]:
        """Return these rungs with one group a rung higher, for each of the groups where that removes most noise."""
        higher = np.minimum(rungs + 1, self._noise.shape[1] - 1)
        removed = (self._noise[self._groups, rungs] - self._noise[self._groups, higher]).max(axis=1)
        removed *= ~self._closed(rungs)[self._groups, higher]
        groups = np.argsort(-removed, kind="stable")[:count]
        return [rungs + (self._groups == group) for group in groups if removed[group] > 0]

    def shares(self) -> np.ndarray:
        """Return each group's largest share of an output's noise, with all groups on their lowest rungs."""
        lowest = self._noise[:, 0]
        return (lowest / np.maximum(lowest.sum(axis=0), 1e-30)).max(axis=1)

    def needed(self, rungs: np.ndarray) -> np.ndarray:
        """Return for each group whether a goal would be missed if it alone were back on its lowest rung."""
        chosen = self._noise[self._groups, rungs]
        return ((chosen.sum(axis=0) - chosen + self._noise[:, 0]) * self._per_noise).max(axis=1) > 1

    def _figures(self, rungs: np.ndarray) -> Figures:
        time, size = self._prices[self._groups, rungs].sum(axis=0)
        noise = self._noise[self._groups, rungs].sum(axis=0)
        excess = (noise * self._per_noise).max()
        return Figures(self.time + time, self._size + size, noise.max(), excess, self._size_weight)

    def _closed(self, rungs: np.ndarray) -> np.ndarray:
        return self._for_goals & self._figures(rungs).meets_goals

    def _best_step(self, rungs: np.ndarray, closed: np.ndarray) -> tuple[int, int] | None:
        """Return the group and higher rung that remove the most noise for their price, from the worst outputs most."""
        noise, prices = self._noise[self._groups, rungs], self._prices[self._groups, rungs]
        total = noise.sum(axis=0)
        scale = self._per_noise if (total * self._per_noise).max() > 1 else 1.0
        weights = (total * scale / max((total * scale).max(), 1e-30)) ** 2 * scale
        removed = (noise[:, None] - self._noise) @ weights
        price = (self._prices - prices[:, None]) @ [1, self._size_weight]
        # Rounding can make a repeated top rung look a little better than the real one.
        steps = np.arange(removed.shape[1])
        worth = removed / np.maximum(price, 1e-9) * ((steps > rungs[:, None]) & (steps <= self.tops[:, None]) & ~closed)
        group, rung = divmod(int(worth.argmax()), worth.shape[1])
        return (group, rung) if worth[group, rung] > 0 else None
