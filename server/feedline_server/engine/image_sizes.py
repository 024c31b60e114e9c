"""The pass that keeps the upright size of each sample's picture in the index."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.sizes import NEEDS_MORE, sizes_from_starts
from feedline_server.engine.batch import BatchState, Tools
from feedline_server.engine.passes import Scan, each_unit
from feedline_server.engine.stages import Adapt, Attach, Read
from feedline_server.sources.base import Reader, Unit
from feedline_server.sources.formats.image_files import FORBIDDEN
from feedline_server.storage.arrays import arrays_of
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import TRANSIENT
from feedline_server.system.context import Context
from feedline_server.types.base import Encoding, Field
from feedline_server.types.image import Image

# The bytes that are tried in turn. The second has room for a camera's EXIF and a colour profile.
_STARTS = 4 << 10, 128 << 10


class ImageSizes:
    """`field` is the source's first spatial field, whose size the ops go by."""

    def __init__(
        self, reader: Reader, field: Field, exif: bool, tools: Tools, context: Context
    ) -> None:
        def build(unit: Unit, records: Array) -> Index:
            def take(batch: BatchState) -> None:
                sizes[batch.records - unit.first] = batch.columns[field.name]
                reasons.update(batch.failures.values())

            sizes, reasons = np.zeros((unit.stop - unit.first, 2), np.int32), set[str]()
            scan.batches(unit, records, take)
            # A permission may be granted with no change to the file.
            return {"sizes": sizes, TRANSIENT: FORBIDDEN in reasons}

        scan = Scan(reader, [_Measure(field, exif)], [field.name], tools, context, is_costly=True)
        work, doing = repr([field, exif]), f"measuring images, from {reader.name(0)}"
        self._done = each_unit(reader, [field.name], "sizes", work, build, tools.storage, doing)
        scan.finish()
        self._sizes = arrays_of(tools.storage, self._done.pieces)["sizes"]

    def of(self, records: Array) -> Array:
        """Each width and height. Those of an image whose header cannot be read are 0."""
        return self._sizes.take(*self._done.places(records)).astype(np.int64)


@dataclass(frozen=True)
class _Measure:
    """Gives the field a column of its sizes."""

    field: Field
    exif: bool

    def run(self, batch: BatchState) -> None:
        kind, sizes = self.field.type, np.zeros((len(batch.records), 2), np.int64)
        is_plain = isinstance(kind, Image) and not kind.patches
        if is_plain and self.field.encoding == Encoding.FILE and not batch.reader.info.runs_code:
            sizes[:, 0] = NEEDS_MORE
        for length in _STARTS:
            if len(rows := np.flatnonzero(sizes[:, 0] == NEEDS_MORE)):
                sizes[rows] = self._from_starts(batch, rows, length)
        if len(rows := np.flatnonzero(sizes.min(axis=1) <= 0)):
            sizes[rows] = self._from_files(batch, rows)
        batch.columns = {self.field.name: sizes}

    def _from_starts(self, batch: BatchState, rows: Array, length: int) -> Array:
        # A scan would fetch all that lies between two starts as well.
        options = batch.options._replace(first_bytes=length, is_scan=False)
        files = self._read(replace(batch, records=batch.records[rows], options=options))
        if not isinstance(column := files.columns[self.field.name], Blobs):
            column = Blobs.of([each if isinstance(each, bytes) else b"" for each in column])
        return sizes_from_starts(column, length, self.exif)

    def _from_files(self, batch: BatchState, rows: Array) -> Array:
        own, name = self._read(replace(batch, records=batch.records[rows])), self.field.name
        Attach({name: self.field}, [name], self.exif, is_fresh=True).run(own)
        assert own.scope is not None and own.scope.geometry is not None
        sizes = own.scope.geometry.sizes.copy()
        sizes[list(own.failures)] = 0
        batch.failures.update({int(rows[row]): why for row, why in own.failures.items()})
        return sizes

    def _read(self, batch: BatchState) -> BatchState:
        for stage in Read(self.exif), Adapt((self.field,)):
            stage.run(batch)
        return batch
