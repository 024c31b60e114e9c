"""Makes mosaics a few at a time, from their files to the outgoing buffer.

So the tiles and the canvases stay in the processor's caches, and no batch holds all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs.decode import scratch_bytes, scratch_for
from feedline_server.codecs.images import ABSENT, ADDRESS, FORM, Images
from feedline_server.codecs.jpeg.scan import Room
from feedline_server.jit.compiled import compiled, lean
from feedline_server.jit.native import copy
from feedline_server.kernels.backend import Backend, Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.cpu.backend import CpuBatch
from feedline_server.transforms.base import BLACK, Fill

# About the most that a task's canvases and tiles take at once, unless one sample's take more.
_BYTES_AT_ONCE = 6 << 20
# A task has no more pixels than this, or about 15 ms of work, unless one sample has more.
_PIXELS_PER_TASK = 1 << 22
# For a pixel between two passes: two images in RGB.
_BYTES_BETWEEN_PASSES = 6
# The columns of a sample's rectangles, of which the first is its canvas and the others its tiles:
_START, _X, _Y, _WIDTH, _HEIGHT = range(5)


class Layer(NamedTuple):
    """A batch of tiles. Their one output has only a plan."""

    work: Rendering
    # Shape (samples, any number): each sample's tiles, or -1.
    tiles: Array
    # For each tile, its corner in the part of its canvas that is made.
    corners: Array


@dataclass
class Mosaics(Rendering):
    """Some of its images are canvases. Their rows of the table lack only the pixels' address."""

    layers: Sequence[Layer] = ()
    # The x, y, width and height of the part of each canvas that is made. It is empty for the rest.
    regions: Array = field(default_factory=lambda: np.empty((0, 4), np.int64))
    fill: Fill = BLACK


@runtime_checkable
class KeepsImages(Protocol):
    """A backend that keeps something of the images that it has seen."""

    def with_kept(self, work: Rendering, run: RunTasks) -> Images:
        """The images, with the pixels or the marks of those that it has or can keep."""


def render_mosaics(work: Mosaics, backend: Backend, run: RunTasks) -> None:
    """On the CPU, whatever the backend."""
    if isinstance(backend, KeepsImages):
        _use_cache(work, work, backend, run)
    batch, rows = _MosaicBatch(work), work.rows
    pixels = batch.held // 3 + sum(plan.made[:, 2:].prod(axis=1) for plan in work.plans)
    count = max(1, _PIXELS_PER_TASK * len(rows) // max(int(pixels[rows].sum()), 1))
    run(in_decoding_tasks(batch.render_in_turn, rows, batch.scratch[rows], count))


def _use_cache(work: Rendering, timed: Rendering, cache: KeepsImages, run: RunTasks) -> None:
    work.images = cache.with_kept(work, run)
    if work is not timed:
        timed.count_time(work.decode_seconds, 0)
    for layer in work.layers if isinstance(work, Mosaics) else ():
        _use_cache(layer.work, timed, cache, run)


class _TileBatch(CpuBatch):
    def __init__(self, work: Rendering) -> None:
        super().__init__(work)
        between = np.max([plan.largest_between for plan in work.plans], axis=0)
        # The bytes that making each image takes.
        self.scratch = scratch_bytes(self.images.table, self.stored)
        self.scratch += _BYTES_BETWEEN_PASSES * between + (self.shared_bytes if work.shared else 0)

    def make(self, rows: Array, out: Array, starts: Array) -> float:
        """Gives the seconds of decoding."""
        scratch = scratch_for(self.images.table[rows], self._needed[rows])
        return self._make(rows, out, starts, scratch)


class _MosaicBatch(_TileBatch):
    def __init__(self, work: Mosaics) -> None:
        super().__init__(work)
        self._layers: list[tuple[_TileBatch, Array, Array, Array]] = []
        rectangles = [np.insert(work.regions[:, None] * [0, 0, 1, 1], _START, 0, axis=2)]
        largest = np.zeros_like(self.scratch)
        for own, tiles, corners in (each for each in work.layers if len(each.work.rows)):
            batch = _MosaicBatch(own) if isinstance(own, Mosaics) else _TileBatch(own)
            tiles = np.where(own.images.table[tiles, FORM] == ABSENT, -1, tiles)
            table = np.column_stack([corners[:, 0] * 0, corners, own.plans[0].made[:, 2:]])
            slots = sum(each.shape[1] for each in rectangles) + np.arange(tiles.shape[1])
            rectangles.append(table[tiles] * (tiles[..., None] >= 0))
            largest = np.maximum(largest, (batch.scratch[tiles] * (tiles >= 0)).max(axis=1))
            self._layers.append((batch, tiles, slots, np.zeros(len(table), np.int64)))
        self._rectangles = np.concatenate(rectangles, axis=1)
        sizes = 3 * self._rectangles[..., _WIDTH] * self._rectangles[..., _HEIGHT]
        self._rectangles[..., _START] = sizes.cumsum(axis=1) - sizes
        # The bytes of each sample's canvas and tiles.
        self.held = sizes.sum(axis=1)
        self.scratch += self.held + largest
        # From the first pixel that is made of a canvas, back to where its very first would be.
        x, y, width, _ = work.regions.T
        self._origins = -3 * (y * width + x)
        self._line = np.tile(np.array(work.fill, np.uint8), width.max(initial=0))

    def render_in_turn(self, rows: Array) -> None:
        turns = self.held[rows].cumsum() // _BYTES_AT_ONCE
        for some in np.split(rows, np.flatnonzero(np.diff(turns)) + 1):
            self.render(some)

    def _make(self, rows: Array, out: Array, starts: Array, scratch: tuple[Array, Room]) -> float:
        painted, decoding = rows[self.held[rows] > 0], 0.0
        offsets, rectangles = offsets_of(self.held[painted]), self._rectangles[painted]
        rectangles[..., _START] += offsets[:-1, None]
        memory = np.empty(offsets[-1], np.uint8)
        for batch, tiles, slots, tile_starts in self._layers:
            is_made = (own := tiles[painted]) >= 0
            tile_starts[own[is_made]] = rectangles[:, slots, _START][is_made]
            decoding += batch.make(own[is_made], memory, tile_starts)
        paint_canvases(memory, rectangles, self._line)
        addresses = memory.ctypes.data + offsets[:-1] + self._origins[painted]
        self.images.table[painted, ADDRESS] = addresses
        return decoding + super()._make(rows, out, starts, scratch)


@compiled
def paint_canvases(memory: Array, rectangles: Array, line: Array) -> None:
    """Each sample's tiles lie within its canvas. `line` is a row of fill, as long as any."""
    for own in rectangles:
        _paint_canvas(memory, own, line)


@lean
def _paint_canvas(memory: Array, own: Array, line: Array) -> None:
    pitch = 3 * own[0, _WIDTH]
    for y in range(own[0, _HEIGHT]):
        at, done = own[0, _START] + y * pitch, 0
        for n in range(1, len(own)):
            if 0 <= y - own[n, _Y] < own[n, _HEIGHT]:
                left, length = 3 * own[n, _X], 3 * own[n, _WIDTH]
                copy(memory, at + done, line, 0, max(left - done, 0))
                start = own[n, _START] + (y - own[n, _Y]) * length
                copy(memory, at + left, memory, start, length)
                done = max(done, left + length)
        copy(memory, at + done, line, 0, pitch - done)
