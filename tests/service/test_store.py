import contextlib
import sqlite3

import pytest

import feedline as fl
from feedline_server.coordinator.store import SqliteStore

# As format 1 wrote them: a job with a move and a pin, one of its ranks, and a drained worker.
FORMAT_1 = {
    "job/j": "0a260a016a1206100240025809180120032a0e0a0608011004180212040801100032050800120177",
    "seat/1/j": "120b0a016a10011a0173220168",
    "worker/w": "1a0e0a0a0a017712023a311a01681001",
}


def write(folder, version):
    with contextlib.closing(sqlite3.connect(folder / "coordinator.sqlite")) as database, database:
        database.execute("CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        rows = [(key, bytes.fromhex(value)) for key, value in FORMAT_1.items()]
        database.executemany("INSERT INTO records VALUES (?, ?)", rows)
        database.execute(f"PRAGMA user_version = {version}")


def test_format_1_still_opens(servers, tmp_path):
    write(tmp_path, 1)
    with fl.Admin(servers.coordinator("--state", tmp_path).address) as admin:
        assignment = admin.assignment("j")
        shards = [(s["samples"], s["rank"], s["pinned"]) for s in assignment["shards"]]
        assert shards == [(5, 0, True), (4, 0, False)]
        assert assignment["moves"][0]["start"] == {"epoch": 1, "position": 4, "step": 2}
        assert [rank["host"] for rank in admin.jobs()[0]["ranks"]] == ["h"]
        assert [(each["name"], each["state"]) for each in admin.workers()] == [("w", "draining")]


def test_a_later_or_damaged_state_is_refused_and_left_alone(tmp_path):
    write(tmp_path, 99)
    with pytest.raises(fl.StateError, match="upgrade"):
        SqliteStore(str(tmp_path))
    (tmp_path / "coordinator.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(fl.StateError, match="move it away"):
        SqliteStore(str(tmp_path))
    assert (tmp_path / "coordinator.sqlite").read_bytes() == b"not a database" * 100
