"""Starting from calibration files in place of data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qtool.api.stages import (
    PreparedModel,
    prepare_model,
    wanted_by,
    workload_for,
)
from qtool.calibration.collect import complete, merge
from qtool.calibration.file import read_calibration
from qtool.calibration.fit import check_channels, check_origin
from qtool.calibration.reservoir import content_rank
from qtool.calibration.statistics import Calibration
from qtool.config.schema import Config
from qtool.errors import InputError
from qtool.feeds import Feeds
from qtool.graph.load import ModelFile


def read_calibrations(files: Sequence[Path], source: ModelFile) -> dict[Path, Calibration]:
    parts: dict[Path, Calibration] = {}
    fingerprint = source.fingerprint() if files else ""
    for file in files:
        part = read_calibration(file)
        check_origin(part, file, source, fingerprint)
        part = replace(part, workload=workload_for(source, part.workload.state))
        if part.workload != parts.get(files[0], part).workload:
            raise InputError(file, f"was made with another --state than {files[0]}", "calibrate both alike")
        if not any(map(file.samefile, parts)):
            parts[file] = part
    return parts


def from_calibrations(
    parts: Mapping[Path, Calibration], source: ModelFile, settings: Config, threads: int
) -> tuple[PreparedModel, Calibration]:
    """Return the prepared model and the merged calibration.

    A tensor that a file lacks is first observed on that file's own feeds, so that every range rests on all the files.
    """
    ordered = sorted(parts.values(), key=lambda part: content_rank(part.samples[0]))
    workload = ordered[0].workload
    kept = [feed for part in ordered for feed in (*part.samples, *part.held_out[: 1 if workload.ordered else None])]
    feeds = Feeds(lambda: iter(kept), len(kept), "the calibration", workload=workload)
    skipped = [name for part in parts.values() for name in part.skipped_rewrites]
    prepared = prepare_model(source, settings, feeds, threads, skipped)
    wanted, completed = wanted_by(prepared.info, prepared.choices), []
    for file, part in parts.items():
        check_channels(part, file, prepared.model, wanted, threads)
        completed.append(complete(part, prepared.model, wanted, threads))
    return prepared, merge(completed, counting=settings.counts_answers)
