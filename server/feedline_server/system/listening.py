"""Binding a gRPC server: never open to others by default, and never over a live socket."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import stat
from collections.abc import Iterator
from typing import Any

import grpc

from feedline.errors import SpecError
from feedline.wire import channel
from feedline.wire.auth import Gate
from feedline_server.system import owner


def gate_for(address: str, gate: Gate, insecure: bool) -> Gate:
    """With no credential set, a server admits only its owner, unless it is `insecure`."""
    if gate.guarded or insecure:
        return gate
    if not channel.is_local(address):
        raise SpecError(
            f"other hosts can reach {address}; pass --token, or --tls-ca with --tls-cert and "
            "--tls-key, or --insecure to admit anyone"
        )
    owner.check_supported(address)
    return owner.OwnerGate(tls=gate.tls)


def bind(server: Any, address: str, gate: Gate, flag: str = "--listen") -> str:
    """Returns the address, with the port that was chosen if it was 0."""
    path = channel.unix_path(address)
    if path is None:
        host, port = channel.split(address)
        address = f"{host or '[::]'}:{port}"
    else:
        address = f"unix:{os.path.abspath(path)}"
        _check_free(path)
    credentials, is_owners = gate.for_server(), isinstance(gate, owner.OwnerGate)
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
    if isinstance(gate, owner.OwnerGate):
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
