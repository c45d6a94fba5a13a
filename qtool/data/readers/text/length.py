"""The number of tokens to which texts are cut, and the setting that says so."""

import bisect
import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from qtool.data.export import Settings, settings_beside
from qtool.errors import InputError

_NO_LIMIT = 1e9  # transformers writes 1e30 for a tokenizer that has none
_SHORT = 8  # any model that takes texts of open length takes this many tokens


class Limit(NamedTuple):
    tokens: int
    origin: str


_DEFAULT = Limit(512, "qtool's default")


def stated_limit(tokenizer: Settings, config: Settings, models: Sequence[Path]) -> Limit:
    """Return the limit of sentence-transformers, or else that of transformers, within the model's positions.

    The truncation in tokenizer.json is whatever the last call before saving asked for, and those libraries set their
    own. Only where none of their files is present does the tokenizer run alone, and cut by it.
    """
    places = [tokenizer.path, *models]
    sentence = _limit(settings_beside(places, "sentence_bert_config.json"), "max_seq_length")
    limits = [sentence or _limit(config, "model_max_length", "max_len")]
    with contextlib.suppress(InputError):  # a file of so common a name may be anything
        limits.append(_limit(settings_beside(places, "config.json"), "max_position_embeddings", "n_positions"))
    if stated := [limit for limit in limits if limit]:
        return min(stated, key=lambda limit: limit.tokens)
    saved = _limit(Settings(tokenizer.path, tokenizer.get("truncation") or {}), "max_length")
    if saved and (not config or saved.tokens > _DEFAULT.tokens):
        return Limit(saved.tokens, f"the truncation saved in {tokenizer.path.name}")
    return _DEFAULT


def _limit(settings: Settings, *keys: str) -> Limit | None:
    for key in keys:
        if settings.get(key) != math.inf and 1 <= (tokens := settings.numbers(key, 0)[0]) < _NO_LIMIT:
            return Limit(int(tokens), f"{key} in {settings.path.name}")
    return None


def limit_of_model(runs: Callable[[int], bool], longest: int) -> Limit | None:
    """Return the most tokens on which a model `runs`, if it fails on `longest`. No file need tell of its positions."""
    if longest <= _SHORT or runs(longest) or not runs(_SHORT):
        return None
    failing = bisect.bisect_left(range(longest), True, _SHORT + 1, key=lambda length: not runs(length))
    return Limit(failing - 1, "the most that the model runs on")
