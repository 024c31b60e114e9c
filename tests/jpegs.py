"""JPEGs of many kinds, and a fuzzer of their parser: `python jpegs.py ROUNDS [SEED]`."""

import collections
import sys
from unittest import mock

import numpy as np
import simplejpeg
from PIL import ImageFile

import pngs
from feedline_server.codecs import decode, libraries
from feedline_server.codecs.images import FORM, HEIGHT, WIDTH, inspect
from feedline_server.codecs.jpeg import scan
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.kernels.cuda import gather
from feedline_server.storage.blobs import Blobs, Marks
from handmade import handmade_jpeg
from support import encode, picture


def any_jpeg(rng, largest=150):
    if rng.random() < 0.15:
        return handmade_jpeg(rng)
    width, height = rng.integers(1, largest, 2)
    # Hard edges give large DC differences, and noise gives long codes and full blocks.
    patches = rng.integers(0, 2, (height // 8 + 1, width // 8 + 1, 3)).repeat(8, 0).repeat(8, 1)
    smooth = 255 * patches[:height, :width] if rng.random() < 0.3 else picture(0, width, height)
    noise = rng.normal(0, rng.choice([0, 4, 30, 200]), (height, width, 3))
    pixels, quality = (
        (smooth + noise).clip(0, 255).astype(np.uint8),
        int(rng.choice([5, 60, 90, 100])),
    )
    if (kind := rng.choice(["4:4:4", "4:2:2", "4:2:0", "440", "411", "grey", "rgb"])) in (
        "440",
        "411",
    ):
        return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=str(kind))
    return encode(
        pixels[..., 0] if kind == "grey" else pixels,
        quality=quality,
        subsampling={"grey": "4:2:0", "rgb": "4:4:4"}.get(kind, str(kind)),
        progressive=rng.random() < 0.3 and quality < 90,
        keep_rgb=kind == "rgb",
        # Pillow's buffer for optimizing is too small for noise.
        optimize=bool(rng.integers(2)) and quality < 90,
        restart_marker_blocks=int(rng.choice([0, 0, 1, 3, 19])),
    )


def progressive(rng, pixels):
    """Pillow's buffer would be too small for noise, so it is told of a larger one."""
    with mock.patch.object(ImageFile, "MAXBLOCK", 1 << 20):
        return encode(
            pixels,
            progressive=True,
            quality=int(rng.choice([5, 60, 90, 100])),
            subsampling=int(rng.integers(3)),
            restart_marker_blocks=int(rng.choice([0, 0, 1, 3, 19])),
        )


def any_region(rng, width, height):
    (left, right), (top, bottom) = (
        sorted(rng.integers(0, side, 2).tolist()) for side in (width, height)
    )
    if rng.random() < 0.3:
        right, bottom = width - 1, height - 1
    return np.array([left, top, right + 1 - left, bottom + 1 - top])


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(0, min(len(data), rng.choice([700, len(data)]))))
        match rng.integers(5):
            case 0:
                data[at] ^= 1 << int(rng.integers(8))
            case 1:
                data[at] = int(rng.choice([0, 1, 0x7F, 0xFF, rng.integers(256)]))
            case 2:
                del data[at + 1 : at + int(rng.choice([2, 20, 9999]))]
            case 3:
                data[at:at] = bytes(
                    [0xFF, int(rng.choice([0, 0xD0, 0xD1, 0xD9, 0xC4, 0xDD, 0xFF]))]
                )
            case 4:
                data[at:at] = rng.bytes(int(rng.integers(1, 9)))
    return bytes(data)


def damaged_png(rng):
    """With right checksums, so that the damage reaches the decoder."""
    chunks = list(pngs.chunks_of(pngs.any_png(rng, 20)))
    name, data = chunks[at := int(rng.integers(len(chunks) - 1))]
    chunks[at] = name, damaged(rng, data + bytes(1))[: len(data) if name == b"IHDR" else None]
    is_huge = max(chunks[0][1][:3] + chunks[0][1][4:7]) > 0
    return b"" if is_huge else pngs.joined(chunks)


def marks_in(data):
    blobs = Blobs.of([data])
    return marks_of(blobs.addresses, blobs.sizes)[0]


def image_of(data, marks=None):
    """A table of one image, which is absent if its header is bad."""
    images, _ = inspect([data])
    if marks is not None:
        images.put_marks([0], Marks(np.array([[marks.ctypes.data, len(marks)]]), marks))
    return images


def natively(data, region, marks=None):
    """A stored region's pixels by Feedline's own decoder, or None."""
    return decode.decode_natively(image_of(data, marks), 0, np.array(region))


def outcome(way, images, region):
    try:
        return way(images, 0, region).tobytes()
    except libraries.BadImageError:
        return None


def gather_for_a_gpu(images, region):
    (jpeg,), _ = gather.measure(images.table, region[None])
    if jpeg[gather.RUNS]:
        size = gather.CODES_BYTES + gather.RUN_BYTES * jpeg[gather.RUNS] + 4 * jpeg[gather.WORDS]
        room = scan.room_for(len(images.file(0)))
        gather.gather_jpegs(images.table, jpeg[None], np.empty(size, np.uint8), *room)


def fuzz(rounds, seed):
    """No damage may take an index out of range, or make one way to decode differ from another."""
    rng, seen = np.random.default_rng(seed), collections.Counter()
    # So that each buffer is as small as it may be.
    scan._SCRATCH_FILE_BYTES = libraries._SCRATCH_BYTES = -1
    for number in range(rounds):
        if number % 20 == 0:
            sound = any_jpeg(rng, 90)
            size, old_marks = image_of(sound).upright_sizes[0], marks_in(sound)
        data = damaged(rng, sound)
        natively(damaged_png(rng), any_region(rng, 12, 12))
        marks, noise = marks_in(data), damaged(rng, old_marks.tobytes() + bytes(64)).ljust(8000)
        wild = np.frombuffer(noise[: rng.choice([old_marks.nbytes, 800])], np.int64)
        for file, given in ((data, marks), (data, old_marks), (data, wild), (sound, wild)):
            natively(file, any_region(rng, *size), given)
            gather_for_a_gpu(image_of(file, given), any_region(rng, *size))
        images = image_of(data)
        stored = images.table[0, WIDTH : HEIGHT + 1]
        if not images.table[0, FORM] or stored.prod() > 1 << 20:
            continue
        x, y, width, height = region = any_region(rng, *stored)
        cold = outcome(decode.decode_stored, images, region)
        is_ours = natively(data, region) is not None
        seen["decoded" if is_ours else "declined"] += 1
        if is_ours and (theirs := outcome(decode.decode_declined, images, region)):
            seen["compared"] += 1
            assert theirs == cold, (number, region)
        if len(marks):
            seen["marked"] += 1
            assert outcome(decode.decode_stored, image_of(data, marks), region) == cold, number
        if (kept := decode.decode_to_keep(images, 0)) is not None:
            seen["kept"] += 1
            assert kept[y : y + height, x : x + width].tobytes() == cold, (number, region)
    return seen


if __name__ == "__main__":
    counts = fuzz(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
    print(*(f"{name}={count}" for name, count in sorted(counts.items())))
