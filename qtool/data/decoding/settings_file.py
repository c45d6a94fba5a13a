"""The JSON files that come with a model: preprocessor_config.json and tokenizer.json."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.files import opened, read_text
from qtool.limits import MAX_SETTINGS_BYTES


def read_settings(
    location: str | os.PathLike[str], usual_name: str, sections: Sequence[str] = ()
) -> tuple[Path, dict[str, Any]]:
    """The file's path, and its content or its first of the sections. A folder stands for its usual file."""
    path = Path(location, usual_name) if os.path.isdir(location) else Path(location)  # noqa: PTH112 (never raises)
    with opened(path):
        text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not JSON ({error})", f"give the model's {usual_name}") from error
    if not isinstance(settings, dict):
        raise InputError(path, "is not a JSON object", f"give the model's {usual_name}")
    return path, next((settings[name] for name in sections if isinstance(settings.get(name), dict)), settings)
