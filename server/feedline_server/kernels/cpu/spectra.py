"""Mel spectra of sound. Each lane of a vector holds one frame, so the FFT needs no shuffles.

For frames of 400 samples, that takes a fraction of the time of NumPy's or SciPy's FFT.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inlined, lean
from feedline_server.kernels.cpu.vectors import (
    SPAN,
    add,
    load_columns,
    load_span,
    scale,
    store_run,
    subtract,
)

_U = np.uintp
_COS_1, _COS_2 = np.float32(np.cos(0.4 * np.pi)), np.float32(np.cos(0.8 * np.pi))
_SIN_1, _SIN_2 = np.float32(np.sin(0.4 * np.pi)), np.float32(np.sin(0.8 * np.pi))
_ZERO, _ONE, _LOG_2 = np.float32(0), np.float32(1), np.float32(np.log(2))
_ROOT_OF_HALF = np.float32(0.5**0.5).view(np.int32)
# Of the series for the logarithm of (1 + x) / (1 - x), the highest first.
_LOG_TERMS = tuple(np.float32(2 / n) for n in (9, 7, 5, 3, 1))
# A vector of real parts, and one of imaginary parts.
_Complex = tuple[Any, Any]


class Transform(NamedTuple):
    window: Array
    # The cosine and the sine of each power of the first root of unity, in the window's length.
    roots: Array
    # The prime factors of half that length.
    radices: Array
    # Each band's weight for each frequency, and the run of those that is not 0.
    weights: Array
    bands: Array


def transform_of(window: Array, weights: Array) -> Transform:
    """The window's length must be even."""
    turns, radices, rest = -2 * np.pi * np.arange(len(window)) / len(window), [], len(window) // 2
    for factor in range(2, rest + 1):
        while not rest % factor:
            radices.append(factor)
            rest //= factor
    is_used = weights != 0
    stops = (weights.shape[1] - is_used[:, ::-1].argmax(axis=1)) * is_used.any(axis=1)
    return Transform(
        window.astype(np.float32),
        np.column_stack([np.cos(turns), np.sin(turns)]).astype(np.float32),
        np.array(radices, np.int64),
        np.ascontiguousarray(weights / 4, np.float32),  # `_powers` leaves out a factor of a half.
        np.column_stack([is_used.argmax(axis=1), stops]).astype(np.int64),
    )


@compiled
def mel_powers(samples: Array, hop: int, transform: Transform, out: Array) -> None:
    """Row n of `out` is of the frame that begins at sample n times `hop`."""
    window, roots, radices, weights, bands = transform
    size = len(window)
    if out.shape[1] != len(bands) or (len(out) and (len(out) - 1) * hop + size > len(samples)):
        raise IndexError
    # Even samples are the real parts and odd ones the imaginary parts, in an FFT of half the size.
    one, other = np.zeros((2, SPAN * (size + 2)), np.float32)
    sums = np.zeros(SPAN, np.float32)
    for first in range(0, len(out), SPAN):
        lanes = min(SPAN, len(out) - first)
        in_squares = size - size % SPAN if lanes == SPAN else 0
        for at in range(0, in_squares, SPAN):
            for offset, column in enumerate(load_columns(samples, first * hop + at, hop)):
                store_run(one, SPAN * (at + offset), scale(column, window[_U(at + offset)]))
        for lane in range(lanes):
            start = (first + lane) * hop
            for at in range(in_squares, size):
                one[_U(SPAN * at + lane)] = samples[_U(start + at)] * window[_U(at)]
        for lane in range(lanes, SPAN):
            one[lane::SPAN] = 0
        stride = 1
        for radix in radices:
            _pass(one, other, size // 2 // stride // radix, stride, radix, roots)
            one, other, stride = other, one, stride * radix
        _powers(one, other, roots)
        for band in range(len(bands)):
            total = scale(load_span(other, 0), _ZERO)
            for at in range(bands[band, 0], bands[band, 1]):
                total = add(total, scale(load_span(other, SPAN * at), weights[_U(band), _U(at)]))
            store_run(sums, 0, total)
            for lane in range(lanes):
                out[_U(first + lane), _U(band)] = sums[_U(lane)]


@compiled
def take_logs(values: Array, floor: float, factor: float) -> None:
    """In place, and times `factor`. NumPy's is slower, and its last bits vary by processor."""
    least, scaled = np.float32(floor), np.float32(factor)
    for at in range(len(values)):
        bits = np.float32(max(values[at], least)).view(np.int32)
        # It is 2 to this power, times a number from the root of a half to the root of 2.
        power = np.int32(np.int32(bits - _ROOT_OF_HALF) >> np.int32(23))
        rest = np.int32(bits - (power << np.int32(23))).view(np.float32)
        ratio = (rest - _ONE) / (rest + _ONE)
        total, square = _ZERO, ratio * ratio
        for term in _LOG_TERMS:
            total = total * square + term
        values[at] = (total * ratio + np.float32(power) * _LOG_2) * scaled


@lean
def _pass(source: Array, target: Array, count: int, stride: int, radix: int, roots: Array) -> None:
    """One pass of Stockham's FFT, which leaves the results in order."""
    gap = count * stride
    for group in range(count):
        turn = 2 * group * stride
        for offset in range(stride):
            at, to = offset + stride * group, offset + stride * radix * group
            if radix == 2:
                a, b = _get(source, at), _get(source, at + gap)
                _put(target, to, _sum(a, b))
                _put(target, to + stride, _turned(_difference(a, b), roots, turn))
            elif radix == 5:
                _five(source, at, gap, target, to, stride, roots, turn)
            else:
                for out in range(radix):
                    total = _get(source, at)
                    for term in range(1, radix):
                        power = 2 * gap * (out * term % radix)
                        total = _sum(total, _turned(_get(source, at + term * gap), roots, power))
                    _put(target, to + out * stride, _turned(total, roots, out * turn))


@inlined
def _five(
    source: Array, at: int, gap: int, target: Array, to: int, stride: int, roots: Array, turn: int
) -> None:
    a, b, c = _get(source, at), _get(source, at + gap), _get(source, at + 2 * gap)
    d, e = _get(source, at + 3 * gap), _get(source, at + 4 * gap)
    outer, inner, outer_gap, inner_gap = (
        _sum(b, e),
        _sum(c, d),
        _difference(b, e),
        _difference(c, d),
    )
    _put(target, to, _sum(a, _sum(outer, inner)))
    even = _sum(a, _blend(outer, _COS_1, inner, _COS_2))
    _put_pair(
        target, to, stride, roots, turn, 1, even, _blend(outer_gap, _SIN_1, inner_gap, _SIN_2)
    )
    even = _sum(a, _blend(outer, _COS_2, inner, _COS_1))
    _put_pair(
        target, to, stride, roots, turn, 2, even, _blend(outer_gap, _SIN_2, inner_gap, -_SIN_1)
    )


@inlined
def _put_pair(
    target: Array, to: int, stride: int, roots: Array, turn: int, n: int, even: Any, odd: Any
) -> None:
    """Results n and 5 - n, which are `even` minus and plus i times `odd`."""
    lower = add(even[0], odd[1]), subtract(even[1], odd[0])
    upper = subtract(even[0], odd[1]), add(even[1], odd[0])
    _put(target, to + n * stride, _turned(lower, roots, n * turn))
    _put(target, to + (5 - n) * stride, _turned(upper, roots, (5 - n) * turn))


@lean
def _powers(spectrum: Array, out: Array, roots: Array) -> None:
    """Four times the power at each frequency of the real frames."""
    half = len(roots) // 2
    for at in range(half + 1):
        own, mirror = _get(spectrum, at if at < half else 0), _get(spectrum, half - at if at else 0)
        even = add(own[0], mirror[0]), subtract(own[1], mirror[1])
        odd = add(own[1], mirror[1]), subtract(mirror[0], own[0])
        real, imaginary = _sum(even, _turned(odd, roots, at))
        store_run(out, SPAN * at, add(scale(real, real), scale(imaginary, imaginary)))


@inlined
def _get(values: Array, at: int) -> _Complex:
    return load_span(values, 2 * SPAN * at), load_span(values, 2 * SPAN * at + SPAN)


@inlined
def _put(values: Array, at: int, value: _Complex) -> None:
    store_run(values, 2 * SPAN * at, value[0])
    store_run(values, 2 * SPAN * at + SPAN, value[1])


@inlined
def _sum(a: _Complex, b: _Complex) -> _Complex:
    return add(a[0], b[0]), add(a[1], b[1])


@inlined
def _difference(a: _Complex, b: _Complex) -> _Complex:
    return subtract(a[0], b[0]), subtract(a[1], b[1])


@inlined
def _blend(a: _Complex, of_a: Any, b: _Complex, of_b: Any) -> _Complex:
    return _sum((scale(a[0], of_a), scale(a[1], of_a)), (scale(b[0], of_b), scale(b[1], of_b)))


@inlined
def _turned(value: _Complex, roots: Array, power: int) -> _Complex:
    cosine, sine = roots[_U(power), 0], roots[_U(power), 1]
    real = subtract(scale(value[0], cosine), scale(value[1], sine))
    return real, add(scale(value[0], sine), scale(value[1], cosine))
