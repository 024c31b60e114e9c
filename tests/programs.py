"""Real servers that the tests start on loopback, from the programs under .venvs/."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import ROOT, free_ports, wait_until


def program(name, environment):
    found = shutil.which(ROOT / ".venvs" / environment / "bin" / name) or shutil.which(name)
    if not found:
        pytest.skip(f"this needs {name}: make .venvs/{environment}/.installed")
    return found


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "ab") as out:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def etcd_server(folder, *flags, host="127.0.0.1", scheme="http", prefix=()):
    """Gives its process and its host:port."""
    port, peer = free_ports(2)
    clients, peers = f"{scheme}://{host}:{port}", f"http://127.0.0.1:{peer}"
    command = [*prefix, program("etcd", "etcd"), *flags, f"--initial-cluster=default={peers}"]
    command += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    log = Path(folder, "etcd.log")
    # etcd renews no lease while it waits for its disk, so a busy disk would depose the leader.
    has_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 1 << 30
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if has_memory else folder) as data,
        running([*command, f"--data-dir={data}"], log) as process,
    ):
        wait_until(lambda: "ready to serve client requests" in log.read_text())
        yield process, f"{host}:{port}"
