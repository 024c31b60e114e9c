"""Picks a worker's backend, and proves that it works before any trainer depends on it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.errors import FeedlineError, SpecError
from feedline_server.backends.base import Backend
from feedline_server.backends.cpu.backend import CpuBackend
from feedline_server.backends.cuda import findings
from feedline_server.backends.cuda.backend import LANES, CudaBackend
from feedline_server.backends.cuda.lane import Lane
from feedline_server.backends.devices import check_device
from feedline_server.backends.probe import render_probe

_log = logging.getLogger(__name__)
# The GPU's decoder rounds and upsamples a little differently.
_MEAN_LEVELS = 2.0


def choose_backend(device: str, gpu_memory: int, threads: int) -> Backend:
    """As a device, "auto:N" is "auto" for the N-th card, counting round if there are fewer."""
    cpu = CpuBackend()
    render_probe(cpu)
    kind, _, number = check_device(device).partition(":")
    if kind == "cpu":
        return cpu
    driver = findings.driver()
    try:
        if fault := findings.first_fault(driver):
            raise SpecError(fault)
        assert driver is not None
        card = int(number or 0) % driver.gpus if kind == "auto" else int(number or 0)
        if card >= driver.gpus:
            raise SpecError(f"only {driver.gpus} GPUs are visible, numbered from 0")
        return _open_card(card, gpu_memory, threads)
    except FeedlineError as error:
        if kind == "cuda":
            raise SpecError(f"cannot use {device}: {error}. `feedline doctor` tells more") from None
        # Only worth a warning where someone has set the GPU up.
        level = logging.INFO if fault else logging.WARNING
        _log.log(level, "using the CPU, not a GPU: %s", error)
        return cpu


def proven(name: str, new_lane: Callable[[], Lane], gpu_memory: int) -> CudaBackend:
    """The backend, once its own decoder and kernel have matched the CPU's on a probe."""
    backend = CudaBackend(name, new_lane, gpu_memory)
    try:
        pixels = render_probe(backend)
        backend.takes_cuts = bool((render_probe(backend, indexed=True) == pixels).all())
    except Exception as error:
        raise SpecError(f"the probe failed: {error}") from error
    if backend.decoded_on_gpu < 2 * len(pixels):
        raise SpecError(
            "the GPU did not decode the probe: nvJPEG did not load or does not suit the driver, "
            "or --gpu-memory is tiny"
        )
    difference = np.abs(pixels.astype(int) - render_probe(CpuBackend())).mean(axis=(1, 2, 3)).max()
    if difference > _MEAN_LEVELS:
        raise SpecError(f"the probe's pixels are {difference:.1f} levels from the CPU's on average")
    if not backend.takes_cuts:
        _log.warning("%s decodes a cut JPEG to other bytes, so it will use no seek index", name)
    backend.proven = True
    return backend


def _open_card(number: int, gpu_memory: int, threads: int) -> Backend:
    try:
        from feedline_server.backends.cuda.device import Device, DeviceLane

        device = Device(number, gpu_memory, decode_threads=-(-threads // LANES))
    except Exception as error:  # Whatever a broken installation raises.
        raise SpecError(f"CuPy cannot start, or cannot compile the kernel: {error}") from error
    return proven(f"cuda:{number}", partial(DeviceLane, device), gpu_memory)
