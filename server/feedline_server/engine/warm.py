"""Compiles the kernels, or loads them if that was done before. An image's build runs this file."""

from __future__ import annotations

import numpy as np

from feedline.v1.worker_pb2 import Order
from feedline_server.codecs import flac
from feedline_server.codecs.decode import decode_whole
from feedline_server.codecs.images import ORIENTATION
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.codecs.jpeg.opening import room_for
from feedline_server.codecs.outlines import packed, unpacked
from feedline_server.jit.kernel_cache import TURN, compiling_together
from feedline_server.jit.native import copy_items, copy_words
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cpu.colour_ops import gaussians
from feedline_server.kernels.cpu.drawing import draw_outlines
from feedline_server.kernels.cpu.iou_crops import draw_crops
from feedline_server.kernels.cpu.resample import resample
from feedline_server.kernels.cpu.spectra import mel_powers, take_logs, transform_of
from feedline_server.kernels.cuda import gather
from feedline_server.kernels.probe import probe_images, render_probe
from feedline_server.plan.mixture import Mixture
from feedline_server.plan.order import ids_at
from feedline_server.plan.packing import (
    STORED_TYPES,
    Places,
    spans_in_rows,
    whole_in_rows,
    write_rows,
)
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.bulk import Paths, Reads, read_in_bulk
from feedline_server.storage.seeks import SeekIndex
from feedline_server.system.activity import shown

_NONE, _NO_PAIRS = np.empty(0, np.int64), np.empty((0, 2), np.int64)


def warm_up_command() -> None:
    """For a command that handles images, so that its threads and children need not compile."""
    with shown(TURN.activity), compiling_together():
        render_probe(CpuBackend())
        warm_up()
        marks_of(_NONE, _NONE)


def warm_up() -> None:
    """All that a worker needs beyond its backend's probe."""
    ids_at(Order(shuffle=True), 0, 2, np.arange(2))
    sizes, seeds = np.ones((1, 2), np.int64), np.zeros(1, np.uint64)
    draw_crops(np.empty(0), np.zeros(1, np.int64), sizes, seeds, np.ones(4), np.ones(1), 1)
    resample(np.zeros((1, 1, 1), np.float32), 2, 2, False)
    draw_outlines(unpacked(packed([])), _NONE, sizes[0], [], 0, np.empty((1, 1, 1), np.uint8))
    read_in_bulk(Reads(Paths.of([]), _NONE, _NO_PAIRS, _NO_PAIRS), ["/"], Blobs(_NONE))
    copy_words(_NONE, _NO_PAIRS)
    Blobs.copied_from(_NONE, _NONE)
    whole_in_rows(np.ones(1, np.int64), 1)
    spans_in_rows(Places.of(_NONE, _NONE, _NONE), _NONE, 1, False)
    rows = [np.empty((0, 1), dtype) for dtype in (np.int64, np.int32, np.int32)]
    for dtype in STORED_TYPES:
        write_rows(np.empty(0, dtype), _NO_PAIRS, 0, 0, *rows)
    copy_items(_NONE, _NONE, _NONE, _NONE, np.empty(0, np.uint8), 1)
    transform = transform_of(np.ones(4), np.ones((1, 3)))
    mel_powers(np.zeros(4, np.float32), 1, transform, np.empty((1, 1), np.float32))
    take_logs(np.empty(0, np.float32), 1.0, 1.0)
    flac.decode(np.zeros(42, np.uint8), np.empty(0, np.float32))
    Mixture([1], [1], 1).draw(_NONE, 0)
    SeekIndex("/", "", "", 0).marks_for(_NONE, Blobs(_NONE))
    images = probe_images()
    images.keys(_NONE)
    images.table[0, ORIENTATION] = 2
    decode_whole(images, 0)


def _warm_up_gathering() -> None:
    """What a GPU worker runs on the host. Its probe does this, but that needs a card."""
    no_images, no_regions = probe_images().table[:0], np.empty((0, 4), np.int64)
    no_jpegs, no_staging = gather.measure(no_images, no_regions)[0], np.empty(0, np.uint8)
    gather.gather_jpegs(no_images, no_jpegs, no_staging, *room_for(0))
    gather.gather_pixels(no_images, no_regions, _NONE, no_staging)
    gaussians(3, np.ones(1))


if __name__ == "__main__":
    warm_up_command()
    _warm_up_gathering()
