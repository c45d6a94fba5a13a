"""The manual's links lead somewhere, and its page on configs keeps up with the code."""

import re
from pathlib import Path

import pytest

from qtool.api.settings import load_config
from qtool.config.read import PRESETS
from qtool.config.schema import Choice, Rule, setting_fields
from qtool.formats.registry import LAYER_FORMATS

ROOT = Path(__file__).parents[2]
PAGES = [page for folder in (".", "docs", "samples", "benchmarks") for page in sorted((ROOT / folder).glob("*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_resolves(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link)] == []


def test_every_config_key_preset_and_format_is_explained():
    keys = [key for section in setting_fields().values() for key in section]
    words = [*keys, *vars(Choice()), *vars(Rule()), *PRESETS, *(known.name for known in LAYER_FORMATS)]
    explained = re.findall(r'`[\["]?([\w-]+)[\]"]?`', prose_of(ROOT / "docs/config.md"))
    assert sorted(set(words) - set(explained)) == []


def test_the_example_configs_are_read():
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/config.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for text in examples:
        Path("config.toml").write_text(text)
        assert load_config("config.toml").files == (Path("config.toml"),)
