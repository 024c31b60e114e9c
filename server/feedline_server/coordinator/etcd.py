"""etcd, through its JSON gateway: it elects one of the replicas, and keeps that one's records."""

from __future__ import annotations

import base64
import contextlib
import itertools
import secrets
import textwrap
import threading
import time
import urllib.parse
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from feedline.errors import LimitError, SpecError, StateError, UnavailableError, needed, printable
from feedline.v1.state_pb2 import Record
from feedline.wire.auth import Tls
from feedline.wire.channel import host_name
from feedline_server.coordinator.records import Fact

_PROTOCOLS = {"etcd": "http", "etcds": "https"}
_CALL_SECONDS = 2.0
# etcd's requests, answers and parts of them.
Json = dict[str, Any]


def is_url(state: str) -> bool:
    return "://" in state


def encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def put(key: str, value: str | bytes, lease: int = 0) -> Json:
    return {"request_put": {"key": encode(key), "value": encode(value), "lease": lease}}


def get(key: str, end: str = "") -> Json:
    return {"request_range": {"key": encode(key), "range_end": encode(end)}}


def delete(first: str, last: str) -> Json:
    return {"request_delete_range": {"key": encode(first), "range_end": encode(last + "\0")}}


def holds(key: str, value: str) -> Json:
    return {"key": encode(key), "target": "VALUE", "result": "EQUAL", "value": encode(value)}


def absent(key: str) -> Json:
    return {"key": encode(key), "target": "CREATE", "result": "EQUAL", "create_revision": 0}


def found(answer: Json, number: int) -> list[tuple[str, bytes]]:
    """The keys and values that a transaction's `get` of that number gave."""
    return [
        (base64.b64decode(pair["key"]).decode(), base64.b64decode(pair.get("value", "")))
        for pair in answer["responses"][number]["response_range"].get("kvs", ())
    ]


class Access(NamedTuple):
    tls: Tls | None = None
    user: str | None = None
    password: str | None = None


class Etcd:
    """For one thread at a time. After a failure it turns to the next member."""

    def __init__(self, url: str, access: Access) -> None:
        self.url = url
        tls, self._login = access.tls, {"name": access.user, "password": access.password}
        library = needed("etcd3gw", "etcd", "state in etcd")
        self._errors = (library.exceptions.Etcd3Exception, OSError)
        scheme, _, rest = url.partition("://")
        hosts, _, prefix = rest.partition("/")
        self.prefix = f"/{prefix.strip('/') or 'feedline'}/"
        if "@" in hosts:
            raise SpecError("give etcd's user and password as --etcd-user and --etcd-password")
        if tls is not None and scheme == "etcd":
            raise SpecError("with --etcd-ca or --etcd-cert, begin --state with etcds://")
        files = [str(path) if path else None for path in vars(tls or Tls()).values()]
        try:
            members = [urllib.parse.urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
            places = [(member.hostname, member.port or 2379) for member in members]
        except ValueError:
            places = [(None, 0)]
        if scheme not in _PROTOCOLS or not all(host for host, _ in places):
            raise SpecError(
                f"cannot keep state at {url!r}; give a folder, or "
                "etcd://HOST[:PORT][,HOST[:PORT]...][/PREFIX], or the same with etcds:// for TLS"
            )
        settings = dict(zip(("ca_cert", "cert_cert", "cert_key"), files, strict=True))
        self._members = [
            library.Etcd3Client(
                *place, _PROTOCOLS[scheme], timeout=_CALL_SECONDS, api_path="/v3/", **settings
            )
            for place in places
        ]
        for member in self._members:
            member.session.trust_env = False  # A proxy is for other traffic.

    def call(self, path: str, request: Json) -> Json:
        """UnavailableError leaves open whether the request took effect, or yet will."""
        member = self._members[0]
        headers = member.session.headers
        try:
            if self._login["name"] and "Authorization" not in headers:
                token = member.post(member.get_url("auth/authenticate"), json=self._login)["token"]
                headers["Authorization"] = token
            answer: Json = member.post(member.get_url(path), json=request)
        except self._errors as error:
            headers.pop("Authorization", None)  # It may have expired.
            self._members.append(self._members.pop(0))
            raise UnavailableError(f"etcd at {member.base_url} fails: {_gist(error)}") from None
        return answer


def _gist(error: BaseException) -> str:
    """The first cause, without the layers that the HTTP libraries wrap it in."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return textwrap.shorten(printable(str(getattr(error, "detail_text", None) or error)), 200)


FORMAT_VERSION = 1
LEASE_SECONDS = 6
_RENEW_SECONDS = 0.5
# A leader that cannot renew stops this long before another can begin.
_MARGIN_SECONDS = 1.0


class DeposedError(StateError):
    """This replica no longer leads. It has to be elected, and to read the state, again."""


class Term:
    """One replica's time as the leader.

    Clocks only decide how soon it stops. That it cannot write afterwards is etcd's doing: each
    write requires the key `leader` to hold this term's name.
    """

    def __init__(self, cluster: Etcd, name: str, lease: int, granted: float) -> None:
        self.name = name
        self.condition = holds(cluster.prefix + "leader", name)
        self._cluster = cluster
        self._lease = lease
        self._renewed = granted
        self._trouble = "it was paused"
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewing.start()

    def check(self) -> None:
        if time.monotonic() - self._renewed > LEASE_SECONDS - _MARGIN_SECONDS:
            self._ended.set()
        if self._ended.is_set():
            raise DeposedError(f"this coordinator's lease has ended: {self._trouble}")

    def resign(self) -> None:
        self._ended.set()
        self._renewing.join()
        with contextlib.suppress(UnavailableError):  # Then the lease runs out.
            self._cluster.call("lease/revoke", {"ID": self._lease})

    def _renew(self) -> None:
        while not self._ended.wait(_RENEW_SECONDS):
            asked = time.monotonic()
            try:
                answer = self._cluster.call("lease/keepalive", {"ID": self._lease})
                leads = self._cluster.call("kv/txn", {"compare": [self.condition]})
            except UnavailableError as error:
                self._trouble = str(error)
                continue
            if not leads.get("succeeded"):
                self._trouble = "etcd no longer names it as the leader"
                self._ended.set()
            elif int(answer.get("result", {}).get("TTL", 0)) > 0:
                self._renewed = asked


def stand(cluster: Etcd) -> Term | None:
    """Tries once, and gives None if another leads. A Term takes `cluster` for its own."""
    leader, version = cluster.prefix + "leader", cluster.prefix + "format"
    present = cluster.call("kv/txn", {"success": [get(leader), get(version)]})
    _check_format(cluster, found(present, 1))
    if found(present, 0):
        return None
    name, asked = f"{host_name()} {secrets.token_hex(8)}", time.monotonic()
    lease = int(cluster.call("lease/grant", {"TTL": LEASE_SECONDS})["ID"])
    same_format = holds(version, str(FORMAT_VERSION))
    request = {
        "compare": [
            absent(leader),
            same_format if found(present, 1) else absent(version),
        ],
        "success": [
            put(leader, name, lease),
            put(version, str(FORMAT_VERSION)),
            put(cluster.prefix + "written", f"{name} 0"),
        ],
    }
    if not cluster.call("kv/txn", request).get("succeeded"):
        return None
    return Term(cluster, name, lease, asked)


def _check_format(cluster: Etcd, stored: list[tuple[str, bytes]]) -> None:
    for _, version in stored:
        if version != str(FORMAT_VERSION).encode():
            raise StateError(
                f"{cluster.url} has format {version[:20].decode(errors='replace')!r}, and this "
                f"Feedline reads format {FORMAT_VERSION}; upgrade Feedline, or use another prefix"
            )


# etcd takes requests of 1.5 MiB unless it was set otherwise.
LARGEST_WRITE = 1_500_000
_RETRY_SECONDS = 0.1


class EtcdStore:
    """Each write names the one before it, in the key `written`.

    So one whose answer was lost can be repeated, and a late copy of it cannot undo a later one.
    """

    def __init__(self, cluster: Etcd, term: Term) -> None:
        self._cluster = cluster
        self._term = term
        self._writes = 0
        self._keys: set[str] = set()
        self._records = cluster.prefix + "records/"

    def check(self) -> None:
        self._term.check()

    def read(self) -> list[Record]:
        everything = get(self._records, self._records[:-1] + chr(ord("/") + 1))
        pairs = found(self._transact({"success": [everything]}), 0)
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
                "compare": [self._term.condition, holds(written, before)],
                "success": [
                    put(written, after),
                    *self._deletions(gone, set(values)),
                    *itertools.starmap(put, values.items()),
                ],
                "failure": [get(written)],
            }
        )
        if not answer.get("succeeded") and found(answer, 0) != [(written, after.encode())]:
            raise DeposedError("etcd refused a write, as this coordinator no longer leads")
        self._writes += 1
        self._keys -= gone
        self._keys.update(values)

    def close(self) -> None:
        self._term.resign()

    def _key(self, fact: Fact) -> str:
        if not fact.record.HasField("seat"):
            return self._records + fact.key
        member = fact.record.seat
        return f"{self._records}seat/{urllib.parse.quote(member.job, safe='')}/{member.rank}"

    def _deletions(self, gone: set[str], added: set[str]) -> list[Json]:
        # A transaction has at most 128 operations, so a job's members go as runs of keys.
        known = sorted(self._keys | added) if gone else []
        runs = [list(run) for goes, run in itertools.groupby(known, gone.__contains__) if goes]
        return [delete(run[0], run[-1]) for run in runs]

    def _transact(self, request: Json) -> Json:
        deadline = time.monotonic() + 10.0  # A full etcd renews leases, and takes no writes.
        while True:
            self._term.check()
            try:
                return self._cluster.call("kv/txn", request)
            except UnavailableError as error:
                if time.monotonic() > deadline:
                    raise DeposedError(str(error)) from None
                time.sleep(_RETRY_SECONDS)
