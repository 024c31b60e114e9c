"""The private server, as a Loader with no address starts it. It ends when descriptor 0 closes."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import sys
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from feedline.errors import FeedlineError
from feedline.loader.launcher import HostShare
from feedline.wire.auth import Gate
from feedline.wire.urls import EVERYWHERE
from feedline_server.coordinator.replica import CoordinatorSettings
from feedline_server.kernels import devices
from feedline_server.process import lifecycle, logs
from feedline_server.system import sizes
from feedline_server.system.cores import available_threads
from feedline_server.usercode.policy import Policy
from feedline_server.worker.settings import WorkerSettings, processes_for

_LOOK_SECONDS = 0.5


def main(
    folder: str,
    share: HostShare,
    path: list[str],
    script: str | None,
    argv: list[str],
) -> None:
    level = os.environ.get("FEEDLINE_LOG_LEVEL", "warning")
    logs.configure(level)
    # The host's other ranks each have a server too.
    cores = available_threads()
    own = min(cores, share.cores or -(-cores // share.sharers))
    threads = os.environ.get("FEEDLINE_THREADS", str(own))
    if not threads.isdecimal() or not int(threads):
        sys.exit(f"feedline: FEEDLINE_THREADS={threads!r} is not a positive whole number")
    with contextlib.suppress(OSError):
        os.write(0, str(int(threads)).encode())
    # A second context would take memory and time from the trainer's card.
    device = os.environ.get("FEEDLINE_DEVICE") or "cpu"
    try:
        devices.check_device(device)
    except FeedlineError as error:
        sys.exit(f"feedline: FEEDLINE_DEVICE={error}")
    address = f"unix:{folder}/server"
    threading.Thread(target=_end_if_cut_off, args=(folder,), name="folder", daemon=True).start()
    worker = WorkerSettings(
        coordinator=address,
        listen=f"unix:{folder}/worker",
        # Only the trainer's own user can connect, who may read these anyway.
        data_roots=EVERYWHERE,
        code=Policy(None, tuple(path), script, tuple(argv), folder),
        disk_cache_bytes=_size("FEEDLINE_DISK_CACHE_BYTES", "4GiB"),
        cache_bytes=_size("FEEDLINE_CACHE_BYTES", "0"),
        threads=int(threads),
        name="private",
        device=devices.for_rank(device, share.local_rank),
        marks_bytes=_size("FEEDLINE_MARKS_BYTES", "1GiB"),
        is_private=True,
        log_level=level,
    )
    try:
        coordinator = CoordinatorSettings(address, None, Gate())
        parts = processes_for(worker.threads, worker.cache_bytes)
        workers = [worker.divided(0, parts)] + [
            replace(worker.divided(n, parts), name=f"private-{n}", listen=f"{worker.listen}-{n}")
            for n in range(1, parts)
        ]
        lifecycle.run(coordinator, lambda _: workers, lambda _: None, lifeline=0)
    except FeedlineError as error:
        sys.exit(f"feedline: {error}")
    finally:
        # A trainer that lives on will start the server again, in the same folder.
        if select.select([0], [], [], 0)[0]:
            shutil.rmtree(folder, ignore_errors=True)


def _end_if_cut_off(folder: str) -> None:
    """Once TMPDIR is emptied, no new connection can reach it. The trainer then starts another."""
    # The marker shows an emptying that comes before the socket has been seen.
    marker, socket = Path(folder, "in-use"), Path(folder, "server")
    needed = set()
    with contextlib.suppress(OSError):
        marker.touch()
        needed.add(marker)
    while not select.select([0], [], [], _LOOK_SECONDS)[0]:
        found = set(filter(os.path.exists, (marker, socket)))
        if needed - found:
            os._exit(0)
        needed = found


def _size(variable: str, default: str) -> int:
    try:
        return sizes.size(os.environ.get(variable) or default)
    except ValueError as error:
        sys.exit(f"feedline: {variable}={error}")


if __name__ == "__main__":
    main(**Connection(os.dup(0)).recv())
