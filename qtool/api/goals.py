"""Checking the user's goals, and loading the labels and the metric function that they refer to."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from qtool.calibration.statistics import Calibration
from qtool.config.schema import Config
from qtool.data.labels import read_labels
from qtool.data.scripts import load_function
from qtool.errors import InputError
from qtool.feeds import Feeds
from qtool.metrics.own import MetricFunction, OwnMetric


class GoalOptions(TypedDict, total=False):
    """The keywords that `quantize` and `inspect` share, beside `min_sqnr`."""

    min_agreement: float | None
    min_neighbours: float | None
    max_kl: float | None
    labels: str | os.PathLike[str] | None
    max_accuracy_drop: float | None
    metric: str | MetricFunction | None
    max_metric_drop: float | None
    output_kinds: Mapping[str, str] | None
    compare: str | None
    tolerance: float | None
    score: str | None


def as_settings(options: GoalOptions) -> dict[str, Any]:
    """Return the keywords as flags for `load_config`. A metric that is a function is left out: a config holds text."""
    if unknown := set(options) - set(GoalOptions.__annotations__):
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    labels, metric, kinds = options.get("labels"), options.get("metric"), options.get("output_kinds")
    plain = {"labels": labels and os.fspath(labels), "metric": None if callable(metric) else metric}
    return {**options, **plain, "output_kinds": dict(kinds) if kinds else None}


def own_metric(config: Config, options: GoalOptions, outputs: list[str]) -> OwnMetric | None:
    given = options.get("metric")
    if callable(given):
        return OwnMetric(f"{getattr(given, '__name__', 'metric')}()", given, tuple(outputs))
    if config.metric is None:
        if config.max_metric_drop is not None:
            raise InputError(
                "--max-metric-drop", "needs a metric", "add --metric FILE.py:FUNCTION, or --score with a command"
            )
        return None
    script, name = _script_and_name(config.metric)
    function = load_function(script, name, "function(outputs, reference, feed) that returns a number")
    return OwnMetric(f"{script.name}:{name}", function, tuple(outputs))


def goal_files(config: Config) -> list[Path]:
    """Return the files of the labels and the metric, which no output may overwrite."""
    return [
        *([Path(config.labels)] if config.labels else []),
        *([_script_and_name(config.metric)[0]] if config.metric else []),
    ]


def _script_and_name(metric: str) -> tuple[Path, str]:
    script, _, name = metric.rpartition(":")
    return (Path(script), name) if script.lower().endswith(".py") else (Path(metric), "")


def labels_by_position(config: Config, feeds: Feeds) -> dict[int, int]:
    if config.labels is None:
        return {}
    return dict(zip(map(int, feeds.sample_order), read_labels(config.labels, feeds).tolist(), strict=True))


def with_labels(calibration: Calibration, by_position: Mapping[int, int]) -> Calibration:
    return replace(calibration, provenance=calibration.provenance.labelled(by_position)) if by_position else calibration


def stored_with_labels(calibration: Calibration, config: Config, source: str) -> Calibration:
    """Return a calibration that was read from files, with the labels of `--labels` where they can be matched."""
    known = calibration.provenance
    if config.labels is None or (known.labels and (config.labels == "folders" or not known.positions)):
        return calibration
    if not known.positions:
        fact = f"cannot be matched with the feeds of {source}, which is merged or does not say where they came from"
        raise InputError("--labels", fact, "give --labels to `qtool calibrate`, and calibrate again")
    feeds = Feeds(lambda: iter(()), None, source, sample_count=known.samples, sample_order=known.order)
    return with_labels(calibration, labels_by_position(config, feeds))


def check_labels_arrived(calibration: Calibration, config: Config) -> None:
    if config.labels is not None and not calibration.provenance.labels:
        raise InputError("--labels", "cannot be matched with the feeds", "give data with its samples on the first axis")
    if config.max_accuracy_drop is not None and not calibration.provenance.labels:
        raise InputError("--max-accuracy-drop", "needs the data's labels", "add --labels FILE")
    if config.labels is None and config.max_accuracy_drop is None:
        return
    if any(calibration.provenance.labels_of(feed, calibration.workload) is None for feed in calibration.judging_feeds):
        fact = "needs labels for all feeds, and only some of the calibration files hold them"
        raise InputError("accuracy", fact, "give --labels to each `qtool calibrate`")
