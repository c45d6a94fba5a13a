"""Start-up, and what Windows does differently. Its documented behaviour is imitated, so these run anywhere."""

import errno
import os
import sys
import types
from pathlib import Path

import click
import pytest
from bad_luck import invoke, process

from qtool.cli import main
from qtool.cli.process import reader_has_left
from qtool.errors import InputError
from qtool.files import check_output

INTERRUPT_IMPORT = """
import sys
class Interrupter:
    def find_spec(self, name, *others):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
"""


@pytest.mark.parametrize("module", ["click", "qtool.errors"])
def test_ctrl_c_while_qtool_loads(module):
    done = process("inspect model.onnx", setup=INTERRUPT_IMPORT.format(module=module))
    assert (done.returncode, done.stderr) == (130, "")


def test_ctrl_c_while_the_flags_are_parsed(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(click.Path, "convert", interrupt)
    assert invoke("inspect model.onnx").exit_code == 130


def test_a_pattern_is_not_taken_for_files_on_windows(monkeypatch, capsys):
    monkeypatch.setattr("click.core.os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["qtool", "model.*"])
    with pytest.raises(SystemExit):
        main()
    assert "No such command 'model.*'" in capsys.readouterr().err


@pytest.mark.parametrize(("platform", "has_left"), [("win32", True), ("linux", False)])
def test_a_closed_pipe_is_an_invalid_argument_on_windows(monkeypatch, platform, has_left):
    monkeypatch.setattr(sys, "platform", platform)
    assert reader_has_left(OSError(errno.EINVAL, "Invalid argument")) == has_left


def test_a_folder_that_denies_writing_is_tried_once_on_windows(monkeypatch):
    tries = []

    def deny(path, *arguments):
        tries.append(path)
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="permission denied"):
        patch.setattr("tempfile._os", types.SimpleNamespace(**vars(os) | {"name": "nt", "open": deny}))
        patch.setattr(os, "open", deny)
        check_output(Path("out.onnx"))
    assert len(tries) == 1
