"""Decodes FLAC to mono, as RFC 9639 describes it, in less than half libsndfile's time.

It checks every bound and each frame's checksum, so it can run in the worker itself. It declines
what is unusual or damaged, and libsndfile then has the last word.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.words import highest_zeros, load, peek
from feedline_server.jit.compiled import compiled, inlined, inner, lean, signed
from feedline_server.jit.native import copy

_U, _AT = np.uint64, np.uintp
_HEADER_BYTES, _MOST_TERMS = 42, 32
# Zeros after the file. No step reads further than this before its position is checked.
_SLACK = 256
# Its size and its first byte.
_ID3V1 = 128, ord("T")
# Of a word that `peek` gives.
_GOOD_BITS = 57
_DEPTHS = np.array([0, 8, 12, -1, 16, 20, 24, 32])
_FIXED = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10


def _checksum_tables() -> Array:
    """Row n has the CRC-16 of each byte with n zero bytes after it."""
    tables = [np.arange(256) << 8]
    for _ in range(8 * 8):
        tables.append((tables[-1] << 1 ^ (tables[-1] >> 15) * 0x8005) & 0xFFFF)
    return np.array(tables[8::8], np.uint16)


_CHECKSUMS = _checksum_tables()


def header(data: Array) -> tuple[int, int] | None:
    """The length and the rate of a file that it may be able to decode."""
    head = data[:_HEADER_BYTES].tobytes()
    if len(head) < _HEADER_BYTES or head[:4] != b"fLaC" or head[4] & 0x7F:
        return None
    word = int.from_bytes(head[18:26], "big")
    length, depth = word & (1 << 36) - 1, (word >> 36 & 31) + 1
    return (length, word >> 44) if length and depth in (8, 16, 24) else None


@compiled
def decode(file: Array, out: Array) -> bool:
    """For a file that `header` took. `out` has its length."""
    data = np.zeros(len(file) + _SLACK, np.uint8)
    copy(data, 0, file, 0, len(file))
    channels, depth = _bits(data, 164, 3) + 1, _bits(data, 167, 5) + 1
    blocks = np.empty((channels, max(_bits(data, 80, 16), 16)), np.int32)
    weights, at, is_last, done = np.zeros(_MOST_TERMS, np.int64), 4, False, 0
    while not is_last and at < len(file):
        is_last, at = data[at] > 127, at + 4 + _bits(data, 8 * at + 8, 24)
    while done < len(out) and at < len(file):
        at, count = _frame(data, at, depth, blocks, weights)
        if not 0 < count <= len(out) - done:
            return False
        _mix(blocks, np.float32(1 / (1 << depth - 1)), out[done : done + count])
        done += count
    # Anything after the stated end but an ID3v1 tag may be samples that would be lost.
    return done == len(out) and (at == len(file) or (len(file) - at, data[at]) == _ID3V1)


@compiled
def first_frame(part: Array, form: Array) -> tuple[int, int, int, int]:
    """In some bytes of a file: the first whole frame's start and stop, first sample and length.

    `form` has the file's channels, depth and largest block. The length is 0 if there is none.
    """
    data, blocks, weights = _room_for(part, form)
    for at in range(len(part) - 1):
        if data[at] == 0xFF and data[at + 1] >> 1 == 0x7C:
            stop, count = _frame(data, at, form[1], blocks, weights)
            if count:
                return at, stop, _first_sample(data, at, form[2]), count
    return 0, 0, 0, 0


@compiled
def decode_part(part: Array, form: Array, start: int, out: Array) -> bool:
    """Fills `out` from the sample `start` on. `part` begins at a frame that is no later."""
    data, blocks, weights = _room_for(part, form)
    mixed, at, done = np.empty(blocks.shape[1], np.float32), 0, _first_sample(data, 0, form[2])
    if done > start:
        return False
    while done < start + len(out):
        if at >= len(part) or _first_sample(data, at, form[2]) != done:
            return False
        at, count = _frame(data, at, form[1], blocks, weights)
        if not count:
            return False
        _mix(blocks, np.float32(1 / (1 << form[1] - 1)), mixed[:count])
        for sample in range(max(done, start), min(done + count, start + len(out))):
            out[_AT(sample - start)] = mixed[_AT(sample - done)]
        done += count
    return True


@inner
def _room_for(part: Array, form: Array) -> tuple[Array, Array, Array]:
    data = np.zeros(len(part) + _SLACK, np.uint8)
    copy(data, 0, part, 0, len(part))
    return data, np.empty((form[0], max(form[2], 16)), np.int32), np.zeros(_MOST_TERMS, np.int64)


@lean
def _first_sample(data: Array, start: int, block: int) -> int:
    """A frame states that, or its own number if the blocks have one size, as UTF-8 would."""
    ones = min(7, highest_zeros(~load(data, start + 4)))
    number = signed(data[start + 4]) & 0x7F >> ones
    for at in range(1, ones):
        number = number << 6 | signed(data[start + 4 + at]) & 0x3F
    return number if data[start + 1] & 1 else number * block


@inlined
def _bits(data: Array, position: int, count: int) -> int:
    return signed(peek(data, position) >> _U(1) >> _U(63 - count))


@inlined
def _number(data: Array, position: int, count: int) -> int:
    """In two's complement."""
    return signed(peek(data, position)) >> 64 - count if count else 0


@lean
def _frame(data: Array, start: int, depth: int, blocks: Array, weights: Array) -> tuple[int, int]:
    """Gives where it ends, and its number of samples, which is 0 if it is declined."""
    size_code, rate_code = _bits(data, 8 * start + 16, 4), _bits(data, 8 * start + 20, 4)
    layout, own_depth = _bits(data, 8 * start + 24, 4), _DEPTHS[_bits(data, 8 * start + 28, 3)]
    at = start + 4 + min(7, max(1, highest_zeros(~load(data, start + 4))))
    count = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
    if size_code == 6 or size_code == 7:
        count, at = _bits(data, 8 * at, 8 * (size_code - 5)) + 1, at + size_code - 5
    position = 8 * (at + 1 + (rate_code == 12) + 2 * (rate_code == 13 or rate_code == 14))
    if (
        _bits(data, 8 * start, 15) != 0x7FFC
        or not size_code
        or count > blocks.shape[1]
        or (own_depth != 0 and own_depth != depth)
        or layout > _MID_SIDE
        or len(blocks) != (2 if layout >= _LEFT_SIDE else layout + 1)
    ):
        return 0, 0
    for channel in range(len(blocks)):
        is_side = layout >= _LEFT_SIDE and channel == (layout != _SIDE_RIGHT)
        position = _subframe(data, position, depth + is_side, blocks[channel][:count], weights)
        if not 0 < position <= 8 * (len(data) - _SLACK - 2):
            return 0, 0
    stop = (position + 7 >> 3) + 2
    if layout >= _LEFT_SIDE:
        _separate(blocks[0][:count], blocks[1][:count], layout)
    return stop, 0 if _checksum(data, start, stop) else count


@lean
def _subframe(data: Array, position: int, depth: int, out: Array, weights: Array) -> int:
    """Gives the position after it, or 0."""
    kind, end, wasted = _bits(data, position, 7), 8 * (len(data) - _SLACK), 0
    if _bits(data, position + 7, 1):
        wasted = highest_zeros(peek(data, position + 8)) + 1
    position, depth = position + 8 + wasted, depth - wasted
    order = 1 if not kind else len(out) if kind == 1 else kind - 8 if kind < 32 else kind - 31
    is_known = kind < 2 or 8 <= kind <= 12 or 32 <= kind < 64
    if not is_known or depth < 1 or order > len(out) or position + order * depth > end:
        return 0
    for at in range(order):
        out[at], position = _number(data, position, depth), position + depth
    for at in range(0 if kind else len(out)):
        out[at] = out[0]
    if kind > 1:
        shift = 0
        for term in range(_MOST_TERMS):
            weights[term] = _FIXED[order, term] if kind < 32 and term < order else 0
        if kind >= 32:
            precision, shift = _bits(data, position, 4) + 1, _number(data, position + 4, 5)
            for term in range(order):
                weights[term] = _number(data, position + 9 + term * precision, precision)
            position += 9 + order * precision
        position = _residuals(data, position, order, out) if shift >= 0 else 0
        if position:
            _predict(out, order, weights, shift)
    for at in range(len(out) if wasted else 0):
        out[at] <<= wasted
    return position


@lean
def _residuals(data: Array, position: int, order: int, out: Array) -> int:
    width, parts = 4 + _bits(data, position, 2), 1 << _bits(data, position + 2, 4)
    size, end, position = len(out) // parts, 8 * (len(data) - _SLACK), position + 6
    if width > 5 or size * parts != len(out) or size < order:
        return 0
    for part in range(parts):
        own = out[max(order, part * size) : (part + 1) * size]
        low_bits, position = _bits(data, position, width), position + width
        if low_bits + 1 < 1 << width:
            position = _rice(data, position, low_bits, own)
        else:
            depth, position = _bits(data, position, 5), position + 5
            for at in range(len(own) if position + depth * len(own) <= end else 0):
                own[at] = _number(data, position + at * depth, depth)
            position += depth * len(own)
        if position > end:
            return 0
    return position


@inlined
def _rice(data: Array, position: int, low_bits: int, out: Array) -> int:
    """Several codes come from one load. A fixed number of them keeps the branches predictable."""
    at, end, at_once = 0, 8 * (len(data) - _SLACK), max(1, _GOOD_BITS // (low_bits + 5))
    while at < len(out) and position <= end:
        word, room, stop = peek(data, position), _GOOD_BITS, min(at + at_once, len(out))
        while at < stop:
            zeros = highest_zeros(word)
            used = zeros + low_bits + 1
            if used > room:
                break
            out[_AT(at)] = _unfolded(signed(word >> _U(64 - used)) + (zeros - 1 << low_bits))
            word, room, at = word << _U(used), room - used, at + 1
        position += _GOOD_BITS - room
        if room == _GOOD_BITS:  # One code is longer than a word.
            first = position
            while position <= end and not _bits(data, position, 1):
                position += min(highest_zeros(peek(data, position)), _GOOD_BITS)
            low = _bits(data, position + 1, low_bits)
            out[_AT(at)] = _unfolded((position - first << low_bits) + low)
            position, at = position + 1 + low_bits, at + 1
    return position


@inlined
def _unfolded(code: int) -> int:
    return code >> 1 ^ -(code & 1)


@lean
def _predict(out: Array, order: int, weights: Array, shift: int) -> None:
    """Adds to each residual what the samples before it predict."""
    first = min(max(order, 8), len(out))
    for at in range(order, first):
        total = 0
        for term in range(order):
            total += weights[term] * out[at - 1 - term]
        out[at] += total >> shift
    if first == len(out):
        return
    w0, w1, w2, w3 = weights[0], weights[1], weights[2], weights[3]
    w4, w5, w6, w7 = weights[4], weights[5], weights[6], weights[7]
    # Each is the sum so far for a later sample, so no sample has to be loaded again.
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0
    for at in range(first - 8, len(out)):
        sample = signed(out[_AT(at)])
        if at >= first:
            for term in range(8, order):
                s0 += weights[_AT(term)] * out[_AT(at - 1 - term)]
            sample += s0 >> shift
            out[_AT(at)] = sample
        s0, s1, s2, s3 = s1 + w0 * sample, s2 + w1 * sample, s3 + w2 * sample, s4 + w3 * sample
        s4, s5, s6, s7 = s5 + w4 * sample, s6 + w5 * sample, s7 + w6 * sample, w7 * sample


@lean
def _separate(left: Array, right: Array, layout: int) -> None:
    for at in range(len(left)):
        one, other = signed(left[at]), signed(right[at])
        if layout == _LEFT_SIDE:
            right[at] = one - other
        elif layout == _SIDE_RIGHT:
            left[at] = one + other
        else:
            doubled = one << 1 | other & 1
            left[at], right[at] = doubled + other >> 1, doubled - other >> 1


@lean
def _checksum(data: Array, at: int, stop: int) -> int:
    """It is 0 for bytes that end in their own."""
    value = 0
    while at + 8 <= stop:
        word, value, at = load(data, at) ^ _U(value) << _U(48), 0, at + 8
        for place in range(8):
            value ^= _CHECKSUMS[_AT(place), word >> _U(8 * place) & _U(255)]
    for last in range(at, stop):
        value = value << 8 & 0xFFFF ^ _CHECKSUMS[0, _AT(value >> 8 ^ data[last])]
    return value


@lean
def _mix(blocks: Array, scale: np.float32, out: Array) -> None:
    """In the order of operations that `sounds.mono` has."""
    first = blocks[0]
    for at in range(len(out)):
        out[at] = np.float32(first[at]) * scale
    for channel in range(1, len(blocks)):
        own = blocks[channel]
        for at in range(len(out)):
            out[at] += np.float32(own[at]) * scale
    for at in range(len(out) if len(blocks) > 1 else 0):
        out[at] /= np.float32(len(blocks))
