"""The prices of a CPU that is far from every class: measured once, and kept in the user's cache."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import onnxruntime as ort
import platformdirs

from qtool.errors import InputError
from qtool.files import write_text
from qtool.runtime.cpu import cpu_name, int8_features
from qtool.targets.detect import channel_block
from qtool.targets.measure import measure_target
from qtool.targets.target import Target, load_target
from qtool.version import __version__

logger = logging.getLogger(__name__)

_ROUNDS = 3


def kept_prices() -> tuple[Target, str] | None:
    """Return the prices that an earlier run measured on this CPU and these versions, and their file."""
    with suppress(InputError):  # a missing or damaged file is measured anew
        return load_target(path := _path()), path
    return None


def measure_and_keep() -> tuple[Target, str]:
    """Return this CPU's prices and their file, which is "auto" if it cannot be written."""
    logger.info("this CPU is far from every class, so its prices are measured once, and kept in %s", path := _path())
    target = measure_target(cpu_name() or "measured", _ROUNDS)
    try:
        write_text(Path(path), target.to_toml())
    except InputError as error:
        logger.warning("%s. `qtool measure -o FILE` and --target FILE save measuring this CPU on every run", error)
        return target, "auto"
    return target, path


def _path() -> str:
    identity = repr((cpu_name(), int8_features(), channel_block(), ort.__version__, __version__))
    return str(
        platformdirs.user_cache_path("qtool") / f"prices-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.toml"
    )
