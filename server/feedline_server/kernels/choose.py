"""Chooses the backend for a device, and shows with a small real batch that it works."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np
from PIL import Image

from feedline.errors import FeedlineError, SpecError
from feedline.fields import Array
from feedline_server.codecs.images import Images, inspect
from feedline_server.codecs.jpeg.marks import mark_each
from feedline_server.jit.kernel_cache import COMPILING
from feedline_server.kernels import changes
from feedline_server.kernels.backend import Backend, Output, Rendering, RunTasks
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cpu.chain import make_images, run_steps
from feedline_server.kernels.cuda import findings
from feedline_server.kernels.cuda.watchdog import OPENING_SECONDS, WATCHDOG
from feedline_server.kernels.devices import check_device
from feedline_server.kernels.marking import MarkingBackend
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.system.context import POLL_SECONDS, on_own_thread
from feedline_server.transforms import affine, filters
from feedline_server.transforms.base import Sampling
from feedline_server.transforms.plan import TransformPlan

_SIDE = 48
# The first two are JPEGs, with and without chroma subsampling.
PROBED_JPEGS = 2


def run_in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def probe_images() -> Images:
    y, x = np.mgrid[:160, :200]
    waves = [np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 13)]
    pixels = (127 + 100 * np.stack(waves, axis=2)).astype(np.uint8)
    files = []
    for subsampling in ("4:4:4", "4:2:0"):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", subsampling=subsampling)
        files.append(stream.getvalue())
    return inspect([*files, pixels])[0]


def render_probe(backend: Backend) -> Array:
    """Crops, resizes, flips, recolours and turns, so that every kernel has a part in it."""
    images = probe_images()
    geometry = TransformPlan(images.upright_sizes)
    geometry.crop_or_pad(np.array([37, 21]), np.array([131, 101]))
    geometry.resize(np.array([_SIDE, _SIDE]))
    geometry.flip(np.array([False, True, False]), axis=0)
    amounts, centres = np.array([1.2, 0.8, 0.1]), geometry.sizes / 2
    geometry.recolour(np.array([changes.CONTRAST, changes.BLUR, changes.HUE]), amounts, (3, 3))
    geometry.recolour(np.array([changes.EQUALIZE, changes.SHARPNESS, changes.GREY]), amounts)
    maps = affine.maps_of(10 * amounts, np.zeros((3, 2)), 1, centres, centres)
    geometry.map(amounts > 0.5, maps, Sampling(filters.BILINEAR, None))
    plan = PixelPlan(images.upright_sizes, geometry.transforms)
    out = np.zeros((len(amounts), _SIDE, _SIDE, 3), np.uint8)
    offsets = np.arange(len(amounts) + 1) * out[0].size
    backend.render(Rendering(images, [Output(plan, out.ravel(), offsets)]), run_in_turn)
    return out


_log = logging.getLogger(__name__)


class Upgrading:
    """Makes images on the CPU until a card has been proven. The bytes are the same."""

    def __init__(self, cpu: Backend, chosen: Future[Backend]) -> None:
        self._cpu, self._chosen = cpu, chosen

    @property
    def _current(self) -> Backend:
        return self._chosen.result() if self._chosen.done() else self._cpu

    @property
    def device(self) -> str:
        return self._current.device

    def prepare(self) -> None:
        self._current.prepare()

    def render(self, work: Rendering, run: RunTasks) -> None:
        self._current.render(work, run)

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return self._current.batches_to_fill(threads, samples)


def backend_for_worker(device: str, gpu_memory: int, marks_bytes: int, threads: int) -> Backend:
    """Under "auto", no job waits for the kernels that a card's probe has to compile."""
    choose = partial(choose_backend, device, gpu_memory, marks_bytes, threads)
    if not device.startswith("auto"):
        return choose()
    chosen = on_own_thread(choose)
    while not wait([chosen], POLL_SECONDS).done:
        if COMPILING.snapshot().what:
            _log.info("using the CPU while the kernels for a GPU are compiled")
            chosen.add_done_callback(lambda done: _log.info("now using %s", done.result().device))
            return Upgrading(CpuBackend(threads), chosen)
    return chosen.result()


def choose_backend(device: str, gpu_memory: int, marks_bytes: int, threads: int = 1) -> Backend:
    """As a device, "auto:N" is "auto" for the N-th card, counting round if there are fewer."""
    cpu = MarkingBackend(threads, marks_bytes)
    kind, _, number = check_device(device).partition(":")
    if kind == "cpu":
        return cpu
    with WATCHDOG.within(device, OPENING_SECONDS):
        driver = findings.driver()
    try:
        if fault := findings.first_fault(driver):
            raise SpecError(fault)
        assert driver is not None
        card = int(number or 0) % driver.gpus if kind == "auto" else int(number or 0)
        if card >= driver.gpus:
            raise SpecError(f"only {driver.gpus} GPUs are visible, numbered from 0")
        return _open_card(card, gpu_memory, marks_bytes, threads)
    except FeedlineError as error:
        if kind == "cuda":
            raise SpecError(f"cannot use {device}: {error}. `feedline doctor` tells more") from None
        # Only worth a warning where someone has set the GPU up.
        level = logging.INFO if fault else logging.WARNING
        _log.log(level, "using the CPU, not a GPU: %s", error)
        return cpu


def _open_card(number: int, gpu_memory: int, marks_bytes: int, threads: int) -> Backend:
    """The backend, once it has matched the CPU's on a probe."""
    for each in (make_images, run_steps, mark_each):
        each.start()
    try:
        from feedline_server.kernels.cuda.backend import QUEUES, CudaBackend
        from feedline_server.kernels.cuda.device import CudaQueue, Device

        device = Device(number)
        queues = [CudaQueue(device, gpu_memory // QUEUES) for _ in range(QUEUES)]
    except Exception as error:  # Whatever a broken installation raises.
        raise SpecError(f"CuPy cannot start, or cannot compile the kernels: {error}") from error
    backend = CudaBackend(f"cuda:{number}", queues, marks_bytes, threads)
    try:
        pixels = render_probe(backend)
    except Exception as error:
        raise SpecError(f"the probe failed: {error}") from error
    if wrong := (pixels != render_probe(CpuBackend())).sum():
        raise SpecError(f"{wrong} of the probe's {pixels.size} bytes differ from the CPU's")
    if backend.decoded_on_gpu < PROBED_JPEGS:
        raise SpecError("the GPU did not decode the probe: it is full, or --gpu-memory is tiny")
    backend.proven = True
    return backend
