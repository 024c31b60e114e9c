"""PNGs of every kind that the format has, made by hand."""

import struct
import zlib

import numpy as np

# Each type of colour, with its channels and its depths.
COLOURS = {0: (1, [1, 2, 4, 8]), 2: (3, [8]), 3: (1, [1, 2, 4, 8]), 4: (2, [8]), 6: (4, [8])}


def chunk(name, data=b""):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def chunks_of(png):
    at = 8
    while at < len(png):
        (length,) = struct.unpack_from(">I", png, at)
        yield png[at + 4 : at + 8], png[at + 8 : at + 8 + length]
        at += length + 12


def joined(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)


def any_png(rng, largest=70):
    """Its filtered bytes are random, so each filter meets every case of its own."""
    colours = int(rng.choice(list(COLOURS)))
    (channels, depths), (width, height) = COLOURS[colours], rng.integers(1, largest, 2).tolist()
    depth = int(rng.choice(depths))
    shape = height, 1 + (width * channels * depth + 7) // 8
    lines = rng.integers(0, rng.choice([2, 256]), shape).astype(np.uint8)
    lines[:, 0] = rng.integers(0, 5, height)
    stream = zlib.compress(lines.tobytes(), int(rng.choice([0, 1, 9])))
    cuts = sorted(rng.integers(0, len(stream), rng.integers(4)).tolist())
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, 0))]
    chunks += [(b"PLTE", rng.bytes(3 << depth)), (b"tRNS", b"\x07")] * (colours == 3)
    chunks += [(b"tEXt", b"Comment\0hello")]
    chunks += [(b"IDAT", stream[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    return joined([*chunks, (b"IEND", b"")])
