"""What a reader is, and what it gives back."""

import bisect
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qtool.data.request import Request
from qtool.feeds import Feed

log = logging.getLogger("qtool")


class Item(NamedTuple):
    """One feed, or one sample with a batch axis of size 1. `where` names it in messages."""

    where: str
    arrays: Feed


@dataclass(frozen=True)
class Items:
    """All the items that a reader found. `read` decodes those at the given positions, which ascend."""

    count: int
    read: Callable[[Sequence[int]], Iterator[Item]]
    description: str
    are_samples: bool = True  # samples are grouped into batches; other items are ready feeds
    unbatched: frozenset[str] = frozenset()  # inputs that are the same for every sample of a batch
    padding: Mapping[str, float] = field(default_factory=dict)  # by input, the value that pads a short sample
    streams: Sequence[int] = ()  # items in each stream, if there are several
    sizes: Sequence[int] = ()  # samples in each item, if not 1
    sample_files: Sequence[Path] = ()
    given: Collection[str] = ()  # inputs that some item gives, though the first may not
    found: Sequence[Path] = ()  # files of settings that the reader found beside the model
    check: Callable[[Sequence[int]], None] | None = None  # checks the chosen items cheaply, before the long work


@dataclass(frozen=True)
class Reader:
    """The reader of one format. `read` gets the user's path, the format's files under it, and the request."""

    name: str
    read: Callable[[Path, Sequence[Path], Request], Items]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()  # the fields of DataOptions that it uses, beside those for any data
    signatures: tuple[bytes, ...] = ()  # how its files begin, for one that has no known suffix
    claims: Callable[[Path, Request], bool] = lambda path, request: True  # decides between readers of one suffix
    is_data: Callable[[Path], bool] = lambda path: True  # whether a file found in a folder is to be read
    may_be_labels: bool = False  # beside another format, its files are labels or captions


def positions_by_file(positions: Sequence[int], counts: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Given how many items each file has, yield the number of each file that is needed, and the positions within it."""
    offsets = [0, *itertools.accumulate(counts)]
    for number, group in itertools.groupby(positions, lambda position: bisect.bisect(offsets, position) - 1):
        yield number, [position - offsets[number] for position in group]
