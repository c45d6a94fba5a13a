"""`qtool.calibrate`, which the command of that name calls."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.analysis.suspect_data import data_warnings
from qtool.api.goals import goal_files
from qtool.api.settings import load_config
from qtool.api.stages import calibrate_model, load_float_model, open_feeds, prepare_model
from qtool.calibration.collect import check_held_out
from qtool.calibration.file import write_calibration
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.files import check_output
from qtool.progress import stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrateResult:
    """`feeds` counts all that were read. `held_out` of them have no part in the ranges; `kept` are in the file."""

    output: Path
    size: int
    fingerprint: str
    feeds: int
    held_out: int
    kept: int
    tensors: int


def calibrate(
    model: str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    config: str | Path = "default",
    skip_padding: bool = False,
    labels: str | os.PathLike[str] | None = None,
    data_options: DataOptions | None = None,
    threads: int = 0,
) -> CalibrateResult:
    """Run the data through the float model, and write what `quantize` needs from it to `output`.

    Raises InputError for anything wrong with the model, the data, the config or the output path.
    """
    target = Path(output)
    settings = load_config(config, skip_padding=skip_padding or None, labels=labels and os.fspath(labels))
    check_output(target, (Path(model), *settings.files))  # at once, and again when all inputs are known
    source = load_float_model(Path(model))
    feeds = open_feeds(source, data, data_options)
    check_output(target, (*source.files, *settings.files, *feeds.files, *goal_files(settings)))
    with stage("rewriting in float", 0.2):
        prepared = prepare_model(source, settings, feeds, threads)
    with stage("calibrating", 0.8):
        found = calibrate_model(source, prepared, settings, feeds, threads)
    found = replace(found, fingerprint=source.fingerprint())
    check_held_out(found, prepared.model, feeds.source, threads)
    for warning in data_warnings(found, prepared.info):
        logger.warning("%s", warning)
    write_calibration(found, target)
    counts = found.feed_count, len(found.held_out), len(found.held_out) + len(found.samples), len(found.tensors)
    return CalibrateResult(target, target.stat().st_size, found.fingerprint, *counts)
