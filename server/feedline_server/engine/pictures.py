"""The fields of a batch that geometry touches: images, masks and boxes."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.wire.layout import Blank
from feedline_server.codecs.decode import LIBRARY_BYTES_PER_PIXEL
from feedline_server.codecs.images import inspect
from feedline_server.codecs.libraries import BadImageError
from feedline_server.kernels.backend import Backend, Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.boxes import Boxes
from feedline_server.kernels.geometry import GeometryPlan
from feedline_server.kernels.masks import render_mask
from feedline_server.ops import geometric
from feedline_server.sources.base import Samples


class Pictures:
    """Draws the geometry from the headers alone, which gives every field's shape.

    `failures` grows as samples fail.
    """

    def __init__(
        self,
        name: str,
        samples: Samples,
        steps: Sequence[geometric.Placed],
        kinds: Mapping[str, str],
        ignore: int,
    ) -> None:
        self.name = name
        self._kinds = kinds
        self._ignore = ignore
        self._samples = samples
        self._images, self.failures = inspect(samples.images or (), samples.failures)
        if samples.marks is not None:
            self._images.put_marks(slice(None), samples.marks)
        sizes = self._images.upright_sizes
        self.geometry = geometry = GeometryPlan(sizes, self._boxes(sizes))
        if samples.frames is not None:
            frames = samples.frames
            # Swapped sides are a tool that read the header and not its orientation.
            differs = (np.sort(frames) != np.sort(sizes)).any(axis=1) & frames.all(axis=1)
            geometry.fail(
                differs, "it is {width} by {height}, not the size that its annotations state"
            )
        geometry.fixed_size = samples.fixed_size
        geometric.apply_placed(steps, geometry)
        self._check_followers()
        self.failures = geometry.failures | self.failures
        self._sizes = geometry.sizes
        if geometry.fixed_size is None:
            self._sizes[list(self.failures)] = 0
        else:
            self._sizes[:] = geometry.fixed_size  # Of those that failed too.

    def columns(self) -> dict[str, Any]:
        """Every field, with blanks for those that `render` writes."""
        geometry, finish = self.geometry, self.geometry.finish
        columns: dict[str, Any] = {self.name: self._room(finish.shapes, finish.dtype)}
        if self._samples.masks is not None:
            columns["mask"] = self._room(
                lambda sizes: sizes[:, ::-1], np.dtype(self._samples.mask_dtype)
            )
        for name, column in self._samples.columns.items():
            kind = self._kinds.get(name)
            if kind == "original size":
                if self._samples.frames is not None:  # After a Map it is already known.
                    column = geometry.original_sizes[:, ::-1]
            elif geometry.boxes is not None and isinstance(column, Ragged) and kind:
                boxes, shapes = geometry.boxes, column.shapes.copy()
                if (shapes[:, 0] != boxes.first_counts).any():
                    raise SpecError(f"a field named {name} must have one entry for each box")
                shapes[:, 0] = boxes.counts
                values = (
                    boxes.corners.ravel()
                    if kind == "boxes"
                    else column.values.reshape(int(column.shapes[:, 0].sum()), -1)[
                        boxes.kept
                    ].ravel()
                    if len(column.values)
                    else column.values
                )
                column = Ragged(values.astype(column.values.dtype), shapes)
            columns[name] = column
        return columns

    def render(self, columns: dict[str, Any], backend: Backend, run: RunTasks) -> Rendering:
        """Fills the blanks of `columns`, which lie in the outgoing buffer."""
        failures, image = self.failures, columns[self.name]
        out = (image.values if isinstance(image, Ragged) else image).reshape(-1).view(np.uint8)
        offsets = offsets_of(self._sizes.prod(axis=1)) * 3 * self.geometry.finish.dtype.itemsize
        work = Rendering(self._images.without(list(failures)), self.geometry, out, offsets)
        backend.render(work, run)
        if self._samples.masks is not None:
            masks, outs = self._samples.masks, columns["mask"]
            areas = self.geometry.original_sizes[work.rows].prod(axis=1)
            render = partial(self._render_masks, work, masks, outs)
            run(in_decoding_tasks(render, work.rows, LIBRARY_BYTES_PER_PIXEL * areas, 1))
        failures.update(work.failures)
        return work

    def _render_masks(
        self, work: Rendering, masks: Sequence[bytes | Array], outs: Any, rows: Array
    ) -> None:
        began = time.perf_counter()
        for row in rows.tolist():
            try:
                render_mask(masks[row], self.geometry, row, self._ignore, outs[row])
            except BadImageError as error:
                work.failures.setdefault(row, str(error))
        work.count_time(time.perf_counter() - began, 0)

    def _boxes(self, sizes: Array) -> Boxes | None:
        column = self._samples.columns.get("boxes")
        if not isinstance(column, Ragged) or column.shapes.shape[1] != 2:
            return None
        if (column.shapes[:, 1] != 4).any():
            raise SpecError("a field named boxes must have four corners for each box; rename it")
        boxes = Boxes(column.values, column.shapes[:, 0])
        if self._samples.relative_boxes:
            boxes.scale(sizes)
        # A user's boxes may be in any form, so they are left alone until an op moves them.
        if self._samples.relative_boxes or self._samples.frames is not None:
            boxes.reframe(np.zeros(2), sizes)
        return boxes

    def _check_followers(self) -> None:
        """What ought to move with the image, and cannot, must not be left behind in silence."""
        names = {"mask", "masks", "keypoints", *(["boxes"] if self.geometry.boxes is None else [])}
        if self.geometry.steps and (stuck := sorted(names & self._samples.columns.keys())):
            raise SpecError(
                f"the field {stuck[0]!r} cannot follow a crop, resize or flip: only a mask of "
                "(height, width) and boxes of (k, 4) can. Do the geometry in your own code"
            )

    def _room(self, shapes_of: Any, dtype: np.dtype[Any]) -> Blank | Ragged:
        if fixed := self.geometry.fixed_size:
            return Blank(dtype, (len(self._sizes), *shapes_of(np.array([fixed]))[0].tolist()))
        shapes = shapes_of(self._sizes)
        return Ragged(Blank(dtype, (int(shapes.prod(axis=1).sum()),)), shapes)
