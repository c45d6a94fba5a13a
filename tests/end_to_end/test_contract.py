"""What a release offered, every later one offers. Never take a line out of a contract in `stored/`."""

from pathlib import Path

import pytest
from contract import STORED, SURVEYS, lay_out

from qtool.api.settings import load_config


def lines_of(pattern):
    return [line for path in STORED.glob(pattern) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("kinds", SURVEYS, ids="-".join)
def test_nothing_that_a_release_offered_is_gone(kinds):
    lay_out()
    promised = {fact for fact in lines_of("contract-*.txt") if fact.split()[0] in kinds}
    assert promised
    offered = set(SURVEYS[kinds]())
    offered |= {fact.partition(" is a ")[0] for fact in offered}  # a JSON key that was null may now have a value
    assert sorted(promised - offered) == []


def test_every_config_key_and_word_of_a_release_is_still_read():
    configs = lines_of("config-keys-*.txt")
    assert configs
    for text in configs:
        Path("config.toml").write_text(text)
        assert load_config("config.toml").files == (Path("config.toml"),), text
