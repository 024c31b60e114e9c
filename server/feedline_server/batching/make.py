"""Makes a batch: a pure function of the recipe and the Ask."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Column, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, limits
from feedline.wire.spec import check_range
from feedline_server.backends.base import Backend, Rendering, Run
from feedline_server.backends.headers import BadImageError, Encoded, inspect
from feedline_server.backends.sandbox import Sandbox
from feedline_server.batching.recipe import Recipe
from feedline_server.geometry import ops
from feedline_server.geometry.draws import Draws
from feedline_server.geometry.scene import Scene
from feedline_server.plan import shards
from feedline_server.plan.order import ids_at
from feedline_server.readers.base import Samples
from feedline_server.readers.storage import as_data_errors

Allocate = Callable[[int], Array]


@dataclass(frozen=True)
class Tools:
    backend: Backend
    run: Run
    sandbox: Sandbox


def make_batch(
    recipe: Recipe, ask: pb.Ask, tools: Tools, allocate: Allocate
) -> tuple[pb.Answer, Array]:
    """The bytes are in the last buffer that `allocate` gave. Any earlier one is no longer used."""
    reader, began = recipe.reader, time.perf_counter()
    ends = _step_ends(ask, recipe)
    positions = shards.positions_in(ask.bounds, ask.shards, ask.num_shards)
    ids = ids_at(ask.order, ask.epoch, reader.size, positions)
    with as_data_errors():
        samples = reader.read(ids)
    read_seconds = time.perf_counter() - began

    crashes = _crashes(ask, ids, samples, tools.sandbox)
    failures = crashes | samples.failures
    images = [_inspect(data, row, failures) for row, data in enumerate(samples.images)]
    sizes = [image.upright_size if image else (1, 1) for image in images]
    scene = Scene(np.array(sizes, np.int64).reshape(-1, 2))
    ops.apply(recipe.ops, scene, Draws(ask.order.seed, ask.epoch, ids))
    failures = scene.failures | failures

    blank, offsets = _image_column(recipe, scene, list(failures))
    columns = {layout.IDS: ids, layout.VALID: positions < reader.size, "image": blank}
    packed = layout.pack(columns | samples.columns, allocate)
    start = packed.columns[2].arrays[0].offset
    usable = [None if row in failures else image for row, image in enumerate(images)]
    work = Rendering(usable, scene, packed.buffer[start : start + offsets[-1]], offsets)
    planning_seconds = time.perf_counter() - began - read_seconds
    tools.backend.render(work, tools.run)
    failures |= work.failures

    answer = pb.Answer()
    kept = np.ones(len(ids), bool)
    for row, reason in sorted(failures.items()):
        kept[row] = False
        if positions[row] < reader.size:  # A repeat that only pads is nobody's loss.
            answer.failures.add(
                step=int(np.searchsorted(ends, row, "right")),
                sample_id=int(ids[row]),
                sample=printable(reader.name(int(ids[row]))),
                reason=printable(reason),
                crashed=row in crashes,
            )
    if failures:
        packed = layout.pack(_without(packed, kept, ask.keep_failed_rows), allocate)
        ends = ends if ask.keep_failed_rows else offsets_of(kept)[ends]
    answer.rows.extend(np.diff(ends, prepend=0).tolist())
    answer.columns.extend(packed.columns)
    answer.size = len(packed.buffer)
    answer.timing.read, answer.timing.decode = read_seconds, work.decode_seconds
    answer.timing.augment = planning_seconds + work.augment_seconds
    return answer, packed.buffer


def _step_ends(ask: pb.Ask, recipe: Recipe) -> Array:
    """Checks the Ask before any work, and returns the row at which each step ends."""
    check_range("the number of steps", len(ask.bounds) - 1, 1, limits.STEPS_PER_ASK)
    check_range("num_shards", ask.num_shards, 1, limits.SHARDS)
    check_range("contiguous_shards", ask.order.contiguous_shards, 0, limits.SHARDS)
    for values, stop in ((ask.bounds, 1 << 62), (ask.shards, ask.num_shards)):
        if any(a >= b for a, b in itertools.pairwise([*values, stop])):
            raise SpecError("an Ask's bounds and shards must ascend, and be in range")
    counts = shards.count_before(ask.bounds, ask.shards, ask.num_shards)
    samples = int(counts[-1] - counts[0])
    check_range("the batch size", samples, 0, limits.BATCH_SIZE)
    if recipe.image.form == pb.FORM_DENSE:
        image_bytes = int(np.prod(recipe.image.shape)) * np.dtype(recipe.image.dtype).itemsize
        layout.check_size(samples * image_bytes)
    ends: Array = counts[1:] - counts[0]
    return ends


def _crashes(ask: pb.Ask, ids: Array, samples: Samples, sandbox: Sandbox) -> dict[int, str]:
    known = np.flatnonzero(np.isin(ids, ask.crashing_ids)).tolist() if ask.crashing_ids else []
    crashes = dict.fromkeys(known, "it crashes or hangs the decoder")
    for row, data in enumerate(samples.images if ask.suspect else ()):
        if row not in crashes and (crash := sandbox.crash_of(data)):
            crashes[row] = crash
    return crashes


def _inspect(data: bytes, row: int, failures: dict[int, str]) -> Encoded | None:
    try:
        return None if row in failures else inspect(data)
    except BadImageError as error:
        failures[row] = str(error)
        return None


def _image_column(recipe: Recipe, scene: Scene, failed: list[int]) -> tuple[Any, Array]:
    """Room for the images, and the byte at which each begins."""
    dtype, shapes = scene.finish.dtype, scene.finish.shapes(scene.sizes)
    if recipe.image.form == pb.FORM_DENSE:
        offsets = offsets_of(shapes.prod(axis=1)) * dtype.itemsize
        return layout.Blank(dtype, (len(shapes), *recipe.image.shape)), offsets
    shapes[failed] = scene.finish.shapes(np.zeros((1, 2), np.int64))
    offsets = offsets_of(shapes.prod(axis=1))
    return Ragged(layout.Blank(dtype, (int(offsets[-1]),)), shapes), offsets * dtype.itemsize


def _without(packed: layout.Packed, kept: Array, leave_blanks: bool) -> dict[str, Column]:
    """Copies of the columns, with the failed rows taken out or made zeros."""
    columns = layout.unpack(packed.buffer, packed.columns)
    for name, column in columns.items():
        if isinstance(column, Ragged):
            of_kept = np.repeat(kept, np.diff(column.offsets))
            values = _keep(column.values, of_kept, leave_blanks)
            columns[name] = Ragged(values, column.shapes[kept | leave_blanks])
        else:
            blanked = leave_blanks and name == layout.IDS
            columns[name] = column.copy() if blanked else _keep(column, kept, leave_blanks)
    return columns


def _keep(array: Array, kept: Array, leave_blanks: bool) -> Array:
    if leave_blanks:
        array[~kept] = 0
    return array[kept | leave_blanks]
