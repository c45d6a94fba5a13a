import pytest
from apps import save_folder


@pytest.fixture(autouse=True)
def _folder_of_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    save_folder()
