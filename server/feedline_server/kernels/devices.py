"""The names that `--device` takes."""

from __future__ import annotations

import re

from feedline.errors import SpecError
from feedline_server.kernels.cuda import findings


def check_device(device: str) -> str:
    if not re.fullmatch(r"cpu|(auto|cuda)(:[0-9]{1,4})?", device):
        raise SpecError(f"{device!r} is not a device; use auto, cpu, cuda or cuda:N")
    return device


def uses_gpu(device: str) -> bool:
    return device != "cpu" and (
        device.startswith("cuda") or not findings.first_fault(findings.driver())
    )


def for_workers(device: str, count: int | None) -> list[str]:
    """The device of each worker of `feedline serve`: by default, one on each usable GPU."""
    driver = findings.driver() if device in ("auto", "cuda") else None
    if driver is None or findings.first_fault(driver):
        return [device] * (count or 1)
    return [f"{device}:{number % driver.gpus}" for number in range(count or driver.gpus)]
