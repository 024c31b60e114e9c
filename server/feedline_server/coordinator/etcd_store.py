"""The coordinator's records in etcd, for the replica that leads."""

from __future__ import annotations

import itertools
import time
import urllib.parse

from google.protobuf.message import DecodeError

from feedline.errors import LimitError, StateError, UnavailableError
from feedline.v1.state_pb2 import Record
from feedline_server.coordinator import etcd
from feedline_server.coordinator.election import DeposedError, Term
from feedline_server.coordinator.records import Fact

# etcd takes requests of 1.5 MiB unless it was set otherwise.
LARGEST_WRITE = 1_500_000
_RETRY_SECONDS = 0.1


class EtcdStore:
    """Each write names the one before it, in the key `written`.

    So one whose answer was lost can be repeated, and a late copy of it cannot undo a later one.
    """

    def __init__(self, cluster: etcd.Etcd, term: Term) -> None:
        self._cluster = cluster
        self._term = term
        self._writes = 0
        self._keys: set[str] = set()
        self._records = cluster.prefix + "records/"

    def check(self) -> None:
        self._term.check()

    def read(self) -> list[Record]:
        everything = etcd.get(self._records, self._records[:-1] + chr(ord("/") + 1))
        pairs = etcd.found(self._transact({"success": [everything]}), 0)
        self._keys = {key for key, _ in pairs}
        try:
            return [Record.FromString(value) for _, value in pairs]
        except DecodeError:
            raise StateError(
                f"the records under {self._records} at {self._cluster.url} are damaged; use "
                "another prefix, and running ranks will rebuild their jobs"
            ) from None

    def write(self, facts: list[Fact]) -> None:
        last = {self._key(fact): fact for fact in facts}  # etcd takes each key once.
        values = {
            k: fact.record.SerializeToString() for k, fact in last.items() if not fact.deleted
        }
        if (size := sum(map(len, values.values()))) > LARGEST_WRITE:
            raise LimitError(
                f"the job's pipeline and moves take {size} bytes, and the limit in etcd is "
                f"{LARGEST_WRITE}"
            )
        gone = last.keys() - values.keys()
        written, name = self._cluster.prefix + "written", self._term.name
        before, after = (f"{name} {self._writes + n}" for n in (0, 1))
        answer = self._transact(
            {
                "compare": [self._term.condition, etcd.holds(written, before)],
                "success": [
                    etcd.put(written, after),
                    *self._deletions(gone, set(values)),
                    *itertools.starmap(etcd.put, values.items()),
                ],
                "failure": [etcd.get(written)],
            }
        )
        if not answer.get("succeeded") and etcd.found(answer, 0) != [(written, after.encode())]:
            raise DeposedError("etcd refused a write, as this coordinator no longer leads")
        self._writes += 1
        self._keys -= gone
        self._keys.update(values)

    def close(self) -> None:
        self._term.resign()

    def _key(self, fact: Fact) -> str:
        if not fact.record.HasField("seat"):
            return self._records + fact.key
        seat = fact.record.seat
        return f"{self._records}seat/{urllib.parse.quote(seat.job, safe='')}/{seat.rank}"

    def _deletions(self, gone: set[str], added: set[str]) -> list[etcd.Json]:
        # A transaction has at most 128 operations, so a job's seats go as runs of keys.
        known = sorted(self._keys | added) if gone else []
        runs = [list(run) for goes, run in itertools.groupby(known, gone.__contains__) if goes]
        return [etcd.delete(run[0], run[-1]) for run in runs]

    def _transact(self, request: etcd.Json) -> etcd.Json:
        deadline = time.monotonic() + 10.0  # A full etcd renews leases, and takes no writes.
        while True:
            self._term.check()
            try:
                return self._cluster.call("kv/txn", request)
            except UnavailableError as error:
                if time.monotonic() > deadline:
                    raise DeposedError(str(error)) from None
                time.sleep(_RETRY_SECONDS)
