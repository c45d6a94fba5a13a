"""Reading config files: what they extend, and the errors in them."""

import pytest

from qtool import InputError
from qtool.api.settings import load_config
from qtool.config.read import PRESETS, read_config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_snqr = 20", r"unknown key 'min_snqr'; did you mean 'min_sqnr'\?"),
        ("[layers]\nsmothing = 1", r"in \[layers\]; did you mean 'smoothing'\?"),
        ("[layers]\nsmoothing = 2", "a number from 0 to 1"),
        ("[layers]\nsmoothing = nan", "a number from 0 to 1"),
        ('[layers]\nmethod = "entropie"', r"did you mean 'entropy'\?"),
        ("[layers]\nmethod = [1]", "it must be"),
        ('[rules.Sigmod]\npath = "float"', r"did you mean 'Sigmoid'\?"),
        ('[rules.Conv]\npath = "flaot"', r"did you mean 'float'\?"),
        ("[rules.Tanh]\ndirect = true", "has no path"),
        ('[rules.Tanh]\npath = "observe"\nweights = [1]', "only one of 'weights' and 'layout'"),
        ('[rules.Conv]\npath = "share"', "has weights"),
        ('[rules.Tanh]\npath = "share"\nclamps = true', "only Relu and Clip"),
        ('[prepare]\nskip = ["gelus"]', r"did you mean 'gelu'\?"),
        ('[override]\nname = "a"', "two brackets"),
        ('[[override]]\nnmae = "a"', r"did you mean 'name'\?"),
        ('[[override]]\npath = "float"', "matches by nothing"),
        ('[[override]]\nname = "a"', "changes nothing"),
        ('[classes]\n"a.A" = "a.B"\n"a.B" = "a.C"\n"a.C" = "a.B"', "cycle: a.B -> a.C -> a.B"),
        ('[classes]\n"a.A" = "a.A"', "cycle: a.A -> a.A"),
        ('[classes]\n"a.A" = "FloatFunctionl"', r"did you mean 'FloatFunctional'\?"),
        ('[classes]\nLSTM = "FloatFunctional"', "gives the family 'LSTM' a base"),
        ('[classes]\nmy.Memory = "LSTM"', "class name in quotes"),
        ('extends = "ful"', r"did you mean 'full'\?"),
        ('extends = "config.toml"', "extends itself"),
        ("version = 99", "upgrade qtool"),
        ("[layers", "not valid TOML"),
        ("min_sqnr =\u00a020", r"not valid TOML .*'min_sqnr =\\xa020'"),
    ],
)
def test_a_fault_is_named_with_its_remedy(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.toml")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_the_whole_table(name):
    config = read_config(name)
    assert config.preset == name and config.rules.keys() == read_config("full").rules.keys()


def test_a_file_extends_another_beside_it_and_flags_win(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "full"\nmin_sqnr = 10\n[layers]\nmethod = "minmax"\nsmoothing = 1')
    (tmp_path / "top.toml").write_text('extends = "base.toml"\n[layers]\nsmoothing = 0.5')
    config = read_config(tmp_path / "top.toml", min_sqnr=30)
    assert (config.preset, config.layers.method, config.layers.smoothing) == ("full", "minmax", 0.5)
    assert (config.min_sqnr, read_config(tmp_path / "top.toml").min_sqnr) == (30, 10)
