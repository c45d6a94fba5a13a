import numpy as np
import pytest
from bad_luck import WIDTH, model_of, normal, save


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    """Every test starts in a folder with a good `model.onnx` and its `feeds.npy`."""
    monkeypatch.chdir(tmp_path)
    save(model_of(), "model.onnx")
    np.save("feeds.npy", normal(12, WIDTH, seed=1))
