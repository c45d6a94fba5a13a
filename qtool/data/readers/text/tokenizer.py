"""A tokenizer.json, run by the optional `tokenizers` package, whose interface changed at version 1.0."""

import json
import os
from contextlib import AbstractContextManager
from typing import Any

from qtool.data.export import read_settings
from qtool.errors import InputError
from qtool.files import refusing

_DEFAULT_MAX_LENGTH = 512
_NO_LIMIT = 1e9  # transformers writes 1e30 for a tokenizer that has none
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>")


class Tokenizer:
    """Cuts texts to `max_length`, or else to the limit in the file or its tokenizer_config.json. Never pads."""

    def __init__(self, location: str | os.PathLike[str], max_length: int | None) -> None:
        remedy = "install qtool with its extra 'text', or run: pip install tokenizers"
        with refusing("--tokenizer", "needs the package 'tokenizers'", remedy, ImportError):
            import tokenizers
        settings = read_settings(location, "tokenizer.json")
        self.path = settings.path
        if "model" not in settings:
            raise InputError(self.path, "holds no vocabulary", "give tokenizer.json, not tokenizer_config.json")
        beside = self.path.with_name("tokenizer_config.json")
        config: dict[str, Any] = read_settings(beside, beside.name) if beside.exists() else {}
        with self._refusing("is not a usable tokenizer"):
            truncation, padding = settings.get("truncation") or {}, settings.get("padding") or {}
            limits = [truncation.get("max_length"), _limit(config)]
            self.max_length = int(max_length or min(filter(None, limits), default=_DEFAULT_MAX_LENGTH))
            side = str(config.get("truncation_side") or truncation.get("direction") or "right").capitalize()
            cut = {"direction": side, "max_length": self.max_length, "strategy": "LongestFirst", "stride": 0}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(settings | {"truncation": cut, "padding": None}))
            self._encoder = loaded.compile() if hasattr(loaded, "compile") else loaded
            # Decoders often have no padding token. The mask hides whichever stands in for it.
            tokens = filter(None, [_token(config, "pad_token"), *_PAD_TOKENS, _token(config, "eos_token")])
            pad_ids = [padding.get("pad_id"), *map(self._encoder.token_to_id, tokens), 0]
            self.pad_id = int(next(pad_id for pad_id in pad_ids if pad_id is not None))

    def encode(self, texts: tuple[str, ...], where: str) -> tuple[list[int], list[int]]:
        """Return the token ids of a text or a pair, and the segment of each."""
        with self._refusing(f"cannot encode {where}"):
            encoding = self._encoder.encode_batch([texts if len(texts) == 2 else texts[0]])[0]
        return encoding.ids[: self.max_length], encoding.type_ids[: self.max_length]

    def _refusing(self, fact: str) -> AbstractContextManager[None]:
        # A Rust panic is not an Exception.
        return refusing(self.path, fact, "give the model's tokenizer.json", BaseException)


def _limit(config: dict[str, Any]) -> int | None:
    limit = float(config.get("model_max_length") or config.get("max_len") or 0)
    return int(limit) if 1 <= limit < _NO_LIMIT else None


def _token(config: dict[str, Any], key: str) -> str | None:
    token = config.get(key)
    return token.get("content") if isinstance(token, dict) else token
