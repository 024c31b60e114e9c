"""The kernel's source, and the tables that tell it what to do."""

from __future__ import annotations

import importlib.resources

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.geometry import touch, warp
from feedline_server.geometry.scene import Finish

KERNELS = ("warp", "sum_greys", "touch")
BLOCK = 256
# An image's row of the table is its row of the warp's, and then:
REGION = warp.COLUMNS  # The corner of the part of the input that is in memory,
REGION_SIZE = REGION + 2  # its size,
INPUT = REGION + 4  # the address of that corner,
STEPS = REGION + 5  # the bytes to the next pixel along x and along y,
OUTPUT = REGION + 7  # the address to write to,
FIRST_BLOCK = REGION + 8  # and the first of the blocks that make the image.
COLUMNS = REGION + 9


def kernel_source() -> str:
    names = vars(warp) | vars(touch) | globals()
    defines = [f"#define {n} {v}\n" for n, v in names.items() if n.isupper() and type(v) is int]
    return (
        "".join(defines) + importlib.resources.files(__package__).joinpath("kernels.cu").read_text()
    )


def image_table(warps: Array, regions: Array, inputs: Array, outputs: Array) -> tuple[Array, int]:
    """The table and the number of blocks. `inputs` has an address and two steps for each image."""
    areas = warps[:, warp.SIZE] * warps[:, warp.SIZE + 1]
    blocks = offsets_of(-(-areas // BLOCK))
    return np.column_stack([warps, regions, inputs, outputs, blocks[:-1]]), int(blocks[-1])


def value_table(finish: Finish, one_pass: warp.Warp) -> Array:
    values = np.column_stack([finish.values, finish.fill_of(one_pass)])
    return values.view(f"u{finish.dtype.itemsize}").astype(np.uint32)
