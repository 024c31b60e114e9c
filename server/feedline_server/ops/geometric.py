"""What each op does to a geometry, for a whole batch at once. The meanings are torchvision's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.kernels.geometry import BLACK, LEVELS, Finish, GeometryPlan
from feedline_server.kernels.warp import fill_of
from feedline_server.ops import colour
from feedline_server.plan.draws import Draws, below

_CROP_ATTEMPTS = 10


# An op, and the random numbers that are its own.
Placed = tuple[Any, Draws]


def apply(ops: Sequence[pb.Op], geometry: GeometryPlan, draws: Draws) -> None:
    apply_placed([(member_of(op), draws.at(place)) for place, op in enumerate(ops)], geometry)


def apply_placed(ops: Sequence[Placed], geometry: GeometryPlan) -> None:
    for op, draws in ops:
        _MEANINGS[type(op)](op, geometry, draws)
    geometry.check_sizes()
    if (
        geometry.boxes is not None and geometry.steps
    ):  # Rounding may have taken a corner just outside.
        geometry.boxes.reframe(np.zeros(2), geometry.sizes)


def _width_height(size: Sequence[int]) -> Array:
    return np.array([size[-1], size[0]], np.int64)


def _margins(padding: Sequence[int]) -> tuple[Array, Array]:
    """Left and top, then right and bottom."""
    sides = np.resize(np.array(padding, np.int64), 4)
    return sides[:2], sides[2:]


def _random_resized_crop(op: pb.RandomResizedCrop, geometry: GeometryPlan, draws: Draws) -> None:
    sizes = geometry.sizes
    uniform = draws.uniform(2 * _CROP_ATTEMPTS + 2)
    for_area, for_ratio = uniform[:, 2::2], uniform[:, 3::2]
    (least, most), (narrowest, widest) = op.scale, op.ratio
    areas = sizes.prod(axis=1)[:, None] * (least + for_area * (most - least))
    ratios = narrowest * (widest / narrowest) ** for_ratio
    attempts = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)))
    fits = ((attempts > 0) & (attempts <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    # If no attempt fits, the largest centred crop that has an allowed ratio.
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * [widest, 1 / narrowest])).clip(1)
    crops = np.where(found, attempts[np.arange(len(sizes)), fits.argmax(axis=1)], largest)
    crops = crops.astype(np.int64)
    spare = sizes - crops
    geometry.reframe(np.where(found, below(uniform[:, :2], spare + 1), spare // 2), crops)
    geometry.resize(_width_height(op.size), op.interpolation == "bicubic")


def _resize(op: pb.Resize, geometry: GeometryPlan, draws: Draws) -> None:
    if len(op.size) == 2:
        geometry.resize(_width_height(op.size), op.interpolation == "bicubic")
        return
    sizes = geometry.sizes
    short = np.full((len(sizes), 1), op.size[0])
    long = short * sizes.max(axis=1, keepdims=True) // sizes.min(axis=1, keepdims=True)
    if op.HasField("max_size"):
        short = np.where(long > op.max_size, op.max_size * short // long, short).clip(1)
        long = long.clip(max=op.max_size)
    upright = sizes[:, :1] <= sizes[:, 1:]
    geometry.resize(
        np.where(upright, np.hstack([short, long]), np.hstack([long, short])),
        op.interpolation == "bicubic",
    )


def _center_crop(op: pb.CenterCrop, geometry: GeometryPlan, draws: Draws) -> None:
    size = _width_height(op.size)
    spare = geometry.sizes - size
    corners = np.where(spare >= 0, np.rint(spare / 2).astype(np.int64), -(-spare // 2))
    geometry.reframe(corners, size, BLACK)


def _random_crop(op: pb.RandomCrop, geometry: GeometryPlan, draws: Draws) -> None:
    size = _width_height(op.size)
    before, after = _margins(op.padding)
    spare = geometry.sizes + before + after - size
    if not op.pad_if_needed:
        geometry.fail(
            (spare < 0).any(axis=1),
            f"at {{width}} by {{height}} it is too small for a RandomCrop of {size[0]} by "
            f"{size[1]}; resize it first, or pass pad_if_needed=True",
        )
    # What an image lacks is added on both sides.
    corners = below(draws.uniform(2), np.abs(spare) + 1) + np.minimum(spare, 0) - before
    pads = op.pad_if_needed or any(op.padding)
    geometry.reframe(corners, size, fill_of(op.fill) if pads else None)


def _crop(op: pb.Crop, geometry: GeometryPlan, draws: Draws) -> None:
    geometry.reframe(np.array([op.x, op.y]), np.array([op.width, op.height]), BLACK)


def _random_flip(op: pb.RandomFlip, geometry: GeometryPlan, draws: Draws) -> None:
    geometry.flip(draws.uniform(1)[:, 0] < op.p)


def _normalize(op: pb.Normalize, geometry: GeometryPlan, draws: Draws) -> None:
    if geometry.finish is not LEVELS:
        raise SpecError("a pipeline can have only one Normalize")
    geometry.finish = Finish(tuple(op.mean), tuple(op.std), np.dtype(op.dtype), op.layout == "CHW")


def _random_iou_crop(op: pb.RandomIoUCrop, geometry: GeometryPlan, draws: Draws) -> None:
    if geometry.boxes is None:
        raise SpecError("RandomIoUCrop needs a source with boxes")
    bounds = np.array([op.min_scale, op.max_scale, op.min_aspect_ratio, op.max_aspect_ratio])
    options = np.array(list(op.sampler_options))
    crops = geometry.boxes.draw_crops(
        geometry.sizes, draws.words(1).ravel(), bounds, options, op.trials, geometry.active
    )
    geometry.reframe(crops[:, :2], crops[:, 2:] - crops[:, :2])


def _random_zoom_out(op: pb.RandomZoomOut, geometry: GeometryPlan, draws: Draws) -> None:
    sizes, uniform, (least, most) = geometry.sizes, draws.uniform(4), op.side_range
    factors = np.where(uniform[:, :1] < op.p, least + uniform[:, 1:2] * (most - least), 1)
    canvases = (sizes * factors).astype(np.int64)
    geometry.reframe(-below(uniform[:, 2:], canvases - sizes), canvases, fill_of(op.fill))


def _pad(op: pb.Pad, geometry: GeometryPlan, draws: Draws) -> None:
    if op.size:
        sizes = _width_height(op.size)
        geometry.fail(
            (geometry.sizes - sizes).max(axis=1) > 0,
            f"at {{width}} by {{height}} it is too large to Pad to {sizes[0]} by {sizes[1]}; "
            "resize it first",
        )
    else:
        sizes = geometry.sizes if geometry.fixed_size is None else np.array(geometry.fixed_size)
        sizes = sizes + -sizes % op.multiple
    geometry.reframe(np.zeros(2, np.int64), sizes, fill_of(op.fill))


def _random_apply(op: pb.RandomApply, geometry: GeometryPlan, draws: Draws) -> None:
    active, fixed_size = geometry.active, geometry.fixed_size
    geometry.active = active & (draws.uniform(1)[:, 0] < op.p)
    for place, inner in enumerate(map(member_of, op.ops)):
        _MEANINGS[type(inner)](inner, geometry, draws.at(place))
    geometry.active = active
    if geometry.fixed_size != fixed_size:
        geometry.fixed_size = None


_MEANINGS: dict[type, Callable[[Any, GeometryPlan, Draws], None]] = {
    pb.RandomResizedCrop: _random_resized_crop,
    pb.Resize: _resize,
    pb.CenterCrop: _center_crop,
    pb.RandomCrop: _random_crop,
    pb.Crop: _crop,
    pb.RandomFlip: _random_flip,
    pb.Normalize: _normalize,
    pb.RandomIoUCrop: _random_iou_crop,
    pb.RandomZoomOut: _random_zoom_out,
    pb.Pad: _pad,
    pb.RandomApply: _random_apply,
    pb.ColorJitter: colour.color_jitter,
    pb.RandomGrayscale: colour.random_grayscale,
    pb.GaussianBlur: colour.gaussian_blur,
    pb.RandomErasing: colour.random_erasing,
}
