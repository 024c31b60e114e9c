"""Whatever befalls the index folder only costs speed."""

import errno
import fcntl
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline_server.storage import index
from feedline_server.storage.block_cache import BlockCache
from feedline_server.system.activity import Activity

DATA = np.random.default_rng(0).bytes(200_000)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path))


def fetches(cache, key="a"):
    """How many a read takes. It must give the right bytes."""
    made, data = [], key.encode() + DATA[len(key) :]
    found = cache.get(key, lambda: made.append(1) or {"x": np.frombuffer(data, "u1")}, is_held=True)
    assert found["x"].tobytes() == data
    return len(made)


def builds(state=0):
    made = []
    found = index.cached("a", state, lambda: made.append(1) or {"x": np.arange(99_999)}, Activity())
    assert found["x"].tolist() == list(range(99_999))
    return len(made)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:65_544],
        lambda data: bytes(len(data)),
        lambda data: data[:70_000] + bytes([data[70_000] ^ 1]) + data[70_001:],
        lambda data: data[65_544:] + data[:65_544],
    ],
)
def test_damaged_files_are_made_again(tmp_path, damage):
    assert [(fetches(BlockCache(1 << 30)), builds()) for _ in range(2)] == [(1, 1), (0, 0)]
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_size > 100_000:
            path.write_bytes(damage(path.read_bytes()))
    assert [(fetches(BlockCache(1 << 30)), builds()) for _ in range(2)] == [(1, 1), (0, 0)]


def test_the_folder_may_be_removed_or_be_no_folder(tmp_path):
    assert fetches(cache := BlockCache(1 << 30)) == 1
    shutil.rmtree(tmp_path)
    assert [fetches(cache), fetches(cache)] == [1, 0]
    shutil.rmtree(tmp_path)
    tmp_path.write_text("a file")
    assert [fetches(cache), fetches(cache), builds(), builds()] == [1] * 4


def test_a_full_disk_only_costs_speed(tmp_path, caplog):
    mount = ["mount", "-t", "tmpfs", "-o", "size=500k", "none", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        cache = BlockCache(1 << 30)
        assert [fetches(cache, key) for key in "abcdabcd"] == [1, 1, 1, 1, 0, 0, 1, 1]
        assert [builds(), builds()] == [1, 1]
        assert caplog.text.count("objects are not cached") == 1
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("length", [100, 100_000])
def test_caches_that_share_a_folder_share_its_bound(tmp_path, length):
    caches = [BlockCache(size := 1 << 20) for _ in range(4)]

    def read(n):
        block = {"x": np.frombuffer(DATA, "u1", length, n)}
        return [caches[n % 4].get(str(n), lambda: block)["x"][:9].tobytes()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(600))) == [[DATA[n : n + 9]] for n in range(600)]
    sizes = [path.stat().st_size for path in (tmp_path / "ranges").iterdir()]
    assert size / 2 < sum(each + -each % 4096 for each in sizes) < size * 1.1


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks_keeps_indexes(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert [builds(), builds()] == [1, 0]


def test_hosts_on_nfs_share_an_index_and_never_replace_anothers(monkeypatch):
    def on(host, state):
        monkeypatch.setenv("FEEDLINE_HOST", host)
        return builds(state)

    monkeypatch.setattr(index, "is_on_network", lambda folder: True)
    assert [on("a", 1), on("b", 1), on("c", 2), on("a", 1), on("c", 2)] == [1, 0, 1, 0, 0]
