import contextlib
import sqlite3

import pytest

import feedline as fl
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.state_pb2 import JobRecord, Record, SeatRecord
from feedline_server.coordinator import etcd
from feedline_server.coordinator.etcd import EtcdStore
from feedline_server.coordinator.records import Fact
from feedline_server.coordinator.store import SqliteStore

# As format 1 wrote them: a job with a move and a pin, one of its ranks, and a drained worker.
FORMAT_1 = {
    "job/j": "0a260a016a1206100240025809180120032a0e0a0608011004180212040801100032050800120177",
    "seat/1/j": "120b0a016a10011a0173220168",
    "worker/w": "1a0e0a0a0a017712023a311a01681001",
}


def write(state, version):
    rows = [(key, bytes.fromhex(value)) for key, value in FORMAT_1.items()]
    if etcd.is_url(state):
        cluster = etcd.Etcd(state, etcd.Access())
        pairs = [(f"records/{k.replace('1/j', 'j/1')}", v) for k, v in rows]
        puts = [etcd.put(cluster.prefix + k, v) for k, v in [*pairs, ("format", str(version))]]
        cluster.call("kv/txn", {"success": puts})
        return
    with contextlib.closing(sqlite3.connect(f"{state}/coordinator.sqlite")) as database, database:
        database.execute("CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        database.executemany("INSERT INTO records VALUES (?, ?)", rows)
        database.execute(f"PRAGMA user_version = {version}")


def opened(state):
    if not etcd.is_url(state):
        return contextlib.closing(SqliteStore(state))
    term = etcd.stand(etcd.Etcd(state, etcd.Access()))
    return contextlib.closing(EtcdStore(etcd.Etcd(state, etcd.Access()), term))


def test_format_1_still_opens(servers, state):
    write(state, 1)
    with fl.Admin(servers.coordinator("--state", state).address) as admin:
        assignment = admin.assignment("j")
        shards = [(s["samples"], s["rank"], s["pinned"]) for s in assignment["shards"]]
        assert shards == [(5, 0, True), (4, 0, False)]
        assert assignment["moves"][0]["start"] == {"epoch": 1, "position": 4, "step": 2}
        assert [rank["host"] for rank in admin.jobs()[0]["ranks"]] == ["h"]
        assert [(each["name"], each["state"]) for each in admin.workers()] == [("w", "draining")]


def test_a_later_format_is_refused(state):
    write(state, 99)
    with pytest.raises(fl.StateError, match="upgrade"):
        opened(state)


def test_a_damaged_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "coordinator.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(fl.StateError, match="move it away"):
        SqliteStore(str(tmp_path))
    assert (tmp_path / "coordinator.sqlite").read_bytes() == b"not a database" * 100


def test_a_large_job_restarts_in_one_write_and_spares_its_neighbours(state):
    def member(job, rank, session=""):
        return Record(seat=SeatRecord(job=job, rank=rank, session=session))

    old = [member("j", rank) for rank in range(300)]
    others = [member(job, 1) for job in ("i", "j/1", "j0", "j ", "é")]
    with opened(state) as store:
        for record in old + others:
            store.write([Fact(record)])
    with opened(state) as store:
        store.read()
        store.write([*(Fact(each, deleted=True) for each in old), Fact(member("j", 17, "new"))])
        assert sorted(map(str, store.read())) == sorted(map(str, [*others, member("j", 17, "new")]))


def test_a_job_too_large_for_etcd_is_refused_and_others_go_on(etcd_url):
    def job(size):
        return [Fact(Record(job=JobRecord(name="j", spec=JobSpec(fingerprint="x" * size))))]

    with opened(etcd_url) as store:
        with pytest.raises(fl.LimitError):
            store.write(job(1_600_000))
        store.write(job(1_499_000))
        assert store.read() == [job(1_499_000)[0].record]
