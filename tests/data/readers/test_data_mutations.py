"""Whatever is done to a valid file, a reader gives feeds or an InputError, and never a fault."""

import json
import random
from collections import Counter

import numpy as np
import onnx
import pytest
import soundfile
from data_support import Model, ramp, save, write
from PIL import Image
from test_data_audio import tone, wav

from qtool.data.options import DataOptions
from qtool.data.source import open_data
from qtool.errors import InputError

ROUNDS = 150


def image(path):
    Image.fromarray(ramp(9, 9, 3, dtype=np.uint8)).save(path)
    return path


def sound(path):
    soundfile.write(path, tone(8000), 8000)
    return path


CASES = {
    "a.npy": ("float[batch,3] x", lambda path: save(path, ramp(2, 3))),
    "a.npz": ("float[batch,3] x", lambda path: save(path, x=ramp(2, 3))),
    "a.pb": (
        "float[batch,3] x",
        lambda path: write(path, onnx.numpy_helper.from_array(ramp(2, 3)).SerializeToString()),
    ),
    "a.png": ("float[1,3,4,4] x", image),
    "a.jpg": ("float[1,3,4,4] x", image),
    "a.tif": ("float[1,3,4,4] x", image),
    "a.wav": ("float[batch,samples] x", lambda path: wav(path, tone(8000, seconds=0.001), 8000)),
    "a.flac": ("float[batch,samples] x", sound),
    "a.ogg": ("float[batch,samples] x", sound),
    "a.csv": ("float[batch,2] x", lambda path: write(path, 'Title\n,a,"b"\n0,1.5,2\n1,3,4\n')),
    "a.tsv": ("string[batch] x", lambda path: write(path, 'text\tlabel\n"a b"\t1\nc\t0\n')),
    "a.jsonl": ("string[batch] x", lambda path: write(path, '{"text": "a", "n": [1]}\n{"text": "b"}\n')),
}


def mutated(content, rng):
    changed = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(changed) + 1)
        new = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'0123456789,;"\n\t-.[')])])
        changed[start : start + rng.choice([0, 1, 1, 1, 1, 4, 1000])] = new
    return bytes(changed)


def outcome(path, inputs, **options):
    try:
        feeds = open_data(path, inputs, [], DataOptions(**options))
        assert len(list(feeds)) == feeds.count
    except InputError:
        return "refused"
    return "read"


@pytest.mark.parametrize("name", CASES)
def test_mutated_data(tmp_path, name):
    declared, make = CASES[name]
    inputs, path, rng = Model(declared).inputs, make(tmp_path / name), random.Random(name)
    content = path.read_bytes()
    assert outcome(path, inputs) == "read"
    assert Counter(outcome(write(path, mutated(content, rng)), inputs) for _ in range(ROUNDS))["refused"]


def test_mutated_preprocessor(tmp_path):
    inputs, photo, rng = Model("float[1,3,h,w] x").inputs, image(tmp_path / "a.png"), random.Random(0)
    keys = ["size", "crop_size", "crop_pct", "image_mean", "image_std", "resample", "rescale_factor", "input_size"]
    values = [None, True, 0, -1, 0.5, 4, 1e30, "4", [], [4, 4], [[1]], {}, {"shortest_edge": 6}, {"height": 4}]
    outcomes = set()
    for _ in range(ROUNDS):
        config = {key: rng.choice(values) for key in rng.sample(keys, 2)}
        outcomes.add(outcome(photo, inputs, preprocessor=write(tmp_path / "p.json", json.dumps(config))))
    assert outcomes == {"read", "refused"}
