"""Sound baseline JPEGs that no usual encoder writes: any sampling, and any Huffman tables."""

import itertools
import struct

import numpy as np

# Of luma and of chroma, each across << 4 | down.
SAMPLINGS = [(luma, 0x11) for luma in (0x11, 0x21, 0x12, 0x22, 0x41, 0x14, 0x31, 0x32, 0x42, 0x24)]
SAMPLINGS += [(0x22, 0x12), (0x22, 0x21), (0x12, 0x12), (0x41, 0x21), (0x31, 0x31), (0x23, None)]
_AC_SYMBOLS = [0, 0xF0, *(run << 4 | size for run in range(16) for size in range(1, 11))]


def handmade_jpeg(rng, largest=90):
    (width, height), interval = rng.integers(5, largest, 2).tolist(), int(rng.choice([0, 0, 1, 7]))
    luma, chroma = SAMPLINGS[rng.integers(len(SAMPLINGS))]
    samplings = [luma, chroma, chroma] if chroma else [luma]
    tables = [_any_codes(rng, range(12) if n < 4 else _AC_SYMBOLS) for n in range(8)]
    choices = rng.integers(0, 4, (len(samplings), 3)).tolist()  # Of DC, AC and steps.
    file = b"\xff\xd8"
    for number in range(4):
        steps = rng.integers(1, 6, 64).astype(">u2" if number % 2 else "u1")
        file += _segment(0xDB, bytes([number % 2 << 4 | number]) + steps.tobytes())
    frame = [(n + 1, each, choices[n][2]) for n, each in enumerate(samplings)]
    file += _segment(
        0xC1, struct.pack(">BHHB", 8, height, width, len(frame)) + bytes(sum(frame, ()))
    )
    for number, codes in enumerate(tables):
        counts = np.bincount(list(map(len, codes.values())), minlength=17)[1:].tolist()
        file += _segment(0xC4, bytes([number // 4 << 4 | number % 4, *counts, *codes]))
    scan = [each for n, (dc, ac, _) in enumerate(choices) for each in (n + 1, dc << 4 | ac)]
    file += _segment(0xDD, struct.pack(">H", interval))
    file += _segment(0xDA, bytes([len(samplings), *scan, 0, 63, 0]))

    samplings = samplings if chroma else [0x11]
    mcus = -(-width // (8 * (samplings[0] >> 4))) * -(-height // (8 * (samplings[0] & 15)))
    blocks = [n for n, each in enumerate(samplings) for _ in range((each >> 4) * (each & 15))]
    for number, first in enumerate(range(0, mcus, interval or mcus)):
        bits, predictors = "", [0, 0, 0]
        for component in blocks * min(interval or mcus, mcus - first):
            dc, ac, _ = choices[component]
            level = int(rng.integers(-150, 150))
            bits += _coded(tables[dc], 0, level - predictors[component]) + _any_ac(
                rng, tables[4 + ac]
            )
            predictors[component] = level
        bits += "1" * (-len(bits) % 8)
        file += int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
        is_last = first + (interval or mcus) >= mcus
        file += b"\xff" * rng.integers(1, 3) + bytes([0xD9 if is_last else 0xD0 + number % 8])
    return file


def _segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _any_codes(rng, symbols):
    """Each symbol's bits. Common symbols may have the longest, and no code is all ones."""
    lengths, room = [], (1 << 16) - 1 - len(symbols)
    for length in rng.integers(rng.integers(1, 12), 17, len(symbols)).tolist():
        while (1 << 16 - length) - 1 > room:
            length += 1
        lengths.append(length)
        room -= (1 << 16 - length) - 1
    lengths.sort()
    starts = itertools.accumulate((1 << 16 - length for length in lengths), initial=0)
    codes = [f"{start:016b}"[:length] for start, length in zip(starts, lengths, strict=False)]
    return dict(zip(rng.permutation(symbols).tolist(), codes, strict=True))


def _coded(codes, run, value):
    size = abs(value).bit_length()
    return codes[run << 4 | size] + f"{value - (value < 0) & 0xFFFF:016b}"[16 - size :]


def _any_ac(rng, codes):
    bits, last = "", 0
    for place in (1 + np.flatnonzero(rng.random(63) < rng.choice([0, 0.03, 0.4]))).tolist():
        zeros, run = divmod(place - last - 1, 16)
        bits, last = (
            bits + codes[0xF0] * zeros + _coded(codes, run, int(rng.integers(-12, 12)) or 40),
            place,
        )
    return bits + codes[0] * (last < 63)
