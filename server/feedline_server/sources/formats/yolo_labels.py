"""YOLO's label files: a line for each object, with its class and shares of the image's sides."""

from __future__ import annotations

from array import array
from collections.abc import Collection

import numpy as np

from feedline.fields import offsets_of
from feedline_server.storage.index import Index
from feedline_server.storage.text import NOT_UTF_8

# Tools round their numbers, and often leave a corner just outside the image.
_SLACK = 0.01
_SHARES = "is out of range; coordinates must be shares of the image's sides, from 0 to 1"
_Numbers = list[float]


class Labels:
    """Gathers the objects of one label file after another."""

    def __init__(self, known: Collection[int], joints: int, width: int) -> None:
        """Takes the classes that have names, and the two numbers of `kpt_shape` or else zeros."""
        self.known, self.joints, self.width = known, joints, width
        self._counts: list[int] = []
        self._faults: list[tuple[int, str]] = []
        # For each object. Arrays, since lists of floats would take eight times the memory.
        self._classes, self._corner_counts = array("q"), array("q")
        self._boxes, self._corners, self._points = array("f"), array("f"), array("f")

    def add(self, data: bytes) -> None:
        """Takes the next image's file. A line that only repeats an earlier one is one object."""
        objects = {}
        for number, line in enumerate(data.splitlines(), 1):
            try:
                if numbers := _numbers_in(line):
                    objects[tuple(numbers)] = self._object_of(numbers)
            except ValueError as error:
                self.add_fault(f", line {number}: {error}")
                return
        self._counts.append(len(objects))
        for numbers_of_line, (box, corners, points) in objects.items():
            self._classes.append(int(numbers_of_line[0]))
            self._corner_counts.append(len(corners))
            self._boxes.extend(box)
            self._corners.extend(corners)
            self._points.extend(points)

    def add_fault(self, fault: str) -> None:
        """For the next image. `fault` is to follow its label file's name."""
        self._faults.append((len(self._counts), fault))
        self._counts.append(0)

    def index(self) -> Index:
        count = len(self._classes)
        return {
            "offsets": offsets_of(np.array(self._counts, np.int64)),
            "classes": np.array(self._classes, np.int64),
            "boxes": np.array(self._boxes, np.float32).reshape(count, 4),
            "relative_boxes": True,
            "corners": np.array(self._corners, np.float32),
            "corner_offsets": offsets_of(np.array(self._corner_counts, np.int64)),
            "keypoints": np.array(self._points, np.float32).reshape(count, self.joints, 3),
            "faults": self._faults,
        }

    def _object_of(self, numbers: _Numbers) -> tuple[_Numbers, _Numbers, _Numbers]:
        """Its box, its polygon and its keypoints."""
        label, *shares = numbers
        self._check_count(len(numbers))
        if label not in self.known:
            raise ValueError(
                f"the class {label:g} is out of range; the YAML file names {len(self.known)} "
                f"classes, from {min(self.known)} to {max(self.known)}"
            )
        if len(shares) > 4 and not self.joints:
            _check_shares(shares, ". If these are keypoints, add kpt_shape to the YAML file")
            across, down = shares[::2], shares[1::2]
            return [min(across), min(down), max(across), max(down)], shares, []
        _check_shares(shares[:4])
        x, y, width, height = shares[:4]
        if min(width, height) < 0:
            raise ValueError(f"{min(width, height):g} is out of range for a width or a height")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return box, [], self._points_of(shares[4:])

    def _check_count(self, count: int) -> None:
        if self.joints and count != (wanted := 5 + self.joints * self.width):
            raise ValueError(
                f"it has {count} numbers, and needs {wanted}: a class, a box, and {self.width} for "
                f"each of kpt_shape's {self.joints} keypoints"
            )
        if not self.joints and (count < 5 or count % 2 == 0):
            raise ValueError(
                f"it has {count} numbers. It needs a class, and then a box's x, y, width and "
                "height, or an x and a y for each corner of a polygon"
            )

    def _points_of(self, numbers: _Numbers) -> _Numbers:
        """A point that nobody has labelled becomes three zeros, as in COCO."""
        points = []
        for joint in range(self.joints):
            x, y, *stated = numbers[joint * self.width : (joint + 1) * self.width]
            # With no visibility, tools write zeros or negative numbers for such a point.
            visibility = stated[0] if stated else not (x == y == 0 or min(x, y) < -_SLACK)
            if not 0 <= visibility <= 2:
                raise ValueError(f"the visibility {visibility:g} is out of range, which is 0 to 2")
            _check_shares(point := [x, y] if visibility else [0.0, 0.0])
            points += [*point, visibility]
        return points


def _numbers_in(line: bytes) -> _Numbers:
    try:
        # Any line may have a byte-order mark, as files may have been joined.
        return list(map(float, line.decode("utf-8").lstrip("\ufeff").split()))
    except UnicodeDecodeError:
        raise ValueError(NOT_UTF_8) from None
    except ValueError:
        shown = line[:60].decode(errors="replace")
        raise ValueError(f"it must be numbers with spaces between them, not {shown!r}") from None


def _check_shares(shares: _Numbers, hint: str = "") -> None:
    for share in shares:
        if not -_SLACK <= share <= 1 + _SLACK:
            raise ValueError(f"{share:g} {_SHARES}{hint}")
