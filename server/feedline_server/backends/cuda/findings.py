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
    if major == 12:
        install += ', and not "server"'

    def package(subject: str, wanted: str, *rivals: str) -> Finding:
        if wrong := [name for name in rivals if name in packages]:
            # Rival builds overwrite each other's files, so both must go.
            remedy = (
                f"wrong extra: run `pip uninstall {' '.join([*wrong, wanted])}`, then {install}"
            )
            return Finding(subject, " and ".join(wrong), remedy)
        if wanted not in packages:
            return Finding(subject, f"no {subject}", install)
        return Finding(subject, f"{wanted} {packages[wanted]}")

    other = sum(_MAJORS) - major
    visible = None if found.gpus else "check CUDA_VISIBLE_DEVICES and nvidia-smi"
    return [
        Finding("driver", f"for CUDA {found.major}"),
        Finding("GPUs", f"{found.gpus or 'no GPU is'} visible", visible),
        package("CuPy", f"cupy-cuda{major}x", f"cupy-cuda{other}x"),
        package("nvImageCodec", f"nvidia-nvimgcodec-cu{major}", f"nvidia-nvimgcodec-cu{other}"),
        package("nvJPEG", "nvidia-nvjpeg-cu12" if major == 12 else "nvidia-nvjpeg"),
    ]


def first_fault(found: Driver | None) -> str | None:
    findings = examine(found, installed() if found else {})
    return next((f"{each.found}; {each.remedy}" for each in findings if each.remedy), None)
