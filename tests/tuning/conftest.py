import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESERVE_TUNING_DIR", str(tmp_path))
    return tmp_path
