"""Signs of life without a terminal. The clock is the test's own."""

import threading

import pytest

from qtool import progress
from qtool.cli import progress_lines
from qtool.cli.console import reporting
from qtool.cli.progress_lines import ProgressLines


class Log:
    def __init__(self):
        self.now, self.lines = 0.0, []
        self.display = ProgressLines(lambda text: self.lines.extend(text.splitlines()), lambda: self.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.display.tick()


@pytest.fixture
def log():
    with progress.shown_by((log := Log()).display):
        yield log


def test_a_short_run_prints_nothing_and_a_longer_one_every_stage(log):
    with progress.stage("loading", 0.1):
        log.wait(2)
    with progress.stage("searching", 0.8):
        log.wait(2)
        assert log.lines == []
        log.wait(6)
    with progress.stage("writing", 0.1):
        assert log.lines == ["[0:00] loading", "[0:02] searching, about 18 s left", "[0:10] writing, about 1 s left"]


def test_a_long_loop_gives_a_line_at_least_every_30_seconds_and_measures_its_stage(log):
    with progress.stage("calibrating", 0.5):
        for _ in progress.track(range(10), "calibrating", 10):
            before = len(log.lines)
            log.wait(30)
            assert 1 <= len(log.lines) - before <= 2
    assert "[3:05] calibrating (7 of 10), about 7 min left" in log.lines


def test_a_stage_that_knows_how_much_it_has_done_is_asked(log):
    with progress.stage("searching", 1, lambda: log.now / 80):
        log.wait(25)
    assert log.lines[-1] == "[0:25] searching, about 55 s left"


def test_a_stage_inside_another_has_its_share_of_that(log):
    with progress.stage("searching", 0.5):
        with progress.stage("probing", 0.5):
            log.wait(10)
        with progress.stage("confirming", 0.5):
            assert log.lines[-1] == "[0:10] confirming, about 30 s left"


def test_a_line_comes_while_the_run_is_inside_one_call():
    written, now = threading.Event(), [0.0]
    with ProgressLines(lambda _: written.set(), lambda: now[0]).ticking():
        now[0] = 30.0
        assert written.wait(60)


@pytest.mark.parametrize("quiet", [False, True])
def test_lines_go_to_standard_error_unless_quiet(quiet, capsys, monkeypatch):
    monkeypatch.setattr(progress_lines, "SILENT_SECONDS", 0)
    with reporting(quiet), progress.stage("loading", 1):
        pass
    out, err = capsys.readouterr()
    assert out == "" and (err == "" if quiet else err.endswith("] loading\n"))
