import shutil

import pytest
from files.recording import Recording


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def recording(tmp_path, work):
    made = Recording(tmp_path)
    yield made
    made.undo.close()
    shutil.rmtree(made.scratch.folder)
