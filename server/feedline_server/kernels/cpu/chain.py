"""Takes several images from their files through every pass, in one call of compiled code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import types

from feedline.fields import Array, offsets_of
from feedline_server.codecs.decode import stored_pixels
from feedline_server.codecs.images import ORIENTATION
from feedline_server.codecs.jpeg.scan import ROOM, Room
from feedline_server.codecs.orientation import turned
from feedline_server.jit.background import BYTES, TABLE, WORDS, caller_of, kernel, wait_for
from feedline_server.jit.native import seconds
from feedline_server.kernels import changes, step
from feedline_server.kernels.cpu.affine import map_image, room_for_pixels
from feedline_server.kernels.cpu.colour import TABLE_SIZE, change_levels, recolour_image
from feedline_server.kernels.cpu.kernel import corner_if_crop, erase, warp_image
from feedline_server.kernels.pixel_plan import LEVELS, PixelPlan
from feedline_server.kernels.warp import SIZE


class Chain(NamedTuple):
    """A PixelPlan as arrays."""

    # Both by pass, and then by image. A region is the part of the upright input that is in memory.
    warps: Array
    regions: Array
    # The three levels of each pass's fill, and for the last the bytes of three items.
    fills: Array
    last_fill: Array
    # The bytes of each channel's values of noise, as levels and for the last pass.
    noise: Array
    last_noise: Array
    # As `warp_image` takes them, for the last pass.
    values: Array
    moments: Array
    planar: bool
    # By step, and then by image. Those from `first_steps[n]` on follow pass n.
    steps: Array
    first_steps: Array
    # The address of that kernel, if there are steps.
    run_steps: int

    @classmethod
    def of(cls, plan: PixelPlan) -> Chain:
        """It waits until the kernels that the plan needs are compiled."""
        passes, finish = plan.passes, plan.finish
        steps = [each.table for warp in passes for each in warp.steps]
        wait_for(make_images, *[run_steps] * bool(steps))
        return cls(
            np.stack([each.table for each in passes]),
            np.stack([each.regions for each in passes]),
            np.array([LEVELS.fill_for(each) for each in passes[:-1]], np.uint8).reshape(-1, 3),
            finish.fill_for(passes[-1]).view(np.uint8),
            LEVELS.noise_for(passes[0]).ravel(),
            finish.noise_for(passes[-1]).ravel().view(np.uint8),
            finish.values.ravel().view(np.uint8),
            finish.moments,
            finish.planar,
            np.array(steps, np.int64).reshape(len(steps), len(plan.regions), step.COLUMNS),
            offsets_of(np.array([len(each.steps) for each in passes])),
            run_steps.address,
        )


_TABLES = types.int64[:, :, ::1]
_CHAIN = types.NamedTuple(
    [
        *(_TABLES, _TABLES, types.uint8[:, ::1], BYTES, BYTES, BYTES, BYTES),
        *(types.float32[:, ::1], types.boolean, _TABLES, WORDS, types.intp),
    ],
    Chain,
)
_STEPS = BYTES(BYTES, _TABLES, types.intp, types.intp, types.intp)
_call_steps = caller_of(_STEPS)


@kernel(
    types.float64(TABLE, TABLE, WORDS, _CHAIN, BYTES, WORDS, types.boolean[::1], WORDS, BYTES, ROOM)
)
def make_images(
    images: Array,
    stored: Array,
    rows: Array,
    chain: Chain,
    out: Array,
    starts: Array,
    declined: Array,
    decoders: Array,
    memory: Array,
    room: Room,
) -> float:
    """Gives the seconds of decoding. An image that no decoder here takes is `declined`."""
    clock, decoding = np.empty(2, np.int64), 0.0
    for row in rows:
        began = seconds(clock)
        pixels, pitch = stored_pixels(images[row], stored[row], decoders, memory, room)
        declined[row] = not pitch
        if pitch:
            pixels, pitch = turned(pixels, pitch, stored[row], images[row, ORIENTATION])
        decoding += seconds(clock) - began
        for number in range(len(chain.warps) if pitch else 0):
            warp, is_last = chain.warps[number, row], number == len(chain.warps) - 1
            region, area = chain.regions[number, row], warp[SIZE] * warp[SIZE + 1]
            first, stop = chain.first_steps[number], chain.first_steps[number + 1]
            corner = corner_if_crop(warp, region, pitch)
            if corner >= 0 and not is_last and first == stop:  # The next pass can read it in place.
                pixels = pixels[corner:]
                continue
            fill = chain.last_fill if is_last else chain.fills[number]
            planar = is_last and chain.planar
            made = out[starts[row] :][: len(fill) * area] if is_last else room_for_pixels(area)
            warp_image(pixels, pitch, region, warp, chain.values, chain.moments, fill, planar, made)
            erase(made, warp, fill, chain.last_noise if is_last else chain.noise, planar)
            if not is_last:
                if first < stop:
                    made = _call_steps(chain.run_steps, (made, chain.steps, first, stop, row))
                pixels, pitch = made, 3 * chain.regions[number + 1, row, 2]
    return decoding


@kernel(_STEPS)
def run_steps(pixels: Array, steps: Array, first: int, stop: int, row: int) -> Array:
    table = np.empty(TABLE_SIZE, np.uint8)
    for number in range(first, stop):
        own = steps[number, row]
        change, amount = own[step.CHANGE], own.view(np.float64)[step.AMOUNT]
        if len(pixels) != 3 * own[step.SIZE] * own[step.SIZE + 1]:
            raise ValueError("a buffer does not have its image's size")
        if change in (changes.AFFINE, changes.OTHER_MAP):
            pixels = map_image(pixels, own)
        elif change > changes.EQUALIZE:
            recolour_image(pixels, own, amount)
        elif change != changes.NOTHING:
            change_levels(pixels, own, amount, table)
    return pixels
