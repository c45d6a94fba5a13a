"""A tokenizer.json, run by the optional `tokenizers` package, whose interface changed at version 1.0."""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from qtool.data.export import read_settings, settings_beside
from qtool.data.readers.text.length import Limit, stated_limit
from qtool.errors import InputError
from qtool.files import refusing

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>")


class Tokenizer:
    """Cuts texts to `limit`, which is the given one or else the one that the export states. Never pads."""

    def __init__(self, location: str | os.PathLike[str], limit: Limit | None, models: Sequence[Path]) -> None:
        remedy = "install qtool with its extra 'text', or run: pip install tokenizers"
        with refusing("--tokenizer", "needs the package 'tokenizers'", remedy, ImportError):
            import tokenizers
        self._parse = tokenizers.Tokenizer.from_str
        self._settings = settings = read_settings(location, "tokenizer.json")
        self.path = settings.path
        if "model" not in settings:
            raise InputError(self.path, "holds no vocabulary", "give tokenizer.json, not tokenizer_config.json")
        config = settings_beside([self.path], "tokenizer_config.json")
        self._encoders: dict[int | None, Any] = {}
        with self._refusing("is not a usable tokenizer"):
            truncation, padding = settings.get("truncation") or {}, settings.get("padding") or {}
            self.limit = limit or stated_limit(settings, config, models)
            self._side = str(config.get("truncation_side") or truncation.get("direction") or "right").capitalize()
            # Decoders often have no padding token. The mask hides whichever stands in for it.
            tokens = filter(None, [_token(config, "pad_token"), *_PAD_TOKENS, _token(config, "eos_token")])
            pad_ids = [padding.get("pad_id"), *map(self._encoder(None).token_to_id, tokens), 0]
            self.pad_id = int(next(pad_id for pad_id in pad_ids if pad_id is not None))

    def encode(self, texts: tuple[str, ...], where: str) -> tuple[list[int], list[int]]:
        """Return the token ids of a text or a pair, and the segment of each."""
        most = self.limit.tokens
        ids, segments = self.encode_whole(texts, where)
        if len(ids) > most:  # only the tokenizer knows how to keep its special tokens, and to share the cut in a pair
            ids, segments = self._encode(texts, where, most)
        return ids[:most], segments[:most]

    def encode_whole(self, texts: tuple[str, ...], where: str) -> tuple[list[int], list[int]]:
        return self._encode(texts, where, None)

    def _encode(self, texts: tuple[str, ...], where: str, most: int | None) -> tuple[list[int], list[int]]:
        with self._refusing(f"cannot encode {where}"):
            encoding = self._encoder(most).encode_batch([texts if len(texts) == 2 else texts[0]])[0]
        return encoding.ids, encoding.type_ids

    def _encoder(self, most: int | None) -> Any:
        if most not in self._encoders:
            cut = most and {"direction": self._side, "max_length": most, "strategy": "LongestFirst", "stride": 0}
            loaded: Any = self._parse(json.dumps(self._settings | {"truncation": cut, "padding": None}))
            self._encoders[most] = loaded.compile() if hasattr(loaded, "compile") else loaded
        return self._encoders[most]

    def _refusing(self, fact: str) -> AbstractContextManager[None]:
        # A Rust panic is not an Exception.
        return refusing(self.path, fact, "give the model's tokenizer.json", BaseException)


def _token(config: dict[str, Any], key: str) -> str | None:
    token = config.get(key)
    return token.get("content") if isinstance(token, dict) else token
