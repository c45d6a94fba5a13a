"""Laying choices over each other, and writing them as a config."""

import dataclasses

import pytest

from qtool import InputError
from qtool.config.read import read_config
from qtool.config.schema import Choice, Choices
from qtool.config.write import config_text


def test_a_choice_laid_over_another_is_an_ordinary_choice():
    merged = Choice(smoothing=0, store=False).over(Choice(method="mse", smoothing=0.5, store=True))
    assert {merged} == {Choice(method="mse", smoothing=0, store=False)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        merged.method = "minmax"


def test_changed_choices_answer_anew_and_leave_the_old_ones_alone():
    old = Choices(Choice(method="mse"), {"a": Choice(store=True)})
    assert old.of("a") == Choice(method="mse", store=True) and old.of("b") == old.common
    assert old.with_nodes({"a": Choice(method="minmax")}).of("a") == Choice(method="minmax", store=True)
    assert old.with_common(Choice(method="entropy")).of("a") == Choice(method="entropy", store=True)
    assert old.of("a").method == "mse"


@pytest.mark.parametrize("name", ["a", 'a"b\\c', "line\nbreak\x7f", "名前"])
def test_a_saved_config_reads_back_and_takes_a_further_override(name, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('min_sqnr = 7\n[classes]\n"my.Cell" = "LSTM"\n[rules.Tanh]\npath = "share"\nunless = [{ a = 1 }]')
    config = read_config(path)
    text = config_text(config, Choices(config.layers, {name: Choice(smoothing=0.5)}))
    path.write_text(text + '[[override]]\nop = "Relu"\npath = "float"\n', encoding="utf-8")
    saved = read_config(path)
    assert [override.patterns for override in saved.overrides] == [{"name": name}, {"op": "Relu"}]
    assert saved == dataclasses.replace(config, overrides=saved.overrides, search_speed=False, search_fidelity=False)


def test_a_flag_is_checked_as_its_key_is():
    with pytest.raises(InputError, match=r"--min-sqnr: .* it must be a number from -1000 to 1000"):
        read_config("full", min_sqnr=1e9)
