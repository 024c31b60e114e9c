"""A batch's images as one table, so that compiled code can go through them all."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs import webp
from feedline_server.codecs.headers import TRUNCATED, UNUSUAL, jpeg_header
from feedline_server.codecs.jpeg.frame import FRAME_SIZE, IS_PROGRESSIVE, read_frame
from feedline_server.codecs.libraries import BadImageError, header_by_pillow, reason_of
from feedline_server.codecs.png import png_header
from feedline_server.jit.compiled import compiled, inner
from feedline_server.jit.hashing import keys_of
from feedline_server.jit.native import bytes_at, words_at
from feedline_server.storage.blobs import Blobs, Marks

# The table's columns:
FORM = 0
ADDRESS = 1  # Of a file's bytes, or of the first pixel.
LENGTH = 2  # Of the file, or of a row of pixels, in bytes.
WIDTH, HEIGHT = 3, 4  # As stored, before the orientation is applied.
ORIENTATION = 5
MARKS, MARK_COUNT = 6, 7  # The address of its entry in the seek index, and that entry's words.
COLUMNS = 8
# The forms: not to be made, RGB, four kinds of file that compiled code decodes, and any other file.
FORMS = 7
ABSENT, PIXELS, BASELINE, PROGRESSIVE, PNG, WEBP, OTHER_FILE = range(FORMS)
FILES = range(BASELINE, OTHER_FILE + 1)


@dataclass
class Images:
    table: Array
    # Whatever the table's addresses point into.
    owners: list[object]
    # The rows whose files hold more than 8-bit RGB can.
    deep_rows: list[int] = field(default_factory=list)

    def rows_of(self, *forms: int) -> Array:
        is_chosen = np.bincount(forms, minlength=FORMS)
        return np.flatnonzero(is_chosen[self.table[:, FORM]])

    @property
    def upright_sizes(self) -> Array:
        """Each width and height. An absent image is one pixel."""
        stored = self.table[:, WIDTH : HEIGHT + 1]
        sizes = np.where(self.table[:, ORIENTATION, None] > 4, stored[:, ::-1], stored)
        return np.where(self.table[:, FORM, None] == ABSENT, 1, sizes)

    def without(self, rows: Sequence[int] | Array) -> Images:
        """A copy, which its taker may change."""
        table = self.table.copy()
        table[rows, FORM] = ABSENT
        return Images(table, self.owners.copy())

    def only(self, rows: Sequence[int] | Array) -> Images:
        chosen = self.without(np.arange(len(self.table)))
        chosen.table[rows] = self.table[rows]
        return chosen

    def file(self, row: int) -> bytes:
        address, length = self.table[row, ADDRESS : LENGTH + 1].tolist()
        return bytes((ctypes.c_char * length).from_address(address))

    def keys(self, rows: Array) -> list[bytes]:
        """The hash of each of these files, and of the orientation that it is given."""
        return keys_of(*self.table[rows][:, [ADDRESS, LENGTH, ORIENTATION]].T)

    def put_marks(self, rows: Array | slice, marks: Marks) -> None:
        self.table[rows, MARKS : MARK_COUNT + 1] = marks.spans
        self.owners.append(marks)

    def put_region(self, row: int, pixels: Array, x: int, y: int) -> None:
        """In place of a file, a region of its stored image. Nothing outside it may be read."""
        pitch = pixels.strides[0] if len(pixels) > 1 else 3 * pixels.shape[1]
        self.table[row, : LENGTH + 1] = PIXELS, pixels.ctypes.data - y * pitch - 3 * x, pitch
        self.owners.append(pixels)

    def put_upright(self, rows: Array, addresses: Array, owner: object) -> None:
        """In place of files, their whole upright images, with no gap between rows."""
        sizes, table = self.upright_sizes[rows], self.table
        table[rows, FORM], table[rows, ORIENTATION] = PIXELS, 1
        table[rows, ADDRESS : HEIGHT + 1] = np.column_stack([addresses, 3 * sizes[:, 0], sizes])
        self.owners.append(owner)


@inner
def file_of(image: Array) -> Array:
    """Of a row of the table, as is the next."""
    return bytes_at(image[ADDRESS], image[LENGTH])


@inner
def marks_in(image: Array) -> Array:
    return words_at(image[MARKS], image[MARK_COUNT])


@inner
def pixels_of(image: Array, region: Array) -> Array:
    """From the first byte of a stored region to its last."""
    start = image[ADDRESS] + region[1] * image[LENGTH] + 3 * region[0]
    return bytes_at(start, (region[3] - 1) * image[LENGTH] + 3 * region[2])


def inspect(
    items: Sequence[bytes | Array], known: Mapping[int, str] | None = None, exif: bool = True
) -> tuple[Images, dict[int, str]]:
    """Takes files or RGB pixels. Also gives why each absent image is bad, with those `known`."""
    images, failures = Images(np.zeros((len(items), COLUMNS), np.int64), []), dict(known or {})
    if not isinstance(files := items, Blobs):
        files = Blobs.of([each if isinstance(each, bytes) else b"" for each in items])
    table = images.table
    table[:, FORM], table[:, ADDRESS], table[:, LENGTH] = OTHER_FILE, files.addresses, files.sizes
    table[list(failures), FORM] = ABSENT
    images.owners.append(files)
    if files.marks is not None:
        images.put_marks(slice(None), files.marks)
    frame = np.empty(FRAME_SIZE, np.int64)
    if files.sizes.any() and _inspect_jpegs(table, frame):
        _inspect_pngs_and_webps(table, frame, webp.IS_AVAILABLE)
    if not exif:
        table[:, ORIENTATION] = table[:, ORIENTATION].clip(max=1)
    for row in np.flatnonzero((table[:, FORM] != ABSENT) & (table[:, ORIENTATION] < 1)).tolist():
        try:
            _inspect_other(images, row, items[row], exif)
        except BadImageError as error:
            failures[row], table[row, FORM] = reason_of(error), ABSENT
    areas = table[:, WIDTH] * table[:, HEIGHT].astype(np.float64)
    refused = (table[:, FORM] >= BASELINE) & ((areas <= 0) | (areas > limits.PIXELS))
    for row in np.flatnonzero(refused).tolist():
        size = f"{table[row, WIDTH]} by {table[row, HEIGHT]}"
        failures[row] = f"it is {size}, and the limit is {limits.PIXELS} pixels"
    table[refused, FORM] = ABSENT
    return images, failures


def inspect_one(data: bytes) -> Images:
    images, failures = inspect([data])
    if failures:
        raise BadImageError(failures[0])
    return images


@compiled
def _inspect_jpegs(table: Array, frame: Array) -> bool:
    """Tells whether there are files that are no JPEGs."""
    has_others = False
    for row in range(len(table)):
        image = table[row]
        if image[FORM] == ABSENT:
            continue
        data = file_of(image)
        image[WIDTH], image[HEIGHT], image[ORIENTATION] = jpeg_header(data)
        if image[WIDTH] and image[ORIENTATION] > 0 and read_frame(data, frame):
            image[FORM] = PROGRESSIVE if frame[IS_PROGRESSIVE] else BASELINE
        has_others |= len(data) > 0 and data[0] != 0xFF
    return has_others


@compiled
def _inspect_pngs_and_webps(table: Array, frame: Array, reads_webp: bool) -> None:
    for row in range(len(table)):
        image = table[row]
        if image[FORM] != OTHER_FILE or image[ORIENTATION] != UNUSUAL:
            continue
        form, header = PNG, png_header(file_of(image))
        if not header[0] and reads_webp:
            form, header = WEBP, webp.webp_header(file_of(image), frame)
        image[FORM] = form if header[0] else OTHER_FILE
        image[WIDTH], image[HEIGHT], image[ORIENTATION] = header


def _inspect_other(images: Images, row: int, item: bytes | Array, exif: bool) -> None:
    if images.table[row, ORIENTATION] == TRUNCATED:
        raise BadImageError("the JPEG is truncated")
    if isinstance(item, bytes):
        *header, is_deep = header_by_pillow(item, exif)
        images.table[row, WIDTH : ORIENTATION + 1] = header
        if is_deep:
            images.deep_rows.append(row)
    elif not item.size or item.shape[2:] != (3,):
        raise BadImageError(f"its image has the shape {item.shape}, not (height, width, 3)")
    else:
        images.table[row, WIDTH : ORIENTATION + 1] = item.shape[1], item.shape[0], 1
        images.put_region(row, np.ascontiguousarray(item, np.uint8), 0, 0)
