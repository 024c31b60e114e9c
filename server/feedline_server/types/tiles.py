"""The columns of a mosaic, each of which is joined from those of its tiles.

Each tile is a sample that the ops have put alone on the canvas. Images and instance masks stay
lazy, so that only what the later ops keep of them is made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
from feedline.wire import layout
from feedline_server.codecs.arrays import hollow
from feedline_server.codecs.images import COLUMNS, FORM, HEIGHT, LENGTH, ORIENTATION, PIXELS, Images
from feedline_server.kernels.backend import Output
from feedline_server.kernels.cpu.mosaics import Layer, Mosaics
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.storage.blocks import reused
from feedline_server.system.refusing import Unsuited
from feedline_server.transforms.base import Fill, Origin
from feedline_server.types.base import Encoding, Field, Renderer, Scope, SpatialColumn
from feedline_server.types.boxes import BoxesColumn
from feedline_server.types.geometry import MatrixColumn
from feedline_server.types.image import ImageColumn
from feedline_server.types.masks import InstanceMasksColumn, Mask
from feedline_server.types.spatial import ArrayColumn, PixelType, RgbColumn

_NOWHERE = np.empty(0, np.uint8)


class Tiles(NamedTuple):
    """A batch of tiles: the samples' own, or their partners."""

    columns: dict[str, Any]
    # For each: its sample's row, and the two corners of what it covers on the canvas.
    owners: Array
    corners: Array


@dataclass(frozen=True)
class Canvas:
    own: Tiles
    partners: Tiles
    fill: Fill
    # The samples that have no partners, and that no op has changed so far.
    is_untouched: Array
    # Is told of the bytes that are about to be taken.
    expect: Callable[[int], None]

    @property
    def parts(self) -> tuple[Tiles, Tiles]:
        return self.own, self.partners

    @property
    def order(self) -> Array:
        """Of both parts' tiles end to end, so that each sample has its own and then the others."""
        return np.concatenate([each.owners for each in self.parts]).argsort(kind="stable")

    def totals(self, counts: Sequence[Array]) -> Array:
        """From a count for each tile of each part, to one for each sample."""
        totals: Array = counts[0].copy()
        np.add.at(totals, self.partners.owners, counts[1])
        return totals

    def joined(self, name: str, scope: Scope, renderer: Renderer) -> Any:
        """The column that follows the scope's transforms from here on."""
        own, others = (each.columns[name] for each in self.parts)
        field = replace(own.field, encoding=Encoding.NONE)
        match own:
            case ImageColumn():
                return TiledImageColumn(field, self, scope)
            case InstanceMasksColumn():
                return TiledMasksColumn(field, self, scope)
            case ArrayColumn():
                if isinstance(field.type, Mask):  # Its fill was checked against the stored masks.
                    field = field.with_type(has_default_fill=False)
                return field.type.attach(field, self._pasted(own, renderer), scope)
            case MatrixColumn():
                return MatrixColumn(field, own.lay_out(), scope)
        objects = self._objects(field, [own.lay_out(), others.lay_out()], scope)
        if not isinstance(own, BoxesColumn):
            return field.type.attach(field, objects, scope)
        visibility = [Ragged(b.visibility, b.survivors()[1][:, None]) for b in (own, others)]
        shown = self._objects(field, visibility, scope).values
        return BoxesColumn(replace(field, encoding=Encoding.ANNOTATED), objects, scope, shown)

    def _objects(self, field: Field, columns: Sequence[Ragged], scope: Scope) -> Ragged:
        """Each sample gets the entries of all its tiles."""
        shapes = np.concatenate([each.shapes for each in columns])
        owners, has_any = np.concatenate([each.owners for each in self.parts]), shapes[:, 0] > 0
        joined = columns[0].shapes.copy()
        joined[owners[has_any], 1:] = shapes[has_any, 1:]
        joined[:, 0] = self.totals([each.shapes[:, 0] for each in columns])
        misfits = owners[has_any & (shapes[:, 1:] != joined[owners, 1:]).any(axis=1)]
        for row in misfits.tolist():
            reason = f"Mosaic cannot join its {field.name} to others, whose entries differ in shape"
            scope.failures.setdefault(row, Unsuited(reason))
        joined[misfits, 0], sizes, order = 0, shapes.prod(axis=1), self.order
        taken = (sizes * ~np.isin(owners, misfits))[order]
        values = np.concatenate([each.values for each in columns])
        return Ragged(values[indices_in_runs(offsets_of(sizes)[order], taken)], joined)

    def _pasted(self, own: ArrayColumn, renderer: Renderer) -> list[Array]:
        """The whole canvases of a mask or a raster."""
        name, corners = own.field.name, self.partners.corners
        canvases = list(self._made(own, renderer))
        with cut(self.partners.columns[name], corners) as view:
            tiles = self._made(view, renderer)
        for row, (x, y), tile in zip(
            self.partners.owners, corners[:, 0] * _multiple_of(own.field), tiles, strict=True
        ):
            if row not in own.scope.failures:
                canvases[row][y : y + tile.shape[0], x : x + tile.shape[1]] = tile
        return canvases

    def _made(self, column: SpatialColumn, renderer: Renderer) -> Any:
        def allocate(size: int) -> Array:
            self.expect(size)
            return reused(size, np.uint8)

        out = layout.unpack(*layout.pack({"": column.lay_out()}, allocate))[""]
        column.render(out, renderer)
        return out


def detached(column: SpatialColumn, scope: Scope) -> Any:
    """A copy that goes on in a forked scope. Unlike a view, it is rendered by itself."""
    twin = column.fork(scope)
    twin.trunk = None
    return twin


@contextlib.contextmanager
def cut(column: SpatialColumn, corners: Array) -> Iterator[Any]:
    """This rectangle of each tile's canvas. One that is empty is not even decoded."""
    scope, sizes = column.scope.fork(), corners[:, 1] - corners[:, 0]
    assert scope.geometry is not None
    hidden = dict.fromkeys(np.flatnonzero(sizes.min(axis=1) <= 0).tolist(), "")
    scope.failures = scope.geometry.failures = hidden | column.scope.failures
    view = detached(column, scope)
    scope.geometry.origin = Origin("Mosaic", (column.field.name,))
    scope.geometry.crop_or_pad(corners[:, 0], sizes.clip(1))
    yield view
    column.scope.failures.update({n: why for n, why in scope.failures.items() if n not in hidden})


def _multiple_of(field: Field) -> Array:
    return np.array(field.type_as(PixelType).multiple)


class TiledImageColumn(ImageColumn):
    """Its images are the parts of the canvases that the later transforms need."""

    def __init__(self, field: Field, canvas: Canvas, scope: Scope) -> None:
        assert scope.geometry is not None
        RgbColumn.__init__(self, field, [], scope, scope.geometry.sizes * _multiple_of(field))
        self._canvas = canvas

    def work_for(
        self, outputs: list[Output], shared: PixelPlan | None, renderer: Renderer
    ) -> Mosaics:
        multiple = _multiple_of(self.field)
        self._images, is_painted = self._unpainted()
        is_painted[list(self.scope.failures)] = False
        images = super().work_for(outputs, shared, renderer).images
        # In the first field's pixels, as the tiles' corners are.
        needed = (shared or outputs[0].plan).regions
        low, high = needed[:, :2] // multiple, -(-(needed[:, :2] + needed[:, 2:]) // multiple)
        high = np.where(is_painted[:, None], high, low)
        regions, rows = (
            np.hstack([low, high - low]) * np.tile(multiple, 2),
            np.flatnonzero(is_painted),
        )
        images.table[rows, FORM], images.table[rows, ORIENTATION] = PIXELS, 1
        images.table[rows, LENGTH : HEIGHT + 1] = np.column_stack([3 * regions[:, 2], self.sizes])[
            rows
        ]
        layers = [self._layer(each, low, high, renderer) for each in self._canvas.parts]
        return Mosaics(
            images, outputs, shared, layers=layers, regions=regions, fill=self._canvas.fill
        )

    def _layer(self, tiles: Tiles, low: Array, high: Array, renderer: Renderer) -> Layer:
        """The parts of some tiles that lie between these corners of their canvases."""
        column, owners = tiles.columns[self.field.name], tiles.owners
        corners = tiles.corners.clip(low[owners, None], high[owners, None])
        with cut(column, corners) as view:
            view.lay_out()
            work = view.work_for([Output(view._plan, _NOWHERE, _NOWHERE)], None, renderer)
        work.failures = column.scope.failures
        each = np.bincount(owners).max(initial=1)
        by_sample = np.full((len(low), each), -1)
        by_sample[owners[::each]] = np.arange(len(owners)).reshape(-1, each)
        return Layer(work, by_sample, (corners[:, 0] - low[owners]) * _multiple_of(self.field))

    def _unpainted(self) -> tuple[Images, Array]:
        """The images that go straight from their files, and whether each row needs a canvas."""
        own, is_untouched = self._canvas.own.columns[self.field.name], self._canvas.is_untouched
        if isinstance(own, TiledImageColumn):
            count = len(is_untouched)
            return Images(np.zeros((count, COLUMNS), np.int64), []), np.ones(count, bool)
        images: Images = own._images.only(np.flatnonzero(is_untouched))
        images.deep_rows = [row for row in own._images.deep_rows if is_untouched[row]]
        return images, ~is_untouched


class TiledMasksColumn(InstanceMasksColumn):
    """Each tile draws its own objects, through its transforms and then through the later ones."""

    def __init__(self, field: Field, canvas: Canvas, scope: Scope) -> None:
        assert scope.geometry is not None
        self._canvas = canvas
        self._counts = [each.columns[field.name].lay_out().shapes[:, 0] for each in canvas.parts]
        sides = (scope.geometry.sizes * _multiple_of(field))[:, ::-1]
        shapes = np.column_stack([canvas.totals(self._counts), sides]).tolist()
        super().__init__(field, [hollow(shape, np.uint8) for shape in shapes], scope)

    def render_views(self, views: Sequence[tuple[Any, Any]], renderer: Renderer) -> None:
        for view, out in views:
            view._draw(out, renderer)

    def _draw(self, out: Any, renderer: Renderer) -> None:
        canvas, order = self._canvas, self._canvas.order
        counts = np.concatenate(self._counts)
        owners = np.concatenate([each.owners for each in canvas.parts])
        is_sound = ~np.isin(owners, list(self.scope.failures))
        # Each tile's first object among those that this column was given, and among those it keeps.
        firsts = np.empty_like(counts)
        firsts[order] = offsets_of(counts[order])[:-1]
        firsts += (self._read_offsets - offsets_of(canvas.totals(self._counts)))[owners]
        starts = np.searchsorted(self._kept, firsts)
        kept = (np.searchsorted(self._kept, firsts + counts) - starts) * is_sound
        cuts = offsets_of(np.array([len(each) for each in self._counts]))
        for tiles, own in zip(canvas.parts, map(slice, cuts, cuts[1:]), strict=True):
            part = tiles.columns[self.field.name]
            view = detached(part, part.scope.fork())
            within = self._kept[indices_in_runs(starts[own], kept[own])]
            within += (offsets_of(counts[own])[:-1] - firsts[own]).repeat(kept[own])
            view._kept, view._kept_offsets = self._kept_by(part)[within], offsets_of(kept[own])
            later = [transform.of_rows(tiles.owners) for transform in self.own_transforms]
            view.own_transforms = [*part.own_transforms, *later]
            planes = starts[own] - self._kept_offsets[tiles.owners]
            spans = zip(tiles.owners.tolist(), planes.tolist(), kept[own].tolist(), strict=True)
            view.render([out[row][first : first + n] for row, first, n in spans], renderer)

    def _kept_by(self, part: Any) -> Array:
        """The objects that a part has laid out, which leaves out those of its bad samples."""
        counts = self._counts[part is not self._canvas.own.columns[self.field.name]]
        kept: Array = part._kept[indices_in_runs(part._kept_offsets[:-1], counts)]
        return kept
