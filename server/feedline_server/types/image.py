"""Images: RGB uint8, decoded and moved in fused passes by the worker's backend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire.layout import Blank
from feedline_server.codecs.arrays import hollow
from feedline_server.codecs.decode import LIBRARY_BYTES_PER_PIXEL
from feedline_server.codecs.images import FILES, OTHER_FILE, PNG, WEBP, Images, inspect
from feedline_server.codecs.libraries import header_by_pillow, loss_as_rgb, on_white
from feedline_server.kernels.backend import Output, Rendering, in_decoding_tasks
from feedline_server.kernels.cpu.mosaics import Mosaics, render_mosaics
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.storage.blobs import Blobs
from feedline_server.transforms import filters
from feedline_server.transforms.base import CropOrPad, Flip, Origin, SpatialTransform, Transform
from feedline_server.types.base import Encoding, Field, MisfitError, Renderer, Scope, Stored
from feedline_server.types.spatial import (
    Rgb,
    RgbColumn,
    normalization_in,
    spatial_fields,
    with_channels,
)

_NAME_OF_LABELS = re.compile("mask|annotation|label|seg", re.IGNORECASE)
# A PNG whose header states grey levels or a palette.
_ONE_CHANNEL = re.compile(rb"\x89PNG.{21}[\x00\x03]", re.DOTALL)


class Patches(NamedTuple):
    """An image is a whole number of squares, with a token for each, and has an area in a range."""

    side: int
    least: int
    most: int

    def fitted(self, sizes: Array) -> Array:
        """With Qwen-VL's own arithmetic, in its order, as that decides how a size is rounded."""
        nearest, area = np.rint(sizes / self.side), sizes.prod(axis=1, keepdims=True).clip(1)
        fitting = nearest.prod(axis=1, keepdims=True) * self.side**2
        fewer = np.floor(sizes / np.sqrt(area / self.most) / self.side)
        more = np.ceil(sizes * np.sqrt(self.least / area) / self.side)
        counts = np.where(fitting > self.most, fewer, np.where(fitting < self.least, more, nearest))
        fitted: Array = counts.clip(1).astype(np.int64) * self.side
        return fitted


class ImageColumn(RgbColumn):
    # If its tokens have been counted: the size that each image must still have when it is sent.
    _counted: Array | None = None

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        items: Any = column
        self._images, failures = inspect(items, scope.failures, scope.exif)
        for row, reason in failures.items():
            named = f"its {field.name} cannot be used: " if field.is_declared else ""
            scope.failures.setdefault(row, type(reason)(named + reason))
        super().__init__(field, column, scope, self._images.upright_sizes)

    def fit(self, patches: Patches) -> Array:
        """Resizes them, and gives each one's count of squares."""
        moved = tuple(name for name, field in self.scope.schema.items() if field.is_moved)
        self.geometry.origin = Origin("Chat", moved, has_images=True)
        self.geometry.resize(patches.fitted(self.geometry.sizes), filters.BICUBIC)
        self.field, self._counted = self.field.with_type(patches=patches), self.geometry.sizes
        counts: Array = (self._counted // patches.side).prod(axis=1)
        return counts

    def lay_out(self) -> Ragged | Blank:
        if self._counted is not None:
            self.geometry.fail(
                (self.geometry.sizes != self._counted).any(axis=1),
                "an op has made it {width} by {height} after Chat counted its tokens; limit its "
                "size with Chat(max_pixels=)",
            )
        return super().lay_out()

    def shapes_of(self, sizes: Array) -> Array:
        return with_channels(sizes, 3, normalization_in(self.transforms))

    def render(self, out: Any, renderer: Renderer) -> None:
        self._render([self._output(out)], None, renderer)

    def render_views(self, views: Sequence[tuple[Any, Any]], renderer: Renderer) -> None:
        outputs = [view._output(out) for view, out in views]
        plans = [output.plan for output in outputs]
        self._render(outputs, PixelPlan(self.sizes, self.own_transforms, views=plans), renderer)

    def plan_of(self, transforms: Sequence[Transform]) -> PixelPlan:
        """A view's begins with the pixels that the shared transforms give."""
        shared, sizes = len(self.trunk.transforms) if self.trunk else 0, self.sizes
        for transform in transforms[:shared]:
            sizes = transform.after if isinstance(transform, SpatialTransform) else sizes
        return PixelPlan(sizes, transforms[shared:], self.field.name)

    def _output(self, out: Any) -> Output:
        data = (out.values if isinstance(out, Ragged) else out).reshape(-1).view(np.uint8)
        offsets = offsets_of(self.out_sizes.prod(axis=1)) * 3 * self._plan.finish.dtype.itemsize
        return Output(self._plan, data, offsets)

    def _render(self, outputs: list[Output], shared: PixelPlan | None, renderer: Renderer) -> None:
        work = self.work_for(outputs, shared, renderer)
        if isinstance(work, Mosaics):
            render_mosaics(work, renderer.backend, renderer.run)
        else:
            renderer.backend.render(work, renderer.run)
        self.scope.failures.update(work.failures)
        renderer.timing.decode += work.decode_seconds
        renderer.timing.augment += work.augment_seconds

    def work_for(
        self, outputs: list[Output], shared: PixelPlan | None, renderer: Renderer
    ) -> Rendering:
        """Refuses the images that would come out wrong."""
        failures = self.scope.failures
        if deep := [row for row in self._images.deep_rows if row not in failures]:
            self._refuse_losses(deep, renderer)
        if not self.field.is_declared and self.field.name != spatial_fields(self.scope.schema)[0]:
            self._refuse_blended_labels()
        work = Rendering(self._images.without(list(failures)), outputs, shared)
        if self.field.type_as(Image).is_on_white:
            _put_on_white(work.images, renderer)
        return work

    def _refuse_blended_labels(self) -> None:
        """Hugging Face stores a mask as one more image, whose classes an op would then mix."""
        if all(isinstance(transform, Flip | CropOrPad) for transform in self.transforms):
            return
        name = self.field.name
        for row in self._images.rows_of(*FILES).tolist():
            if _NAME_OF_LABELS.search(name) or _ONE_CHANNEL.match(self._images.file(row)):
                self.scope.refuse(
                    row,
                    f"labels {name}",
                    f"its {name} looks like a mask, whose classes the ops would blend or recolour. "
                    f'Use source.declare({{{name!r}: "mask"}}), or "image" if it is a picture',
                )

    def _refuse_losses(self, rows: list[int], renderer: Renderer) -> None:
        def measure(some: Array) -> None:
            for row in some.tolist():
                if loss := loss_as_rgb(self._images.file(row), self.field.is_declared):
                    losses[row] = loss

        name, losses = self.field.name, dict[int, str]()
        scratch = LIBRARY_BYTES_PER_PIXEL * self._images.upright_sizes[rows].prod(axis=1)
        renderer.run(in_decoding_tasks(measure, np.array(rows), scratch, 2))
        if losses:
            self.scope.refuse(
                min(losses),
                f"deep {name}",
                f"it {losses[min(losses)]}. The field {name!r} is an 8-bit RGB image; to keep it "
                f'whole, use source.declare({{{name!r}: "raster"}})',
            )


@dataclass(frozen=True)
class Image(Rgb):
    name = "image"
    # Set by Chat, where `prepare` has left the images in their files, and their resizing for later.
    patches: Patches | None = None
    # Also set by Chat, as Transformers' processors show white through what is transparent.
    is_on_white: bool = False

    def attach(self, field: Field, column: Stored, scope: Scope) -> ImageColumn:
        images = ImageColumn(field, column, scope)
        if self.patches:
            images.fit(self.patches)
        return images

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        if field.encoding != Encoding.FILE and not (
            dtype == np.uint8
            and len(shape) in (2, 3)
            and all(each.shape[2:] in ((), (1,), (3,), (4,)) for each in probes)
        ):
            raise MisfitError(
                'an image is a file, or uint8 with its channels last; other values are a "raster"'
            )
        return replace(field, shape=(*(shape[:2] or (-1, -1)), 3))

    def outline(self, data: bytes, exif: bool) -> Array | None:
        width, height, orientation, _ = header_by_pillow(data, exif)
        return hollow((width, height, 3) if orientation > 4 else (height, width, 3), np.uint8)

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        rows: Any = super().adapt(field, column, failures)
        if not isinstance(rows, Blobs) and (field.is_declared or field.encoding == Encoding.FILE):
            rows = [row if isinstance(row, bytes) else _as_rgb(np.atleast_3d(row)) for row in rows]
        return cast(Stored, rows)


def _put_on_white(images: Images, renderer: Renderer) -> None:
    def blend(some: Array) -> None:
        for row in some.tolist():
            if (pixels := on_white(images.file(row))) is not None:
                images.put_region(row, pixels, 0, 0)

    if len(rows := images.rows_of(PNG, WEBP, OTHER_FILE)):
        scratch = LIBRARY_BYTES_PER_PIXEL * images.upright_sizes[rows].prod(axis=1)
        renderer.run(in_decoding_tasks(blend, rows, scratch, 2))


def _as_rgb(values: Array) -> Array:
    """Repeats grey, and drops alpha."""
    channels = values.shape[2]
    return (
        values.repeat(3, axis=2) if channels == 1 else values[..., : 3 if channels == 4 else None]
    )
