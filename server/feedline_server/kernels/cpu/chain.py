"""Takes several images from their files through every pass, in one call of compiled code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.decode import stored_pixels
from feedline_server.codecs.images import ORIENTATION
from feedline_server.codecs.jpeg.opening import Room
from feedline_server.codecs.orientation import turned
from feedline_server.jit.compiled import compiled, inner
from feedline_server.jit.native import seconds
from feedline_server.kernels.cpu.colour_ops import recolour_image
from feedline_server.kernels.cpu.kernel import warp_image
from feedline_server.kernels.pixel_plan import LEVELS, PixelPlan
from feedline_server.kernels.warp import SIZE


class Chain(NamedTuple):
    """A PixelPlan as arrays."""

    # By pass, and then by image.
    warps: Array
    # Of the first pass's upright inputs.
    regions: Array
    # The three levels of each pass's fill, and for the last the bytes of three items.
    fills: Array
    last_fill: Array
    # As `warp_image` takes them, for the last pass.
    values: Array
    moments: Array
    planar: bool
    # By colour op: the pass that it follows, and a blur's width and height.
    colour_ops: Array
    # By colour op, and then by image.
    changes: Array
    amounts: Array

    @classmethod
    def of(cls, plan: PixelPlan) -> Chain:
        passes, finish, count = plan.passes, plan.finish, len(plan.original_sizes)
        colour_ops = [
            (n, colour_op) for n, each in enumerate(passes) for colour_op in each.colour_ops
        ]
        return cls(
            np.stack([each.table for each in passes]),
            np.ascontiguousarray(passes[0].regions()),
            np.array([LEVELS.fill_for(each) for each in passes[:-1]], np.uint8).reshape(-1, 3),
            finish.fill_for(passes[-1]).view(np.uint8),
            finish.values.ravel().view(np.uint8),
            finish.moments,
            finish.planar,
            np.array([(n, *colour_op.size) for n, colour_op in colour_ops], np.int64).reshape(
                -1, 3
            ),
            np.array([colour_op.changes for _, colour_op in colour_ops], np.int64).reshape(
                len(colour_ops), count
            ),
            np.array([colour_op.amounts for _, colour_op in colour_ops]).reshape(
                len(colour_ops), count
            ),
        )


@compiled
def make_images(
    images: Array,
    stored: Array,
    rows: Array,
    chain: Chain,
    out: Array,
    offsets: Array,
    declined: Array,
    memory: Array,
    *scratch: Array,
) -> float:
    """Gives the seconds of decoding. An image that only a library can decode is `declined`."""
    room, clock, decoding = Room(*scratch), np.empty(2, np.int64), 0.0
    for row in rows:
        began = seconds(clock)
        pixels, pitch = stored_pixels(images[row], stored[row], memory, room)
        declined[row] = not pitch
        if pitch:
            pixels, pitch = turned(pixels, pitch, stored[row], images[row, ORIENTATION])
        decoding += seconds(clock) - began
        if pitch:
            _run_passes(pixels, pitch, chain, row, out[offsets[row] : offsets[row + 1]])
    return decoding


@inner
def _run_passes(pixels: Array, pitch: int, chain: Chain, row: int, out: Array) -> None:
    region = chain.regions[row].copy()
    for number in range(len(chain.warps)):
        warp, is_last = chain.warps[number, row], number == len(chain.warps) - 1
        width, height = warp[SIZE], warp[SIZE + 1]
        made = out if is_last else np.empty(3 * width * height, np.uint8)
        fill, planar = chain.last_fill if is_last else chain.fills[number], is_last and chain.planar
        warp_image(pixels, pitch, region, warp, chain.values, chain.moments, fill, planar, made)
        for place in range(len(chain.colour_ops)):
            if chain.colour_ops[place, 0] == number:
                change, amount = chain.changes[place, row], chain.amounts[place, row]
                recolour_image(made, width, height, change, amount, chain.colour_ops[place, 1:])
        pixels, pitch = made, 3 * width
        region[0], region[1], region[2], region[3] = 0, 0, width, height
