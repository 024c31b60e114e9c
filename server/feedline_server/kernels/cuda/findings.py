"""What this machine has of all that the CUDA backend needs, found without starting CuPy."""

from __future__ import annotations

import ctypes
import importlib.metadata
from typing import NamedTuple

_MAJORS = (12, 13)


class Driver(NamedTuple):
    # The newest CUDA that it runs.
    major: int
    gpus: int


class Finding(NamedTuple):
    subject: str
    found: str
    # None if it is in order.
    remedy: str | None = None


def driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        count.value = 0
    return Driver(version.value // 1000, count.value)


def installed() -> dict[str, str]:
    return {
        each.name.lower().replace("_", "-"): each.version
        for each in importlib.metadata.distributions()
        if each.name
    }


def examine(found: Driver | None, packages: dict[str, str]) -> list[Finding]:
    """In the order in which faults should be mended."""
    if found is None:
        return [Finding("driver", "no NVIDIA driver", "install one, or give the container a GPU")]
    if found.major < _MAJORS[0]:
        return [Finding("driver", f"for CUDA {found.major}", "upgrade it to one for CUDA 12 or 13")]
    best = min(found.major, _MAJORS[-1])
    builds = [major for major in _MAJORS if f"cupy-cuda{major}x" in packages]
    major = builds[0] if len(builds) == 1 and builds[0] <= best else best
    install = f'install Feedline with its "cuda{major}" extra'
    wanted, rival = f"cupy-cuda{major}x", f"cupy-cuda{sum(_MAJORS) - major}x"
    if rival in packages:
        # The two builds overwrite each other's files, so both must go.
        remedy = f"wrong extra: run `pip uninstall {rival} {wanted}`, then {install}"
        cupy = Finding("CuPy", rival, remedy)
    elif wanted in packages:
        cupy = Finding("CuPy", f"{wanted} {packages[wanted]}")
    else:
        cupy = Finding("CuPy", "no CuPy", install)
    visible = None if found.gpus else "check CUDA_VISIBLE_DEVICES and nvidia-smi"
    gpus = Finding("GPUs", f"{found.gpus or 'no GPU is'} visible", visible)
    return [Finding("driver", f"for CUDA {found.major}"), gpus, cupy]


def first_fault(found: Driver | None) -> str | None:
    findings = examine(found, installed() if found else {})
    return next((f"{each.found}; {each.remedy}" for each in findings if each.remedy), None)
