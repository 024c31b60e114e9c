import itertools

import pytest

from s3_mock import mock_store


@pytest.fixture
def store(monkeypatch):
    with mock_store(monkeypatch) as started:
        yield started


@pytest.fixture(autouse=True)
def new_host(tmp_path, monkeypatch):
    """Call it to go on with an empty index folder. It gives that folder."""

    def move():
        monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(folder := tmp_path / f"host{next(numbers)}"))
        return folder

    numbers = itertools.count()
    move()
    return move


@pytest.fixture(params=["folder", "bucket"])
def shared(request, store, tmp_path, monkeypatch):
    """A shared index. It gives the function that gives its pieces' names."""
    is_bucket = request.param == "bucket"
    place = "s3://bucket/index" if is_bucket else str(tmp_path / "index")
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", place)

    def names():
        paths = map(str, store.objects if is_bucket else (tmp_path / "index").glob("*/*/*"))
        return {path.partition("pieces-1/")[2] for path in paths if "pieces-1/" in path}

    return names
