"""The manual's links lead somewhere, and its pages keep up with the code."""

import dataclasses
import re
from pathlib import Path

import pytest

import qtool
from qtool.api.settings import load_config
from qtool.cli import main
from qtool.config.read import PRESETS
from qtool.config.schema import Choice, Profile, Rule, setting_fields
from qtool.formats.registry import LAYER_FORMATS
from qtool.passes.pipeline import REWRITE_NAMES
from qtool.programs.criteria import ProgramResult

ROOT = Path(__file__).parents[2]
PAGES = [page for folder in (".", "docs", "samples", "benchmarks") for page in sorted((ROOT / folder).glob("*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def examples_of(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def unexplained(words, page):
    """Return the words that the page does not have in backticks."""
    return sorted(set(words) - set(re.findall(r'`[\["]?([\w-]+)[\]"]?`', prose_of(ROOT / "docs" / page))))


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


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


def test_the_readme_leads_to_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_config_key_preset_and_format_is_explained():
    keys = [key for section in setting_fields().values() for key in section]
    fields = [*vars(Choice()), *vars(Rule()), *Profile.__struct_fields__]
    assert unexplained([*keys, *fields, *PRESETS, *(known.name for known in LAYER_FORMATS)], "config.md") == []


def test_every_rewrite_is_explained():
    assert unexplained(REWRITE_NAMES, "rewrites.md") == []


def test_every_field_of_a_result_is_explained():
    results = qtool.QuantizeResult, qtool.CalibrateResult, qtool.RecordResult, qtool.MeasureResult
    results += qtool.FolderResult, ProgramResult
    assert unexplained([field.name for result in results for field in dataclasses.fields(result)], "python.md") == []


def test_every_flag_is_explained():
    manual = "".join(prose_of(page) for page in (ROOT / "docs").glob("*.md"))
    flags = {flag for command in main.commands.values() for flag in flags_of(command) if flag.startswith("--")}
    assert flags - set(re.findall(r"--[\w-]+", manual)) - {"--output"} == set()  # the manual writes it as -o


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_example_commands_have_only_flags_that_exist(page):
    script = "".join(examples_of(ROOT / page, "sh|bash")).replace("\\\n", "")
    calls = re.findall(r"^ *qtool (\w+)([^|#\n]*)", script, re.MULTILINE)
    assert calls
    for name, arguments in calls:
        assert set(re.findall(r" (--?\w[\w-]*)", arguments)) <= flags_of(main.commands[name]), arguments


@pytest.mark.parametrize("page", ["config.md", "guide.md"])
def test_the_example_configs_are_read(page):
    examples = examples_of(ROOT / "docs" / page, "toml")
    assert examples
    for text in examples:
        Path("config.toml").write_text(text)
        assert load_config("config.toml").files == (Path("config.toml"),)
