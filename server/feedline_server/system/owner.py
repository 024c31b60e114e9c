"""Admits only the user who started a server, by asking the kernel whose socket a caller has.

Unlike a token in a private file, this needs nothing of the caller, and leaves no secret to find.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from feedline.errors import AccessError, SpecError
from feedline.wire import channel
from feedline.wire.auth import Gate, Role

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
