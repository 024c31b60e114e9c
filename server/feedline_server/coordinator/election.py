"""Electing one of the coordinator's replicas, by a key that lives as long as an etcd lease."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time

from feedline.errors import StateError, UnavailableError
from feedline.wire.channel import host_name
from feedline_server.coordinator import etcd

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

    def __init__(self, cluster: etcd.Etcd, name: str, lease: int, granted: float) -> None:
        self.name = name
        self.condition = etcd.holds(cluster.prefix + "leader", name)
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


def stand(cluster: etcd.Etcd) -> Term | None:
    """Tries once, and gives None if another leads. A Term takes `cluster` for its own."""
    leader, version = cluster.prefix + "leader", cluster.prefix + "format"
    present = cluster.call("kv/txn", {"success": [etcd.get(leader), etcd.get(version)]})
    _check_format(cluster, etcd.found(present, 1))
    if etcd.found(present, 0):
        return None
    name, asked = f"{host_name()} {secrets.token_hex(8)}", time.monotonic()
    lease = int(cluster.call("lease/grant", {"TTL": LEASE_SECONDS})["ID"])
    same_format = etcd.holds(version, str(FORMAT_VERSION))
    request = {
        "compare": [
            etcd.absent(leader),
            same_format if etcd.found(present, 1) else etcd.absent(version),
        ],
        "success": [
            etcd.put(leader, name, lease),
            etcd.put(version, str(FORMAT_VERSION)),
            etcd.put(cluster.prefix + "written", f"{name} 0"),
        ],
    }
    if not cluster.call("kv/txn", request).get("succeeded"):
        return None
    return Term(cluster, name, lease, asked)


def _check_format(cluster: etcd.Etcd, stored: list[tuple[str, bytes]]) -> None:
    for _, version in stored:
        if version != str(FORMAT_VERSION).encode():
            raise StateError(
                f"{cluster.url} has format {version[:20].decode(errors='replace')!r}, and this "
                f"Feedline reads format {FORMAT_VERSION}; upgrade Feedline, or use another prefix"
            )
