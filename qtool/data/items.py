"""What a reader is, and what it gives back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """All that a reader found. `read` yields the items at the given positions, which ascend."""

    count: int
    read: Callable[[Sequence[int]], Iterator[Item]]
    description: str
    are_samples: bool = True  # if so, they are grouped into batches
    unbatched: frozenset[str] = frozenset()  # inputs that are the same for every sample of a batch
    padding: Mapping[str, float] = field(default_factory=dict)  # what lengthens a short sample in a batch
    streams: Sequence[int] = ()  # items in each stream, if there are several
    sizes: Sequence[int] = ()  # samples in each item, unless the items are samples
    sample_files: Sequence[Path] = ()
    found: Sequence[Path] = ()  # files of settings that the reader found beside the model
    check: Callable[[Sequence[int]], None] | None = None  # a quick look at the chosen items, before the long work


@dataclass(frozen=True)
class Reader:
    """One format. `read` gets the path that the user gave, the format's files under it, and the request."""

    name: str
    read: Callable[[Path, Sequence[Path], Request], Items]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()  # the fields of DataOptions that it heeds, beside those for any data
    signatures: tuple[bytes, ...] = ()  # how its files begin, for one that has no known suffix
    claims: Callable[[Path, Request], bool] = lambda path, request: True  # where two readers share a suffix
    is_data: Callable[[Path], bool] = lambda path: True  # for a file that was found in a folder
    annotates: bool = False  # beside another format, its files are labels or captions


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
