"""Whatever is done to a valid file, qtool exits 0, 1 or 2. QTOOL_MUTATION_ROUNDS=10 tries ten times as many seeds."""

import json
import os
import random
import shutil
import traceback
from pathlib import Path

import mutations
import pytest
from bad_luck import invoke

STORED = Path(__file__).with_name("stored")
ROUNDS = int(os.environ.get("QTOOL_MUTATION_ROUNDS", "1"))
CALIBRATE = "calibrate float.onnx --data feeds.npy -o out"
QUANTIZE = "quantize float.onnx --data feeds.npy -o out --config"
FROM_FILE = "quantize float.onnx --calibration format-1.calibration -o out --config format-1.toml"
COMPARE = "inspect format-1.onnx --reference float.onnx --data feeds.npy --html out.html"
ON_MODEL = (CALIBRATE, f"{QUANTIZE} default", f"{QUANTIZE} full", "inspect float.onnx", COMPARE)
ON_RESULT = ("inspect format-1.onnx --html out.html", COMPARE)
ON_CALIBRATION = (FROM_FILE, FROM_FILE, "inspect format-1.calibration --html out.html")
ON_CONFIG = (FROM_FILE, "inspect float.onnx --config format-1.toml")
ON_DATA = (f"{QUANTIZE} default", f"{QUANTIZE} format-1.toml", COMPARE)
TARGETS = {
    "model bytes": ("float.onnx", mutations.of_bytes, ON_MODEL, 40),
    "model structure": ("float.onnx", mutations.of_model, ON_MODEL, 80),
    "result bytes": ("format-1.onnx", mutations.of_bytes, ON_RESULT, 20),
    "result structure": ("format-1.onnx", mutations.of_model, ON_RESULT, 30),
    "decisions": ("format-1.onnx", mutations.of_decisions, ON_RESULT[:1], 10),
    "calibration bytes": ("format-1.calibration", mutations.of_bytes, ON_CALIBRATION, 20),
    "calibration structure": ("format-1.calibration", mutations.of_calibration, ON_CALIBRATION, 50),
    "config bytes": ("format-1.toml", mutations.of_bytes, ON_CONFIG, 20),
    "config structure": ("format-1.toml", mutations.of_config, ON_CONFIG, 40),
    "data bytes": ("feeds.npy", mutations.of_bytes, ON_DATA, 10),
    "data structure": ("feeds.npy", mutations.of_array, ON_DATA, 20),
}


@pytest.mark.parametrize("target", TARGETS)
def test_a_mutated_file_is_taken_or_refused(target):
    name, mutate, commands, count = TARGETS[target]
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    faults, refused = [], 0
    for seed in range(count * ROUNDS):
        rng = random.Random(f"{target} {seed}")
        Path(name).write_bytes(mutate((STORED / name).read_bytes(), rng))
        result = invoke(command := rng.choice(commands), "--json")
        refused += result.exit_code == 2
        if result.exit_code in (0, 1) and isinstance(result.exception, SystemExit | None):
            assert json.loads(result.stdout)["schema"] == 1
        elif result.exit_code != 2:
            cause = result.exception.__context__ or result.exception
            faults.append(f"seed {seed}, {command}:\n{''.join(traceback.format_exception(cause, limit=-4))}")
    assert not faults, "\n".join(faults)
    assert refused, "the mutations change nothing"
