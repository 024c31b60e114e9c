"""Annotations of a photograph whose EXIF data states a turn.

Some tools show the annotator the stored pixels, and some the upright picture.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs import outlines
from feedline_server.codecs.arrays import REVERSED
from feedline_server.kernels.cpu.drawing import draw_outlines

# Boxes often reach a little past their image's edge.
_SLACK = 1.05


class Turn(NamedTuple):
    """From a picture of this size, as an EXIF orientation states it."""

    width: int
    height: int
    orientation: int

    @property
    def stored(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def upright(self) -> tuple[int, int]:
        return self.stored[::-1] if self.orientation > 4 else self.stored

    def undone(self) -> Turn:
        return Turn(*self.upright, {6: 8, 8: 6}.get(self.orientation, self.orientation))

    def drawn_on(self, stated: tuple[int, ...], boxes: Array, exif: bool) -> str:
        """ "stored" or "upright", or nothing if the stated size and the boxes do not tell."""
        reach = boxes[:, 2:].max(axis=0, initial=0)
        fits_stored, fits_upright = (
            bool((reach <= _SLACK * np.array(size)).all()) for size in (self.stored, self.upright)
        )
        # Only a tool that applies the turn states the upright size. Any may state the stored one.
        states_upright = stated == self.upright != self.stored
        if fits_stored and not fits_upright:
            return "" if states_upright and exif else "stored"
        if states_upright or (fits_upright and not fits_stored):
            return "upright"
        # With exif=False, the user has said that the stored pixels are the picture.
        return "" if exif else "stored"

    def move_boxes(self, boxes: Array) -> None:
        boxes[:] = np.sort(self._moved(boxes.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)

    def move_points(self, points: Array, flip_pairs: Sequence[tuple[int, int]] | None) -> None:
        is_labelled = points.any(axis=2)
        points[is_labelled, :2] = self._moved(points[is_labelled, :2])
        for one, other in (flip_pairs or ()) if self.orientation in (2, 4, 5, 7) else ():
            points[:, [one, other]] = points[:, [other, one]]

    def moved_outlines(self, data: bytes) -> bytes:
        """As runs, since a turned polygon would not cover the very same pixels."""
        own, objects = outlines.unpacked(data), []
        sizes = own.parts[:, outlines.WIDTH : outlines.HEIGHT + 1]
        if (sizes.any(axis=1) & (sizes != self.stored).any(axis=1)).any():
            return data  # Its runs are of another picture, and are checked against that.
        mask = np.empty((1, self.height, self.width), np.uint8)
        for number in range(own.objects):
            draw_outlines(own, np.array([number]), np.array(self.stored), [], 0, mask)
            turned = np.flip(mask[0], tuple(np.flatnonzero(REVERSED[self.orientation])))
            columns = (turned if self.orientation > 4 else turned.T).ravel()
            ends = np.flatnonzero(np.diff(columns, prepend=np.uint8(0)))
            objects.append([outlines.Part(np.append(ends, len(columns)), *self.upright)])
        return outlines.packed(objects)

    def _moved(self, points: Array) -> Array:
        points = np.where(REVERSED[self.orientation][::-1], self.stored - points, points)
        return points[..., ::-1] if self.orientation > 4 else points
