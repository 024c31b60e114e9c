"""The segmentations and keypoints of a COCO file's annotations."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs import outlines
from feedline_server.storage.index import Index

# How a name says its side: as the word, as a letter that stands alone, or as a capital at an end.
_SIDE = re.compile(
    r"(?i:left|right|(?<![a-z])[lr](?![a-z]))|^[LR](?=[A-Z][a-z])|(?<=[a-zA-Z])[LR]$"
)
# As in "lhip". Many words begin so, so one such pair alone is taken for chance.
_FIRST_LETTER = re.compile(r"^[lr]")
_OPPOSITES = {"left": "right", "right": "left", "l": "r", "r": "l"}


# The key that marks an annotation whose box comes from its shapes.
def with_box(entry: dict[str, Any]) -> dict[str, Any]:
    """Gives an annotation that has no box, or one of four zeros, the box of its shapes."""
    if entry.get("bbox") not in (None, [], [0, 0, 0, 0]) or "image_id" not in entry:
        return entry
    try:
        points = _points_of(entry)
    except (TypeError, ValueError, OverflowError):
        entry["bbox"] = entry.get("bbox") or "none, and its shape is malformed"
        return entry
    if len(points) and (sides := np.ptp(points, axis=0)).all():
        entry["bbox"] = [*points.min(axis=0), *sides]
    return entry


def _points_of(entry: dict[str, Any]) -> Array:
    """The corners of its polygons or of its runs, or else its labelled keypoints."""
    if not (shape := entry.get("segmentation")):
        points = np.array(entry.get("keypoints") or (), np.float64).reshape(-1, 3)
        return points[points[:, 2] > 0, :2]
    ends, _, height = outlines.parts_of(shape)[0]
    if not height:
        polygons = shape if isinstance(shape[0], list) else [shape]
        return np.concatenate([each for each in polygons if len(each) >= 6]).reshape(-1, 2)
    runs = np.column_stack([ends[:-1:2], ends[1::2] - 1])
    x, y = np.divmod(runs[runs[:, 0] <= runs[:, 1]], height)
    y[x[:, 0] < x[:, 1]] = 0, height - 1  # A run that goes on into the next column.
    # From the near corner of each run's first pixel to the far corner of its last.
    corners: Array = np.stack([x, y], axis=2) + np.array([[0.0], [1.0]])
    return corners.reshape(-1, 2)


def without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    if "segmentation" in entry or "keypoints" in entry:
        with_box(entry).pop("segmentation", None)  # Most of the file, and of the memory.
    return entry


def with_parts(entry: dict[str, Any]) -> dict[str, Any]:
    """Turns a segmentation into its parts, or into its fault, as soon as it has been read.

    As lists of floats, the polygons would take eight times the memory.
    """
    with_box(entry)
    if "segmentation" in entry:
        try:
            entry["segmentation"] = outlines.parts_of(entry["segmentation"])
        except ValueError as error:
            entry["segmentation"] = str(error)
    return entry


def checked_parts(entry: dict[str, Any], size: tuple[int, int]) -> list[outlines.Part]:
    """`size` is its image's stated one, or zeros. It raises ValueError, with what is wrong."""
    if isinstance(parts := entry.get("segmentation", "it has none"), str):
        raise ValueError(f"has no sound segmentation: {parts}")
    _, width, height = parts[0]
    # The stated sides may be those before the image is turned upright.
    if width and all(size) and sorted(size) != sorted((width, height)):
        raise ValueError(
            f"has an RLE of {width} by {height}, for an image of {size[0]} by {size[1]}"
        )
    return list(parts)


def outline_index(objects: Sequence[Sequence[outlines.Part]], offsets: Array) -> Index:
    """Image i has the objects from `offsets[i]` to the next."""
    files = [outlines.packed(objects[a:b]) for a, b in itertools.pairwise(offsets.tolist())]
    return {
        "outlines": np.frombuffer(b"".join(files), np.uint8),
        "outline_offsets": offsets_of(np.array([len(each) for each in files])),
    }


def joint_names(category: dict[str, Any]) -> list[str]:
    return [str(name) for name in category.get("keypoints") or ()]


def checked_points(entry: dict[str, Any], joints: int) -> Array:
    """`joints` is how many its category names, or 0. An object may have no points at all."""
    try:
        points = np.array(entry.get("keypoints") or (), np.float32).reshape(-1, 3)
        if np.isfinite(points).all() and (len(points) in (0, joints) or not joints):
            return points
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"needs an x, a y and a visibility for each of {joints or 'its'} keypoints: "
        f"{entry['keypoints']!r:.100}"
    )


def keypoint_index(objects: Sequence[Array], names: Sequence[Sequence[str]]) -> Index:
    """An object with fewer joints than the most gets points that nobody has labelled."""
    joints = max(map(len, (*objects, *names)), default=0)
    table = np.zeros((len(objects), joints, 3), np.float32)
    for row, points in zip(table, objects, strict=True):
        row[: len(points)] = points
    pairs = {_flip_pairs(each) for each in names if each}
    return {
        "keypoints": table,
        "flip_pairs": None if len(pairs) > 1 else list(next(iter(pairs), ())),
        "joints": " / ".join(dict.fromkeys(" ".join(each).lower() for each in names if each)),
    }


def _flip_pairs(names: Sequence[str]) -> tuple[tuple[int, int], ...]:
    def pairs_by(side: re.Pattern[str]) -> tuple[tuple[int, int], ...]:
        mirrored = (side.sub(lambda found: _OPPOSITES[found[0].lower()], name) for name in names)
        others = enumerate(places.get(name.lower(), -1) for name in mirrored)
        return tuple((place, other) for place, other in others if place < other)

    places = {name.lower(): place for place, name in enumerate(names)}
    by_letter = pairs_by(_FIRST_LETTER)
    return pairs_by(_SIDE) or (by_letter if len(by_letter) > 1 else ())
