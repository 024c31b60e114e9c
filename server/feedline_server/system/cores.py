"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import joblib


def available_threads() -> int:
    """Within its affinity and its cgroup's quota, rounded up."""
    # The library reads only the topmost cgroup's quota, which is a container's.
    return min([int(joblib.cpu_count()), *quotas(Path("/"))])


def quotas(root: Path) -> Iterator[int]:
    """Of this process's cgroup and each above it, such as a systemd unit's and its slice's."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            top, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(name.lstrip("/"))
        for group in (own, *own.parents):
            # With no quota, the first word is "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((root / top / group / file).read_text() for file in files)
                quota, period = map(int, words.split())
                if quota > 0:
                    yield math.ceil(quota / period)
