"""Runs a float model and a written one on pickled feeds, and fails where only the float one works.

It is a program of its own, since a kernel may end the process. It prints each feed's shapes before it tries them.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    original, written = (onnxruntime.InferenceSession(folder / name, options) for name in ("float.onnx", "int8.onnx"))
    for feed in pickle.loads((folder / "feeds.pickle").read_bytes()):
        try:
            wanted = original.run(None, feed)
        except Exception:  # onnxruntime's errors have no common base
            continue
        print({name: array.shape for name, array in feed.items()}, flush=True)
        for before, after in zip(wanted, written.run(None, feed), strict=True):
            assert before.shape == after.shape, (before.shape, after.shape)
            assert np.isfinite(after).all() or not np.isfinite(before).all()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
