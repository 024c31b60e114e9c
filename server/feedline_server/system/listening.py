"""Binds a gRPC server. By default it admits only the user who started it."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import resource
import socket
import stat
import struct
import sys
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import psutil

from feedline.errors import AccessError, SpecError
from feedline.wire import channel
from feedline.wire.auth import Gate, Role

# Admits only the user who started a server, by asking the kernel whose socket a caller has. Unlike
# a token in a private file, this needs nothing of the caller, and leaves no secret to find.

_Address = tuple[str, int]

# From sock_diag(7): a netlink header with an inet_diag_req_v2, and one with an inet_diag_msg.
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16s4xq")
_REPLY = struct.Struct("=4xH10x xB2x 48x 12xII")
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ESTABLISHED = 4, 20, 1, 1
_ANY_COOKIE = -1


@dataclass(frozen=True)
class OwnerGate(Gate):
    """Gives every role to this process's user, and to root, who could become that user."""

    # Where the server listens, which is known only once it is bound.
    _bound: list[str] = field(default_factory=list)

    def listens_on(self, address: str) -> None:
        self._bound[:] = [address]

    def admit(self, role: Role, context: Any) -> None:
        if channel.unix_path(self._bound[0]) is not None:
            return  # The socket's mode has kept others out.
        peer = channel.split(urllib.parse.unquote(context.peer()).partition(":")[2])
        host, port = channel.split(self._bound[0])
        if host == "localhost":
            host = "::1" if ":" in peer[0] else "127.0.0.1"
        user_of = _way_to_ask()
        if user_of is None or user_of(peer, (host, port)) not in (os.geteuid(), 0):
            raise AccessError(
                f"this server admits only the user who started it (uid {os.geteuid()}); to share "
                "it, start it with --token and give others that token, or with --insecure"
            )


def check_supported(address: str) -> None:
    """Raises at the start where every call would be refused."""
    if channel.unix_path(address) is None and _way_to_ask() is None:
        raise SpecError(
            f"this system does not tell which user connects to {address}; pass --listen "
            "unix:PATH, or --token, or --insecure to admit all of this host's users"
        )


@functools.cache
def _way_to_ask() -> Callable[[_Address, _Address], int | None] | None:
    """The first that knows a connection of this process's own."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        ends = client.getsockname(), server.getsockname()
        ways = (user_by_netlink, user_by_search)
        return next((way for way in ways if way(*ends) == os.geteuid()), None)


def user_by_search(local: _Address, remote: _Address) -> int | None:
    """Slow, as it goes through all open files. It is for kernels that lack sock_diag."""
    wanted = [(host.strip("[]"), port) for host, port in (local, remote)]
    with contextlib.suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            ends = [(e.ip.removeprefix("::ffff:"), e.port) for e in (each.laddr, each.raddr) if e]
            if each.pid and ends == wanted:
                return psutil.Process(each.pid).uids().effective
    return None


def user_by_netlink(local: _Address, remote: _Address) -> int | None:
    """Who owns this host's open TCP socket with these two ends."""
    if sys.platform != "linux":
        return None
    hosts = [ipaddress.ip_address(host.strip("[]")) for host, _ in (local, remote)]
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        socket.AF_INET if hosts[0].version == 4 else socket.AF_INET6,
        *(socket.IPPROTO_TCP, 1 << _ESTABLISHED),
        *(port.to_bytes(2, "big") for _, port in (local, remote)),
        *(host.packed for host in hosts),
        _ANY_COOKIE,
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            kind, state, user, _ = _REPLY.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):
        return None
    # A socket that its process has closed is listed as root's.
    return int(user) if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None


def gate_for(address: str, gate: Gate, insecure: bool) -> Gate:
    """With no credential set, a server admits only its owner, unless it is `insecure`."""
    if gate.guarded or insecure:
        return gate
    if not channel.is_local(address):
        raise SpecError(
            f"other hosts can reach {address}; pass --token, or --tls-ca with --tls-cert and "
            "--tls-key, or --insecure to admit anyone"
        )
    check_supported(address)
    return OwnerGate(tls=gate.tls)


def bind(server: Any, address: str, gate: Gate, flag: str = "--listen") -> str:
    """Returns the address, with the port that was chosen if it was 0."""
    path = channel.unix_path(address)
    if path is None:
        host, port = channel.split(address)
        address = f"{host or '[::]'}:{port}"
    else:
        address = f"unix:{os.path.abspath(path)}"
        _check_free(path)
    credentials, is_owners = gate.for_server(), isinstance(gate, OwnerGate)
    try:
        with _private_files() if path and is_owners else contextlib.nullcontext():
            if credentials is None:
                bound = server.add_insecure_port(address)
            else:
                bound = server.add_secure_port(address, credentials)
    except RuntimeError:
        raise SpecError(
            f"cannot listen on {address}: it is in use, is not this host's, or the TLS files "
            f"are not valid; choose another {flag}"
        ) from None
    address = address if path else f"{address.rpartition(':')[0]}:{bound}"
    if isinstance(gate, OwnerGate):
        gate.listens_on(address)
    return address


@contextlib.contextmanager
def _private_files() -> Iterator[None]:
    # A chmod after the socket is bound would leave a moment in which others could connect.
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


async def try_out(address: str, gate: Gate) -> str:
    """As `bind`, but leaves the address free."""
    server = grpc.aio.server(options=channel.SERVER_OPTIONS)
    address = bind(server, address, gate)
    await server.start()
    await server.stop(None)
    return address


def _check_free(path: str) -> None:
    # gRPC removes whatever socket it finds, even one that another server is using.
    if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == 0:
                raise SpecError(f"another server listens on unix:{path}; choose another --listen")


def allow_many_descriptors() -> None:
    """Each rank takes a few, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
