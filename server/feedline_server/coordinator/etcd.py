"""Calls to an etcd cluster, through its JSON gateway."""

from __future__ import annotations

import base64
import textwrap
import urllib.parse
from typing import Any, NamedTuple

from feedline.errors import SpecError, UnavailableError, needed, printable
from feedline.wire.auth import Tls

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
