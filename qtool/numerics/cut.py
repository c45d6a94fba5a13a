"""The cheapest way to split things in two, when each pays for its side and for neighbours on the other side."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
_SOURCE, _SINK = 0, 1
_FEW_NEIGHBOURS = 8  # an item with more is not looked at again each time that it loses one


def cheapest_side(extra: Mapping[T, float], across: Mapping[tuple[T, T], float]) -> set[T]:
    """Return the smallest set of items that costs least, found as a minimum cut.

    A member pays its `extra`, which may be negative. `across[a, b]` is paid if `a` is a member and `b` is not.
    """
    # Whole numbers, so that an edge is either full or not.
    own = {item: round(cost) for item, cost in extra.items()}
    links: dict[T, dict[T, tuple[int, int]]] = {item: {} for item in extra}
    for (first, second), cost in across.items():
        if first != second:
            _link(links, first, second, round(cost), 0)
    removed = _reduce(own, links)
    members = {item for part in _parts(links) for item in _minimum_cut(part, own, links)}
    for item, cost, neighbours in reversed(removed):
        if _cost_of_joining(cost, neighbours, members) < 0:
            members.add(item)
    return members


def _link(links: dict[T, dict[T, tuple[int, int]]], first: T, second: T, outward: int, inward: int) -> None:
    """Add a cost between two items. `links[a][b]` holds what is paid with only `a` a member, and with only `b`."""
    before = links[first].get(second, (0, 0))
    links[first][second] = before[0] + outward, before[1] + inward
    links[second][first] = before[1] + inward, before[0] + outward


def _cost_of_joining(cost: int, neighbours: Mapping[T, tuple[int, int]], members: Collection[T]) -> int:
    return cost + sum(-inward if other in members else outward for other, (outward, inward) in neighbours.items())


def _reduce(
    own: dict[T, int], links: dict[T, dict[T, tuple[int, int]]]
) -> list[tuple[T, int, dict[T, tuple[int, int]]]]:
    """Remove each item whose side is certain or that has at most two neighbours, and move its cost to those.

    That leaves little or nothing of a network's chains and branches, in time that follows their size.
    """
    removed, waiting = [], dict.fromkeys(own)
    while waiting:
        item, _ = waiting.popitem()
        cost, neighbours = own[item], links[item]
        never = _cost_of_joining(cost, neighbours, neighbours) >= 0
        always = _cost_of_joining(cost, neighbours, ()) < 0
        if not (never or always or len(neighbours) <= 2):
            continue
        removed.append((item, own.pop(item), links.pop(item)))
        for other, (outward, inward) in neighbours.items():
            del links[other][item]
            own[other] += -outward if always else inward
            if len(links[other]) <= _FEW_NEIGHBOURS:
                waiting[other] = None
        if not (never or always):
            # The neighbours have paid as if it stayed out. They get back what it saves by following them in.
            first, last = next(iter(neighbours)), next(reversed(neighbours))
            with_first, with_last, with_both = (
                min(_cost_of_joining(cost, neighbours, members), 0) for members in ((first,), (last,), neighbours)
            )
            own[first] += with_both - (with_last if first != last else 0)
            if first != last:
                own[last] += with_last
                _link(links, first, last, with_first + with_last - with_both, 0)
    return removed


def _parts(links: Mapping[T, Mapping[T, object]]) -> Iterator[list[T]]:
    seen: set[T] = set()
    for start in links:
        if start not in seen:
            seen.add(start)
            part = [start]
            for item in part:
                part += (found := [other for other in links[item] if other not in seen])
                seen.update(found)
            yield part


def _minimum_cut(part: list[T], own: Mapping[T, int], links: Mapping[T, Mapping[T, tuple[int, int]]]) -> set[T]:
    numbers = {item: index for index, item in enumerate(part, 2)}
    room: list[dict[int, int]] = [{} for _ in range(len(numbers) + 2)]

    for item, number in numbers.items():
        start, end = (number, _SINK) if own[item] > 0 else (_SOURCE, number)
        room[start][end], room[end][start] = abs(own[item]), 0
        room[number] |= {numbers[other]: outward for other, (outward, _) in links[item].items()}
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
