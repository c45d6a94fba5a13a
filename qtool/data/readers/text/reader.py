"""Text as data: tokenized for a transformer, or as it is for a model that takes strings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.export import find_tokenizer
from qtool.data.items import Item, Items, Reader
from qtool.data.readers.masks import mask_at_padding, mask_row, warn_if_ambiguous
from qtool.data.readers.tables import TABLE_SUFFIXES, TEXT_SUFFIXES
from qtool.data.readers.tables.lines import at_positions
from qtool.data.readers.text.sentences import JSON_SUFFIXES, Sentence, Sentences
from qtool.data.readers.text.tokenizer import Tokenizer
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, check_size, fixed_size, show_inputs
from qtool.errors import InputError, counted
from qtool.feeds import Feed, InputSpec

_ROLES = {
    "cache": "^past",
    "mask": "mask|key_?pad",
    "segments": "type|segment",
    "positions": "position",
    "length": "len",
}


def read_texts(root: Path, files: Sequence[Path], request: Request) -> Items:
    options = request.options
    takes_strings = request.wanted[0].dtype.kind == "O"
    found = None if options.tokenizer or takes_strings else find_tokenizer(request.models)
    if tokenizer := options.tokenizer or found:
        encoder: _Tokens | _Strings = _Tokens(Tokenizer(tokenizer, _max_length(request)), root, request)
    elif takes_strings:
        encoder = _Strings(root, request)
    else:
        raise InputError(root, "is read as text, which needs a tokenizer", "pass --tokenizer tokenizer.json")
    sources = [Sentences(path, options) for path in files]
    counts = [sum(1 for _ in source) for source in sources]

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for sentence in at_positions(itertools.chain.from_iterable(sources), positions):
            yield Item(sentence.where, encoder.encode(sentence))

    fields = f" in {' and '.join(map(repr, sources[0].fields))}" if sources[0].fields else ""
    batched = encoder.main.shape is None or len(encoder.main.shape) > (1 if tokenizer else 0)
    return Items(
        sum(counts),
        read,
        f"{counted(sum(counts), 'text')}{fields}: {encoder.description}",
        are_samples=batched,
        padding=encoder.padding,
        streams=counts,
        sample_files=files if set(counts) == {1} else (),
        found=[found] if found else (),
    )


def _role(spec: InputSpec) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, spec.name, re.IGNORECASE)), "ids")


def _fixed_length(spec: InputSpec) -> int | None:
    return fixed_size(spec, 0 if batch_axis(spec) else -1)


def _ids_input(request: Request) -> InputSpec | None:
    candidates = (spec for spec in request.wanted if _role(spec) == "ids" and spec.dtype.kind in "iu")
    return next((spec for spec in candidates if spec.shape is None or len(spec.shape) in (1, 2)), None)


def _max_length(request: Request) -> int | None:
    ids, asked = _ids_input(request), request.options.max_length
    fixed = _fixed_length(ids) if ids else None
    if fixed and asked and asked > fixed:
        raise InputError("--max-length", f"the model takes exactly {fixed} tokens", "give at most that")
    return asked or fixed


class _Tokens:
    """Encodes a text as token ids, with the mask and the other inputs that go with them."""

    def __init__(self, tokenizer: Tokenizer, root: Path, request: Request) -> None:
        if (main := _ids_input(request)) is None:
            fact = f"the model takes no token ids, only {show_inputs(request.wanted)}"
            raise InputError("--tokenizer", fact, "drop the flag")
        self.main, self._tokenizer, self._length = main, tokenizer, _fixed_length(main)
        check_size([self._length or 1], 8, main.name)
        self._inputs = [spec for spec in request.wanted if spec is main or _role(spec) != "ids"]
        request.refuse_unfilled([spec.name for spec in self._inputs], root, "text")
        self.padding = {spec.name: tokenizer.pad_id if spec is main else mask_at_padding(spec) for spec in self._inputs}
        for spec in self._inputs:
            warn_if_ambiguous(spec)
        self.description = f"{tokenizer.path.name}, at most {tokenizer.max_length} tokens"
        self.description += f", padded to {self._length}" if self._length else ""

    def encode(self, sentence: Sentence) -> Feed:
        ids, segments = self._tokenizer.encode(sentence.texts, sentence.where)
        if not ids:
            raise InputError(sentence.where, "gives no tokens", "remove it, or check --tokenizer")
        gap = (self._length or len(ids)) - len(ids)
        rows = {
            "ids": ids + [self._tokenizer.pad_id] * gap,
            "segments": segments + [0] * gap,
            "positions": list(range(len(ids) + gap)),
        }
        feed = {}
        for spec in self._inputs:
            if (role := _role(spec)) == "cache":
                feed[spec.name] = _empty_cache(spec)
            elif role == "length":
                feed[spec.name] = np.full([1] * len(spec.shape or ()), len(ids))
            else:
                row = mask_row(spec, len(ids), len(ids) + gap) if role == "mask" else np.array(rows[role], np.int64)
                feed[spec.name] = row if len(spec.shape or ()) == 1 else np.expand_dims(row, batch_axis(spec))
        return feed


def _empty_cache(spec: InputSpec) -> np.ndarray:
    """Return a decoder's past keys or values as they are before its first step."""
    sizes = enumerate(spec.shape or ())
    shape = [size if isinstance(size, int) else int(axis == batch_axis(spec)) for axis, size in sizes]
    check_size(shape, spec.dtype.itemsize, spec.name)
    return np.zeros(shape, spec.dtype)


class _Strings:
    """Encodes a text for a model that takes strings."""

    def __init__(self, root: Path, request: Request) -> None:
        self.main, self.description = request.wanted[0], "as strings"
        self.padding: dict[str, float] = {}
        request.refuse_unfilled([self.main.name], root, "text")

    def encode(self, sentence: Sentence) -> Feed:
        rank = 1 if self.main.shape is None else len(self.main.shape)
        return {self.main.name: np.full([1] * rank, " ".join(sentence.texts), object)}


def _is_text(path: Path, request: Request) -> bool:
    wanted = request.wanted
    takes_tokens = any(spec.name in ("input_ids", "attention_mask") for spec in wanted)
    takes_strings = len(wanted) == 1 and wanted[0].dtype.kind == "O"
    return bool(request.options.tokenizer) or takes_tokens or takes_strings or path.suffix.lower() in JSON_SUFFIXES


TEXT = Reader(
    "text",
    read_texts,
    (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *JSON_SUFFIXES),
    ("tokenizer", "max_length", "columns", "header"),
    claims=_is_text,
    is_data=lambda path: path.suffix.lower() != ".json",  # in a folder, those are settings
    may_be_labels=True,
)
