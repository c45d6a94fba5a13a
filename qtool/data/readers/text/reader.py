"""Text as data: tokenized for a transformer, or as it is for a model that takes strings."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.data.export import find_tokenizer
from qtool.data.items import Item, Items, Reader, log
from qtool.data.readers.masks import mask_at_padding, mask_row, warn_if_ambiguous
from qtool.data.readers.tables import PARQUET_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, open_table
from qtool.data.readers.tables.lines import at_positions
from qtool.data.readers.text.length import Limit, limit_of_model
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


class _Encoder(NamedTuple):
    encode: Callable[[Sentence], Feed]
    description: str
    are_samples: bool
    padding: Mapping[str, float]
    check: Callable[[Iterable[Sentence]], None] = lambda sentences: None


def read_texts(root: Path, files: Sequence[Path], request: Request) -> Items:
    options = request.options
    takes_strings = request.usable[0].dtype.kind == "O"
    found = None if options.tokenizer or takes_strings else find_tokenizer(request.models)
    if not ((tokenizer := options.tokenizer or found) or takes_strings):
        raise InputError(root, "is read as text, which needs a tokenizer", "pass --tokenizer tokenizer.json")
    encoder = _as_tokens(tokenizer, root, request) if tokenizer else _as_strings(root, request)
    sources = [Sentences(path, options) for path in files]
    counts = [sum(1 for _ in source) for source in sources]

    def chosen(positions: Sequence[int]) -> Iterator[Sentence]:
        return at_positions(itertools.chain.from_iterable(sources), positions)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for sentence in chosen(positions):
            yield Item(sentence.where, encoder.encode(sentence))

    fields = f" in {' and '.join(map(repr, sources[0].fields))}" if sources[0].fields else ""
    return Items(
        sum(counts),
        read,
        f"{counted(sum(counts), 'text')}{fields}: {encoder.description}",
        are_samples=encoder.are_samples,
        padding=encoder.padding,
        streams=counts,
        sample_files=files if set(counts) == {1} else (),
        found=[found] if found else (),
        check=lambda positions: encoder.check(chosen(positions)),
    )


def _role(spec: InputSpec) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, spec.name, re.IGNORECASE)), "ids")


def _goes_with_ids(spec: InputSpec) -> bool:
    """Return whether text fills the input. An optional one that only has such a name, as a head mask, is left out."""
    if spec.is_optional and _role(spec) != "length":
        return _role(spec) != "ids" and len(spec.shape or ()) <= 2 and not re.search("head|cross|encoder_", spec.name)
    return _role(spec) != "ids"


def _as_tokens(location: str | os.PathLike[str], root: Path, request: Request) -> _Encoder:
    """Return an encoder of token ids, with the mask and the other inputs that go with them."""
    candidates = (spec for spec in request.usable if _role(spec) == "ids" and spec.dtype.kind in "iu")
    main = next((spec for spec in candidates if spec.shape is None or len(spec.shape) in (1, 2)), None)
    if main is None:
        fact = f"the model takes no token ids, only {show_inputs(request.usable)}"
        raise InputError("--tokenizer", fact, "drop the flag")
    fixed, asked = fixed_size(main, 0 if batch_axis(main) else -1), request.options.max_length
    if fixed and asked and asked > fixed:
        raise InputError("--max-length", f"the model takes exactly {fixed} tokens", "give at most that")
    check_size([fixed or 1], 8, main.name)
    given = Limit(asked, "--max-length") if asked else Limit(fixed, "the model's fixed length") if fixed else None
    tokenizer = Tokenizer(location, given, request.models)
    inputs = [spec for spec in request.usable if spec is main or _goes_with_ids(spec)]
    request.refuse_unfilled([spec.name for spec in inputs], root, "text")
    for spec in inputs:
        warn_if_ambiguous(spec)

    def encode(sentence: Sentence) -> Feed:
        ids, segments = tokenizer.encode(sentence.texts, sentence.where)
        if not ids:
            raise InputError(sentence.where, "gives no tokens", "remove it, or check --tokenizer")
        return arrays(ids, segments)

    def arrays(ids: list[int], segments: list[int]) -> Feed:
        gap = (fixed or len(ids)) - len(ids)
        rows = {
            "ids": ids + [tokenizer.pad_id] * gap,
            "segments": segments + [0] * gap,
            "positions": list(range(len(ids) + gap)),
        }
        feed = {}
        for spec in inputs:
            if (role := _role(spec)) == "length":
                feed[spec.name] = np.full([1] * len(spec.shape or ()), len(ids))
            elif role != "cache":  # `conform` adds an empty one, unless it is optional
                row = mask_row(spec, len(ids), len(ids) + gap) if role == "mask" else np.array(rows[role], np.int64)
                feed[spec.name] = row if len(spec.shape or ()) == 1 else np.expand_dims(row, batch_axis(spec))
        return feed

    def check(sentences: Iterable[Sentence]) -> None:
        """Lower the limit to what the model runs on, and say how many texts it cuts."""
        lengths, longest = [], list[int]()
        for sentence in sentences:
            ids, _ = tokenizer.encode_whole(sentence.texts, sentence.where)
            lengths.append(len(ids))
            longest = max(longest, ids, key=len)

        def runs(length: int) -> bool:
            # Only the first and the last token, so that one which the model lacks is not taken for a limit.
            return request.runs(arrays(longest[:1] * (length - 1) + longest[-1:], [0] * length))

        if not given:
            tokenizer.limit = limit_of_model(runs, min(len(longest), tokenizer.limit.tokens)) or tokenizer.limit
        most, origin = tokenizer.limit
        if cut := sum(length > most for length in lengths):
            fact = f"{cut:,} of {counted(len(lengths), 'text')} cut to {most} tokens ({origin})"
            fact += f"; the longest has {len(longest):,}"
            if asked:
                log.info("data: %s", fact)
            else:
                log.warning("%s%s", fact, "" if fixed else ". If your program cuts elsewhere, pass --max-length")

    description = f"{tokenizer.path.name}, at most {tokenizer.limit.tokens} tokens"
    description += f", padded to {fixed}" if fixed else ""
    padding = {spec.name: tokenizer.pad_id if spec is main else mask_at_padding(spec) for spec in inputs}
    return _Encoder(encode, description, main.shape is None or len(main.shape) > 1, padding, check)


def _as_strings(root: Path, request: Request) -> _Encoder:
    main = request.usable[0]
    request.refuse_unfilled([main.name], root, "text")
    shape = [1] * (1 if main.shape is None else len(main.shape))

    def encode(sentence: Sentence) -> Feed:
        return {main.name: np.full(shape, " ".join(sentence.texts), object)}

    return _Encoder(encode, "as strings", bool(shape), {})


def _is_tokenized(path: Path, request: Request) -> bool:
    """Return whether a Parquet file holds token ids, and either has no text or no tokenizer to make them from."""
    options = request.options
    if options.tokenizer or path.suffix.lower() not in PARQUET_SUFFIXES:
        return False
    table = open_table(path, (), options)
    if options.columns:
        return options.columns[0] in table.vectors
    has_text = any(column not in table.numeric for column in table.columns)
    return "input_ids" in table.vectors and not (has_text and find_tokenizer(request.models))


def _is_text(path: Path, request: Request) -> bool:
    if _is_tokenized(path, request):
        return False
    wanted = request.by_position()[0]
    takes_tokens = any(spec.name in ("input_ids", "attention_mask") for spec in request.usable)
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
