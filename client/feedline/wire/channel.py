"""Addresses, and the gRPC options that both ends must agree on."""

from __future__ import annotations

import ipaddress
import os
import socket

import grpc

from feedline.errors import SpecError
from feedline.wire import limits
from feedline.wire.auth import Credentials

_Options = list[tuple[str, int]]

# A frozen or cut-off peer stops answering pings, and is noticed within the sum of the first two.
KEEPALIVE: _Options = [
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT: _Options = [
    *KEEPALIVE,
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.initial_reconnect_backoff_ms", 50),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, the time allowed for one attempt to connect.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # A new channel must not inherit another's back-off, or its dead connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
SERVER_OPTIONS: _Options = [
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 2 * limits.SPEC_BYTES),
    # gRPC would otherwise let two servers share a port, and split the callers between them.
    ("grpc.so_reuseport", 0),
]


def host_name() -> str:
    """Ranks and workers with the same name are on one host, as the containers of a pod are."""
    return os.environ.get("FEEDLINE_HOST") or socket.gethostname()


def unix_path(address: str) -> str | None:
    if not address.startswith("unix:"):
        return None
    return address.removeprefix("unix:").removeprefix("//")


def split(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
        raise SpecError(f"{address!r} is not an address; use host:port or unix:PATH")
    return host, int(port)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_local(address: str) -> bool:
    """Whether only this host can reach the address."""
    if unix_path(address) is not None:
        return True
    host, _ = split(address)
    ip = _ip(host)
    return host == "localhost" if ip is None else ip.is_loopback


def is_wildcard(host: str) -> bool:
    ip = _ip(host)
    return not host if ip is None else ip.is_unspecified


def resolve(worker: str, coordinator: str) -> str:
    """Completes a worker's address of the form ":PORT" with the coordinator's host."""
    if not worker.startswith(":"):
        return worker
    return ("localhost" if unix_path(coordinator) else split(coordinator)[0]) + worker


# gRPC shuts down in the background once its last channel has closed, and a fork meanwhile, such as
# for torch's workers, may hang for good. So one channel stays open. It makes no call, and so no
# connection.
_idle: list[grpc.Channel] = []


def was_used() -> bool:
    """From then on gRPC has threads of its own."""
    return bool(_idle)


def connect(address: str, credentials: Credentials, tls_name: str = "") -> grpc.Channel:
    """With `tls_name`, the server's certificate must have that name in place of the address's."""
    if not isinstance(address, str):
        raise SpecError(f"{address!r} is not an address; use host:port or unix:PATH")
    if not unix_path(address):
        host, port = split(address)
        address = f"localhost:{port}" if is_wildcard(host) else address
    if not _idle:
        _idle.append(grpc.insecure_channel(address))
    tls = credentials.for_channel()
    if tls is None:
        return grpc.insecure_channel(address, _CLIENT)
    named = [("grpc.ssl_target_name_override", tls_name)] if tls_name else []
    return grpc.secure_channel(address, tls, [*_CLIENT, *named])
