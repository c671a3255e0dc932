import shutil

import pytest

from tests.released import runs


@pytest.fixture(params=runs.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def left_behind(release, tmp_path, monkeypatch, model_server):
    """The current folder is as a release left it, and every provider is the stand-in."""
    folder = shutil.copytree(runs.HERE / release, tmp_path / "work")
    monkeypatch.chdir(folder)
    for name, value in runs.stand_in_settings(model_server).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MICROCREW_CACHE", str(tmp_path))
    (tmp_path / runs.CONVERTED_MODEL).touch()  # a call to the embedded model fails at once, and fetches nothing
    runs.restore(folder / "runs.sql.gz", "runs.db")
    runs.restore(folder / "toolkits.sql.gz", "kept.db")
    return folder
