"""An image's instance masks as COCO states them: polygons and runs, which are not yet drawn.

They travel as one file of int32: the magic, the numbers of objects and of parts, a row for each
part, and then all the parts' numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.codecs.libraries import BadImageError

MAGIC = b"\x93OUTLINE"
# A part's columns. A polygon has no size, and its numbers are each corner's x and y. Runs have the
# size of their image, and their numbers are where each ends, down the columns, from a clear one.
OBJECT, WIDTH, HEIGHT, START, STOP, COLUMNS = range(6)
# As in pycocotools, a corner is rounded to this many steps a pixel.
FINE = 5
_FARTHEST = 1 << 24
_LONGEST_COUNT = 7


class Part(NamedTuple):
    numbers: Array
    width: int = 0
    height: int = 0


class Outlines(NamedTuple):
    objects: int
    parts: Array
    numbers: Array


def parts_of(segmentation: Any) -> list[Part]:
    """Of one annotation. It raises ValueError, with what is wrong."""
    if isinstance(segmentation, dict):
        return [_runs_of(segmentation)]
    if not isinstance(segmentation, list) or not segmentation:
        raise ValueError("it has neither polygons nor an RLE")
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    # With fewer than three corners a part covers nothing. COCO itself has a few.
    if not (parts := [polygon_of(each) for each in map(_corners_of, polygons) if len(each) >= 6]):
        raise ValueError("a polygon needs three corners or more")
    return parts


def _numbers_in(values: Any, what: str) -> Array:
    is_flat = isinstance(values, list) and set(map(type, values)) <= {int, float}
    if not is_flat or not all(
        abs(each) < 1 << 31 for each in (min(values, default=0), max(values, default=0))
    ):
        raise ValueError(f"{what} must be a flat list of numbers, not {values!r:.60}")
    return np.array(values, np.float64)


def _corners_of(polygon: Any) -> Array:
    values = _numbers_in(polygon, "a polygon")
    if len(values) % 2:
        raise ValueError(
            f"a polygon has {len(values)} numbers, and needs an x and a y for each corner"
        )
    if not np.abs(values).max(initial=0) < _FARTHEST:
        raise ValueError("a polygon has a corner that is not finite, or is far outside any image")
    return values


def polygon_of(corners: Array) -> Part:
    """`corners` has an x and a y for each, in pixels."""
    return Part(np.asarray(FINE * corners + 0.5, np.int32))


def _runs_of(rle: dict[str, Any]) -> Part:
    size, counts = _numbers_in(rle.get("size"), "an RLE's size"), rle.get("counts")
    if len(size) != 2 or (size % 1).any() or not (size.min() > 0 and size.prod() <= limits.PIXELS):
        raise ValueError(f"an RLE's size must be a height and a width, not {rle['size']!r:.60}")
    height, width = map(int, size)
    lengths = (
        _unpacked(counts) if isinstance(counts, str) else _numbers_in(counts, "an RLE's counts")
    )
    if (lengths < 0).any() or (lengths % 1).any():
        raise ValueError("an RLE's counts must be whole numbers from 0")
    if lengths.sum() != width * height:
        raise ValueError(
            f"an RLE's counts add up to {lengths.sum():.0f}, and its size to {width * height}"
        )
    return Part(lengths.cumsum().astype(np.int32), width, height)


def _unpacked(text: str) -> Array:
    """A count is signed, with five bits in each character and a sixth if more follow.

    From the fourth on, it is the difference from the count two before.
    """
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - ord("0")
    stops = np.flatnonzero(codes & 32 == 0) + 1
    widths = np.diff(stops, prepend=0)
    if len(codes) not in stops[-1:] or (codes >> 6).any() or widths.max() > _LONGEST_COUNT:
        raise ValueError(f"an RLE's counts are cut short, or not COCO's characters: {text!r:.60}")
    places = np.arange(len(codes)) - np.repeat(stops - widths, widths)
    counts: Array = np.add.reduceat((codes & 31) << 5 * places, stops - widths)
    counts -= (codes[stops - 1] >> 4) << 5 * widths
    for first in (1, 2):
        counts[first::2] = counts[first::2].cumsum()
    return counts


def packed(objects: Sequence[Sequence[Part]]) -> bytes:
    parts = [(number, part) for number, own in enumerate(objects) for part in own]
    offsets = offsets_of(np.array([len(part.numbers) for _, part in parts], np.int64)).tolist()
    rows = [(n, *part[1:], *offsets[at : at + 2]) for at, (n, part) in enumerate(parts)]
    pieces = [
        np.array([len(objects), len(parts)]),
        np.ravel(rows),
        *(part.numbers for _, part in parts),
    ]
    return MAGIC + np.concatenate(pieces, dtype="<i4", casting="unsafe").tobytes()


def unpacked(data: bytes) -> Outlines:
    """Whatever its numbers are, drawing them is safe."""
    words = np.frombuffer(data, "<i4", (len(data) - len(MAGIC)) // 4, len(MAGIC)).astype(np.int32)
    if len(words) < 2 or words[:2].min() < 0 or (end := 2 + COLUMNS * int(words[1])) > len(words):
        raise BadImageError("its outlines are cut short")
    return Outlines(int(words[0]), words[2:end].reshape(-1, COLUMNS), words[end:])
