"""The names that `--device` takes."""

from __future__ import annotations

import re

from feedline.errors import SpecError
from feedline_server.kernels.cuda import findings


def check_device(device: str) -> str:
    if not re.fullmatch(r"cpu|(auto|cuda)(:[0-9]{1,4})?", device):
        raise SpecError(f"{device!r} is not a device; use auto, cpu, cuda or cuda:N")
    return device


def for_workers(device: str, count: int | None) -> list[str]:
    """The device of each worker of `feedline serve`: by default, one on each usable GPU."""
    if not (gpus := _usable_gpus(device)):
        return [device] * (count or 1)
    return [f"{device}:{number % gpus}" for number in range(count or gpus)]


def for_rank(device: str, local_rank: int) -> str:
    """The device of a rank's private server. Its launcher may show it only its own card."""
    return f"{device}:{local_rank % gpus}" if (gpus := _usable_gpus(device)) else device


def _usable_gpus(device: str) -> int:
    """0 if the device leaves no choice of a card."""
    driver = findings.driver() if device in ("auto", "cuda") else None
    return 0 if driver is None or findings.first_fault(driver) else driver.gpus
