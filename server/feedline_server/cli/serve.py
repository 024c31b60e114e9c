"""`feedline serve`, `feedline coordinator` and `feedline worker`."""

from __future__ import annotations

import logging
import os
import secrets
from dataclasses import replace
from typing import Any

import click

from feedline.errors import SpecError
from feedline.wire import channel
from feedline.wire.arguments import check_name
from feedline.wire.auth import Credentials, Gate, Role, Tls
from feedline.wire.replicas import addresses_in
from feedline.wire.urls import is_url
from feedline_server.cli.options import (
    DEFAULT_ADDRESS,
    etcd_flags,
    flag,
    parsed_by,
    shared_index_flag,
    tls_flags,
    tls_of,
    together,
)
from feedline_server.coordinator.etcd import Access
from feedline_server.coordinator.replica import CoordinatorSettings
from feedline_server.kernels import devices
from feedline_server.process import lifecycle, logs
from feedline_server.system import listening
from feedline_server.system.cores import available_threads
from feedline_server.system.sizes import size
from feedline_server.usercode.policy import Policy
from feedline_server.worker.settings import WorkerSettings, processes_for

_log = logging.getLogger(__name__)
_ADDRESS_HELP = "host:port or unix:PATH."


def _root(text: str) -> str:
    if is_url(text):
        return text
    if not os.path.isdir(text):
        raise ValueError(f"{text!r} is not a folder")
    return os.path.abspath(text)


_common_flags = together(
    flag("--token", "What trainers must present."),
    flag("--worker-token", "What workers present to the coordinator."),
    tls_flags,
    flag("--insecure", "With no token, admit anyone, and not only this user.", is_flag=True),
    flag(
        "--log-level",
        "The least that is logged.",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
    ),
    flag(
        "--log-format",
        "json writes one object to a line.",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
    ),
    flag("--metrics-listen", "host:port for Prometheus, which needs no token.", metavar="ADDR"),
    flag("--health-listen", "host:port for Kubernetes' gRPC probes.", metavar="ADDR"),
)
_coordinator_flags = together(
    flag("--listen", _ADDRESS_HELP, default=DEFAULT_ADDRESS, metavar="ADDR"),
    flag(
        "--state",
        "A folder that keeps jobs and moves across restarts, or etcd://HOST[:PORT][,...][/PREFIX], "
        "where replicas also elect a leader. etcds:// is that with TLS.",
        metavar="DIR|URL",
    ),
    etcd_flags,
    flag("--admin-token", "What admin calls must present."),
)
_worker_flags = together(
    flag(
        "--data-root",
        "A folder, or the start of a URL, that may be read. Repeat it for several.",
        type=parsed_by(_root),
        metavar="DIR",
        multiple=True,
        required=True,
    ),
    flag(
        "--device",
        "cpu, cuda or cuda:N. auto takes a GPU if one works, and otherwise the CPU.",
        type=parsed_by(devices.check_device),
        default="auto",
        metavar="DEVICE",
    ),
    flag(
        "--allow-module",
        "A module whose data sets and functions trainers may run.",
        multiple=True,
        metavar="NAME",
    ),
    flag(
        "--cache-bytes",
        "Memory for decoded images and for validation's results, in each worker. 0 is off.",
        type=parsed_by(size),
        default="0",
        metavar="SIZE",
    ),
    flag(
        "--disk-cache-bytes",
        "Local disk for what was fetched or unpacked by blocks. 0 is off.",
        type=parsed_by(size),
        default="4GiB",
        metavar="SIZE",
    ),
    shared_index_flag,
    flag(
        "--gpu-memory",
        "The most that each worker's batches take of its card.",
        type=parsed_by(size),
        default="1GiB",
        metavar="SIZE",
    ),
    flag(
        "--marks-bytes",
        "Host memory for the seek marks of unindexed JPEGs, on a GPU or in mosaics. 0 is off.",
        type=parsed_by(size),
        default="1GiB",
        metavar="SIZE",
    ),
    flag(
        "--threads",
        "Threads of each worker. By default the workers share the cores of the cgroup's quota.",
        type=click.IntRange(1, 1024),
    ),
    flag(
        "--buffer-bytes",
        "Memory for batches, in each worker. It takes at most this, its cache, and 1 GiB more.",
        type=parsed_by(size),
        default="2GiB",
        metavar="SIZE",
    ),
)


@click.command()
@_coordinator_flags
@flag(
    "--workers",
    "Worker processes. By default one for each 8 cores, and at least one for each GPU.",
    type=click.IntRange(1, 256),
)
@flag(
    "--worker-port",
    "The first worker's port, which the others' follow. By default any free ones.",
    type=click.IntRange(1, 65535),
)
@_worker_flags
@_common_flags
def serve(**flags: Any) -> None:
    """Run a coordinator and its workers."""
    gate = _gate(flags)
    if gate.guarded and "worker" not in gate.tokens:
        gate = replace(gate, tokens={**gate.tokens, "worker": secrets.token_hex(16)})
    each_device = devices.for_workers(flags["device"], flags["workers"])
    parts = 1 if flags["workers"] or flags["worker_port"] else _parts(flags, len(each_device))

    def workers(address: str) -> list[WorkerSettings]:
        whole = _worker_settings(flags, gate, address, len(each_device))
        return [
            replace(
                whole.divided(number // len(each_device), parts),
                device=device,
                listen=_beside(address, number, flags["worker_port"]),
                name=f"{channel.host_name()}-{number}",
            )
            for number, device in enumerate(each_device * parts)
        ]

    _run(flags, _coordinator_settings(flags, gate), workers)


@click.command()
@_coordinator_flags
@_common_flags
def coordinator(**flags: Any) -> None:
    """Run a coordinator, for workers to register with.

    With its state in etcd, run several: the leader alone listens, and prints that it is ready.
    """
    _run(flags, _coordinator_settings(flags, _gate(flags)), lambda _: [])


@click.command()
@flag(
    "--coordinator",
    f"{_ADDRESS_HELP} Commas separate replicas.",
    default=DEFAULT_ADDRESS,
    metavar="ADDR",
)
@flag("--listen", f"{_ADDRESS_HELP} Port 0 is any.", default="127.0.0.1:0", metavar="ADDR")
@flag("--advertise", "Where trainers reach it, if not at --listen.", metavar="ADDR")
@flag("--tls-name", "The name in its certificate, if that does not name its address.")
@flag(
    "--coordinator-ca",
    "The authority that signed the coordinator's certificate, where TLS is not mutual.",
    type=click.Path(exists=True, dir_okay=False),
)
@flag("--name", "What operators call it. By default its host and port.")
@_worker_flags
@_common_flags
def worker(**flags: Any) -> None:
    """Run a worker, and restart it if it crashes."""
    gate = _gate(flags)
    if gate.tokens and not ("trainer" in gate.tokens or gate.mutual_tls):
        raise SpecError("a worker with --worker-token also needs the trainers' --token")
    for name in ("name", "tls_name"):
        if flags[name] is not None:
            check_name(f"--{name.replace('_', '-')}", flags[name])
    remote = not all(map(channel.is_local, addresses_in(flags["coordinator"])))
    if channel.is_local(flags["advertise"] or flags["listen"]) and remote:
        _log.warning("only this host's trainers can reach %s", flags["listen"])
    settings = _worker_settings(flags, gate, flags["coordinator"], 1)
    settings = replace(settings, name=flags["name"], advertise=_bracketed(flags["advertise"]))
    settings = replace(settings, tls_name=flags["tls_name"] or "")
    # Each process has a port and a name, so with either given there can be only one.
    parts = (
        1
        if flags["name"] or flags["advertise"] or not flags["listen"].endswith(":0")
        else _parts(flags, 1)
    )
    _run(flags, None, lambda _: [settings.divided(number, parts) for number in range(parts)])


def _bracketed(address: str | None) -> str | None:
    """A manifest writes $(POD_IP):7461, whether that is IPv4 or IPv6."""
    if not address or channel.unix_path(address) is not None:
        return address
    host, port = channel.split(address)
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else address


def _parts(flags: dict[str, Any], count: int) -> int:
    """The processes that each of `count` workers is divided into."""
    return 1 if flags["threads"] else processes_for(_threads(flags, count), flags["cache_bytes"])


def _threads(flags: dict[str, Any], count: int) -> int:
    return int(flags["threads"] or -(-available_threads() // count))


def _gate(flags: dict[str, Any]) -> Gate:
    logs.configure(flags["log_level"], flags["log_format"])
    names: dict[Role, str] = {"trainer": "token", "worker": "worker_token", "admin": "admin_token"}
    gate = Gate({role: flags[n] for role, n in names.items() if flags.get(n)}, tls_of(flags))
    return listening.gate_for(flags["listen"], gate, flags["insecure"])


def _coordinator_settings(flags: dict[str, Any], gate: Gate) -> CoordinatorSettings:
    access = Access(tls_of(flags, "etcd"), flags["etcd_user"], flags["etcd_password"])
    return CoordinatorSettings(flags["listen"], flags["state"], gate, access)


def _worker_settings(flags: dict[str, Any], gate: Gate, address: str, count: int) -> WorkerSettings:
    tls = gate.tls
    if authority := flags.get("coordinator_ca"):
        tls = replace(tls or Tls(), ca=authority)
    elif tls is not None and tls.ca is None:
        tls = replace(tls, ca=tls.cert)  # With no authority, the two ends share a certificate.
    return WorkerSettings(
        coordinator=address,
        listen=flags["listen"],
        data_roots=flags["data_root"],
        threads=_threads(flags, count),
        device=flags["device"],
        gpu_memory=flags["gpu_memory"],
        marks_bytes=flags["marks_bytes"],
        cache_bytes=flags["cache_bytes"],
        disk_cache_bytes=flags["disk_cache_bytes"],
        code=Policy(flags["allow_module"]),
        buffer_bytes=flags["buffer_bytes"],
        gate=replace(gate, tokens={r: t for r, t in gate.tokens.items() if r != "admin"}),
        credentials=Credentials(gate.tokens.get("worker"), tls),
        log_level=flags["log_level"],
        log_format=flags["log_format"],
    )


def _beside(address: str, number: int, first_port: int | None) -> str:
    """An address for a worker that is reachable from wherever the coordinator's is."""
    if channel.unix_path(address) is not None:
        return f"{address}.{number}"
    return f"{channel.split(address)[0]}:{first_port + number if first_port else 0}"


def _run(
    flags: dict[str, Any], coordinator: CoordinatorSettings | None, workers: lifecycle.Workers
) -> None:
    def say_ready(address: str) -> None:
        click.echo(f"ready: {address or flags['coordinator']}")

    watching = lifecycle.Watching(flags["health_listen"], flags["metrics_listen"])
    lifecycle.run(coordinator, workers, say_ready, watching=watching)
