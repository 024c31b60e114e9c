"""Ops that crop, resize, flip, pad, turn and shear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.kernels.cpu.iou_crops import draw_crops
from feedline_server.ops.base import GeometricOp, Objections
from feedline_server.transforms import affine, filters
from feedline_server.transforms.base import BLACK, Sampling, fill_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.boxes import Boxes
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.spatial import PixelType

_CROP_ATTEMPTS = 10
# By name: the filter, and whether it goes along one axis at a time.
_RESIZING = {
    "bilinear": (filters.BILINEAR, False),
    "bicubic": (filters.BICUBIC, False),
    "pillow-bicubic": (filters.BICUBIC, True),
    "lanczos": (filters.LANCZOS, True),
    "nearest": (filters.NEAREST, False),
    "nearest-exact": (filters.NEAREST_EXACT, False),
    "nearest-floor": (filters.NEAREST_FLOOR, False),
}
_EDGES = {"edge": filters.EDGE, "reflect": filters.REFLECT, "symmetric": filters.SYMMETRIC}


def resize(geometry: TransformPlan, sizes: Array, interpolation: str, draws: Draws) -> None:
    if interpolation == "random":
        geometry.resize(sizes, either_filter(draws.at(0).uniform(1)[:, 0]), is_by_axis=True)
    else:
        geometry.resize(sizes, *_RESIZING[interpolation])


def either_filter(uniform: Array) -> Array:
    return np.where(uniform < 0.5, filters.BILINEAR, filters.BICUBIC)


_Padded = TypeVar("_Padded", pb.RandomCrop, pb.Pad)


class _Padding(GeometricOp[_Padded]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        moved, mode = super().acts_on(schema, objections), self.arguments.padding_mode
        if mode in _EDGES and (placed := of_type(schema, Boxes) + of_type(schema, Keypoints)):
            raise SpecError(
                f"{self.name} cannot pad beside {placed[0]!r} with padding_mode={mode!r}, as the "
                'padding would show objects that have no labels. Use "constant", or `declare` '
                'that field as "plain"'
            )
        for name in of_type(schema, PixelType) if mode == "reflect" else ():
            if schema[name].type_as(PixelType).multiple != (1, 1):
                raise SpecError(
                    f"{self.name} cannot reflect {name!r} in line with the other fields, as its "
                    'pixels have another size. Use padding_mode="symmetric"'
                )
        return moved

    def pad(self, geometry: TransformPlan, corners: Array, sizes: Array) -> None:
        if self.arguments.padding_mode in _EDGES:
            geometry.crop_or_pad(corners, sizes, edge=_EDGES[self.arguments.padding_mode])
        else:
            geometry.crop_or_pad(corners, sizes, fill_of(self.arguments.fill))


class RandomResizedCrop(GeometricOp[pb.RandomResizedCrop]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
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
        geometry.crop_or_pad(np.where(found, below(uniform[:, :2], spare + 1), spare // 2), crops)
        resize(geometry, _width_height(op.size), op.interpolation, draws)


class Resize(GeometricOp[pb.Resize]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        if len(op.size) == 2:
            resize(geometry, _width_height(op.size), op.interpolation, draws)
            return
        sizes = geometry.sizes
        short = np.full((len(sizes), 1), op.size[0])
        long = short * sizes.max(axis=1, keepdims=True) // sizes.min(axis=1, keepdims=True)
        if op.HasField("max_size"):
            short = np.where(long > op.max_size, op.max_size * short // long, short).clip(1)
            long = long.clip(max=op.max_size)
        upright = sizes[:, :1] <= sizes[:, 1:]
        made = np.where(upright, np.hstack([short, long]), np.hstack([long, short]))
        resize(geometry, made, op.interpolation, draws)


class RandomShortestSize(GeometricOp[pb.RandomShortestSize]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes = self.arguments, geometry.sizes
        shorts = np.array(op.min_size)[below(draws.uniform(1)[:, 0], len(op.min_size))]
        factors = shorts / sizes.min(axis=1)
        if op.HasField("max_size"):
            factors = np.minimum(factors, op.max_size / sizes.max(axis=1))
        resize(geometry, _scaled(sizes, factors), op.interpolation, draws)


class ScaleJitter(GeometricOp[pb.ScaleJitter]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes = self.arguments, geometry.sizes
        least, most = op.scale_range
        factors = (np.array(op.target_size) / sizes).min(axis=1)
        factors *= least + draws.uniform(1)[:, 0] * (most - least)
        resize(geometry, _scaled(sizes, factors), op.interpolation, draws)


class CenterCrop(GeometricOp[pb.CenterCrop]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        size = _width_height(self.arguments.size)
        spare = geometry.sizes - size
        halves = spare // 2 if self.arguments.rounding else np.rint(spare / 2).astype(np.int64)
        corners = np.where(spare >= 0, halves, -(-spare // 2))
        geometry.crop_or_pad(corners, size, BLACK)


class RandomCrop(_Padding[pb.RandomCrop]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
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
        if op.pad_if_needed or any(op.padding):
            self.pad(geometry, corners, size)
        else:
            geometry.crop_or_pad(corners, size)


class Crop(GeometricOp[pb.Crop]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        geometry.crop_or_pad(np.array([op.x, op.y]), np.array([op.width, op.height]), BLACK)


class RandomFlip(GeometricOp[pb.RandomFlip]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        geometry.flip(draws.uniform(1)[:, 0] < self.arguments.p, axis=0)


class RandomVerticalFlip(GeometricOp[pb.RandomVerticalFlip]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        geometry.flip(draws.uniform(1)[:, 0] < self.arguments.p, axis=1)


class RandomIoUCrop(GeometricOp[pb.RandomIoUCrop]):
    """It goes by the first field of boxes."""

    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        moved = super().acts_on(schema, objections)
        if not (boxes := of_type(schema, Boxes)):
            raise self.lacks("a source with boxes", schema)
        self._boxes = boxes[0]
        return moved

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, (corners, counts) = self.arguments, geometry.boxes[self._boxes]()
        bounds = np.array([op.min_scale, op.max_scale, op.min_aspect_ratio, op.max_aspect_ratio])
        options, seeds = np.array(list(op.sampler_options)), draws.words(1).ravel()
        crops = draw_crops(corners, counts, geometry.sizes, seeds, bounds, options, op.trials)
        geometry.crop_or_pad(crops[:, :2], crops[:, 2:] - crops[:, :2], drops_by_centre=True)


class RandomZoomOut(GeometricOp[pb.RandomZoomOut]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        sizes, uniform, (least, most) = geometry.sizes, draws.uniform(4), op.side_range
        factors = np.where(uniform[:, :1] < op.p, least + uniform[:, 1:2] * (most - least), 1)
        canvases = (sizes * factors).astype(np.int64)
        geometry.crop_or_pad(-below(uniform[:, 2:], canvases - sizes), canvases, fill_of(op.fill))


class Pad(_Padding[pb.Pad]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        before, after = _margins(op.padding or [0])
        sizes = geometry.sizes if geometry.fixed_size is None else np.array(geometry.fixed_size)
        if op.size:
            sizes = _width_height(op.size)
            geometry.fail(
                (geometry.sizes - sizes).max(axis=1) > 0,
                f"at {{width}} by {{height}} it is too large to Pad to {sizes[0]} by {sizes[1]}; "
                "resize it first. Pad takes the size to reach, where torchvision's takes a margin: "
                "for a margin, use Pad(padding=)",
            )
        elif op.multiple:
            sizes = sizes + -sizes % op.multiple
        self.pad(geometry, -before, sizes + before + after)


def _scaled(sizes: Array, factors: Array) -> Array:
    """Rounded down, as torchvision does, but never to nothing."""
    scaled: Array = (sizes * factors[:, None]).astype(np.int64).clip(1)
    return scaled


def _width_height(size: Sequence[int]) -> Array:
    return np.array([size[-1], size[0]], np.int64)


def _margins(padding: Sequence[int]) -> tuple[Array, Array]:
    """Left and top, then right and bottom."""
    sides = np.resize(np.array(padding, np.int64), 4)
    return sides[:2], sides[2:]


# A side that reaches less than this into a pixel does not take it in.
_SLIVER = 1e-4


class RandomRotation(GeometricOp[pb.RandomRotation]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes = self.arguments, geometry.sizes
        degrees = -_between(op.degrees, draws.uniform(1)[:, 0])
        centres = targets = _centres(() if op.expand else op.center, sizes)
        if op.expand:
            sizes = _holding(sizes, degrees)
            targets = sizes / 2
        maps = affine.maps_of(degrees, np.zeros(sizes.shape), 1, centres, targets)
        geometry.map(geometry.active, maps, sampling_of(op), sizes if op.expand else None)


class RandomAffine(GeometricOp[pb.RandomAffine]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes, uniform = self.arguments, geometry.sizes, draws.uniform(6)
        degrees, scales = (
            _between(op.degrees, uniform[:, 0]),
            _between(op.scale or [1], uniform[:, 1]),
        )
        shears = [_between(op.shear[2 * n :][:2] or [0], uniform[:, 2 + n]) for n in range(2)]
        made = _width_height(op.size) if op.size else sizes
        shifts = np.rint((2 * uniform[:, 4:] - 1) * (list(op.translate) or 0) * made)
        centres = _centres(op.center, sizes)
        targets = (made / 2 if op.size else centres) + shifts
        maps = affine.maps_of(degrees, np.column_stack(shears), scales, centres, targets)
        if op.perspective:
            tilts = op.perspective * (2 * draws.at(0).uniform(2) - 1)
            maps = _tilted(maps, tilts, centres)
        sampling = sampling_of(op)
        if op.size or op.perspective:  # torchvision has neither, and its fading darkens the edge.
            sampling = sampling._replace(has_hard_edge=True)
        is_upright = not any([*op.degrees, *op.shear, op.perspective])
        is_zoom = is_upright and sampling.has_hard_edge and sampling.filters == filters.BILINEAR
        geometry.map(geometry.active, maps, sampling, made if op.size else None, is_zoom)


class RandomPerspective(GeometricOp[pb.RandomPerspective]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes, uniform = self.arguments, geometry.sizes, draws.uniform(9)
        bounds = (op.distortion_scale * (sizes // 2)).astype(np.int64) + 1
        inwards = below(uniform[:, 1:].reshape(-1, 4, 2), bounds[:, None])
        starts = affine.corners_of(np.zeros_like(sizes), sizes - 1)
        ends = starts + np.where(starts == 0, inwards, -inwards)
        to_square = affine.scaling(1 / np.maximum(sizes - 1, 1), 0)
        maps = affine.product(affine.onto_corners(ends), to_square)
        # With three corners in a line, there is no such map.
        ring = ends[:, [0, 1, 3, 2]]
        (x, y), (u, v) = ((np.roll(ring, n, axis=1) - ring).transpose(2, 0, 1) for n in (1, -1))
        is_sound = (x * v != y * u).all(axis=1) & maps.any(axis=(1, 2)) & (sizes > 1).all(axis=1)
        geometry.map((uniform[:, 0] < op.p) & is_sound, maps, sampling_of(op))


class _Samples(Protocol):
    @property
    def interpolation(self) -> str: ...
    @property
    def fill(self) -> Sequence[float]: ...


def sampling_of(op: _Samples) -> Sampling:
    kind, has_hard_edge = {
        "nearest": (filters.NEAREST, False),
        "bilinear": (filters.BILINEAR, False),
        "pillow-bilinear": (filters.BILINEAR, True),
        "bicubic": (filters.BICUBIC, True),
    }[op.interpolation]
    return Sampling(kind, fill_of(op.fill) if op.fill else None, has_hard_edge)


def _tilted(maps: Array, tilts: Array, centres: Array) -> Array:
    """Before the maps, divides each point's distance from the centre by its depth."""
    matrices, ones = affine.scaling(np.ones(tilts.shape), 0), np.ones(tilts.shape)
    matrices[:, 2, :2] = tilts
    about_centre = affine.product(matrices, affine.scaling(ones, -centres))
    back = affine.product(affine.as_matrices(maps), affine.scaling(ones, centres))
    return affine.product(back, about_centre)


def _between(bounds: Sequence[float], uniform: Array) -> Array:
    return bounds[0] + uniform * (bounds[-1] - bounds[0])


def _centres(stated: Sequence[float], sizes: Array) -> Array:
    return np.broadcast_to(list(stated) or sizes / 2, sizes.shape)


def _holding(sizes: Array, degrees: Array) -> Array:
    """The sizes that hold the turned images. Each side grows or shrinks alike at both its ends."""
    angles = np.radians(degrees)[:, None]
    spans = np.abs(np.cos(angles)) * sizes + np.abs(np.sin(angles)) * sizes[:, ::-1]
    holding = sizes + 2 * np.ceil((spans - sizes) / 2 - _SLIVER).astype(np.int64)
    return np.where(degrees[:, None] % 180 == 90, sizes[:, ::-1], holding.clip(1))
