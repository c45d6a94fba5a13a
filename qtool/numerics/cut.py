"""The cheapest way to split things in two, when each pays for its side and for neighbours on the other side."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
_SOURCE, _SINK = 0, 1


def cheapest_side(extra: Mapping[T, float], across: Mapping[tuple[T, T], float]) -> set[T]:
    """The smallest set that costs least, as a minimum cut.

    A member pays its `extra`, which may be negative. `across[a, b]` is paid if `a` is a member and `b` is not.
    """
    numbers = {item: index for index, item in enumerate(extra, 2)}
    room: list[dict[int, int]] = [{} for _ in range(len(numbers) + 2)]

    def connect(start: int, end: int, cost: float) -> None:
        # Whole numbers, so that an edge is either full or not.
        room[start][end] = room[start].get(end, 0) + round(cost)
        room[end].setdefault(start, 0)

    for item, cost in extra.items():
        connect(*((numbers[item], _SINK, cost) if cost > 0 else (_SOURCE, numbers[item], -cost)))
    for (first, second), cost in across.items():
        connect(numbers[first], numbers[second], cost)
    while _SINK in (levels := _levels(room)):
        _fill_shortest_paths(room, levels)
    return {item for item, number in numbers.items() if number in levels}


def _levels(room: list[dict[int, int]]) -> dict[int, int]:
    levels, queue = {_SOURCE: 0}, deque([_SOURCE])
    while queue:
        here = queue.popleft()
        for there, free in room[here].items():
            if free and there not in levels:
                levels[there] = levels[here] + 1
                queue.append(there)
    return levels


def _fill_shortest_paths(room: list[dict[int, int]], levels: dict[int, int]) -> None:
    onward = {here: [there for there in room[here] if levels.get(there) == level + 1] for here, level in levels.items()}
    path = [_SOURCE]
    while path:
        here = path[-1]
        if here == _SINK:
            edges = list(pairwise(path))
            flow = min(room[start][end] for start, end in edges)
            for start, end in edges:
                room[start][end] -= flow
                room[end][start] += flow
            path = [_SOURCE]
        elif not onward[here]:
            path.pop()
            if path:
                onward[path[-1]].pop()
        elif room[here][onward[here][-1]]:
            path.append(onward[here][-1])
        else:
            onward[here].pop()
