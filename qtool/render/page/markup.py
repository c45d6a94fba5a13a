"""Building HTML so that every string is text unless it was made here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from qtool.analysis.wording import visible


class Markup(str):
    """A string that is already HTML."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """An element. In an attribute's name, `_` stands for `-` and a trailing one is dropped: `class_`, `aria_label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>" + ("" if name in ("meta", "input") else f"{_join(children)}</{name}>"))


def _attribute(value: str | float) -> str:
    return f"{value:.1f}" if isinstance(value, float) else escape(visible(str(value)))


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(visible(content))
    return "".join(map(_join, content or ()))
