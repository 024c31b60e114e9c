"""Compiles every kernel now, and not at its first use. An image's build runs this file."""

from __future__ import annotations

import numpy as np

from feedline.fields import Ragged
from feedline.v1.worker_pb2 import Order
from feedline.wire.stream import Part, Plan, Stage
from feedline_server.codecs import flac
from feedline_server.codecs.decode import DECODERS, decode_whole
from feedline_server.codecs.images import ORIENTATION, inspect
from feedline_server.codecs.jpeg.marks import mark_each
from feedline_server.codecs.jpeg.scan import room_for
from feedline_server.codecs.outlines import packed, unpacked
from feedline_server.codecs.word_cache import WordCache
from feedline_server.jit.background import wait_for
from feedline_server.jit.kernel_cache import COMPILING
from feedline_server.jit.native import copy_items, copy_words
from feedline_server.kernels.choose import probe_images
from feedline_server.kernels.cpu.affine import blend_raster
from feedline_server.kernels.cpu.chain import make_images, run_steps
from feedline_server.kernels.cpu.colour import gaussians
from feedline_server.kernels.cpu.iou_crops import draw_crops
from feedline_server.kernels.cpu.masks import draw_outlines
from feedline_server.kernels.cpu.mosaics import paint_canvases
from feedline_server.kernels.cpu.rasters import resample
from feedline_server.kernels.cpu.spectra import mel_powers, take_logs, transform_of
from feedline_server.kernels.cuda import gather
from feedline_server.ordering.mixture import Mixture
from feedline_server.ordering.order import ids_at
from feedline_server.ordering.packing import (
    STORED_TYPES,
    Places,
    cut_after,
    spans_in_parts,
    spans_in_rows,
    whole_in_rows,
    write_rows,
)
from feedline_server.ordering.stream import Trees
from feedline_server.sources.formats.tables.by_rows import WORD_TYPES, take_columns
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.bulk import read_each
from feedline_server.storage.seeks import find_marks
from feedline_server.system.activity import shown

_NONE, _NO_PAIRS = np.empty(0, np.int64), np.empty((0, 2), np.int64)
_LARGE = (*DECODERS.values(), make_images, run_steps, mark_each, read_each)


def compile_all() -> None:
    for each in _LARGE:
        each.start()
    _call_the_small_ones()
    wait_for(*_LARGE)


def _call_the_small_ones() -> None:
    ids_at(Order(shuffle=True), 0, 2, np.arange(2))
    sizes, seeds = np.ones((1, 2), np.int64), np.zeros(1, np.uint64)
    draw_crops(np.empty(0), np.zeros(1, np.int64), sizes, seeds, np.ones(4), np.ones(1), 1)
    resample(np.zeros((1, 1, 1), np.float32), 2, 2, 0)
    for real in (np.float32, np.float64):
        nothing = np.empty((0, 0, 1), real)
        blend_raster(nothing, _NONE, np.zeros(1, real), nothing)
    draw_outlines(unpacked(packed([])), _NONE, sizes[0], [], 0, np.empty((1, 1, 1), np.uint8))
    copy_words(_NONE, _NO_PAIRS)
    paint_canvases(np.empty(0, np.uint8), np.empty((0, 1, 5), np.int64), np.empty(0, np.uint8))
    Blobs.copied_from(_NONE, _NONE)
    whole_in_rows(np.ones(1, np.int64), 1)
    spans_in_rows(Places.of(_NONE, _NONE, _NONE), _NONE, 1, False)
    spans_in_parts(_NO_PAIRS, _NONE, _NONE, 1, False)
    rows = [np.empty((0, 1), dtype) for dtype in (np.int64, np.int32, np.int32)]
    for dtype in STORED_TYPES:
        write_rows(np.empty(0, dtype), _NO_PAIRS, 0, 0, *rows)
    cut_after(0, _NONE, *rows)
    trees = Trees.of(Plan((Part("", 0, "", 1),), (Stage(0, (1,)),)))
    trees.positions_of(0, trees.locate(_NONE)[1])
    copy_items(_NONE, _NONE, _NONE, _NONE, np.empty(0, np.uint8), 1)
    for word in WORD_TYPES:
        table = np.frombuffer(b"", word).reshape(0, 1)
        take_columns(table, _NONE, _NONE, np.empty((0, 0), word))
    transform = transform_of(np.ones(4), np.ones((1, 3)))
    mel_powers(np.zeros(4, np.float32), 1, transform, np.empty((1, 1), np.float32))
    take_logs(np.empty(0, np.float32), 1.0, 1.0)
    flac.decode(np.zeros(42, np.uint8), np.empty(0, np.float32))
    WordCache().encode([], lambda _: Ragged(_NONE, _NO_PAIRS))
    Mixture([1], [1], 1).draw(_NONE, 0)
    find_marks(_NO_PAIRS, _NO_PAIRS, _NO_PAIRS, _NONE)
    inspect([b"no JPEG"])
    images, no_regions = probe_images(), np.empty((0, 4), np.int64)
    no_jpegs = gather.measure(images.table[:0], no_regions)[0]
    gather.gather_jpegs(images.table[:0], no_jpegs, np.empty(0, np.uint8), *room_for(0))
    gaussians(3, np.ones(1))
    images.table[0, ORIENTATION] = 2
    decode_whole(images, 0)


if __name__ == "__main__":
    with shown(COMPILING):
        compile_all()
