"""`Table`, and `Parquet`, which leaves sound and video as bytes unless they are declared."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.schema import FILE, Field, Stored, field_of, file_field, probe_ids
from feedline_server.sources import agreement
from feedline_server.sources.base import (
    ONE_OFF,
    Opening,
    Reading,
    Samples,
    check_class_names,
    opens,
)
from feedline_server.sources.many_files import ManyFiles
from feedline_server.sources.media_folder import media_field
from feedline_server.sources.merging import merged_blobs
from feedline_server.sources.tables import spans
from feedline_server.sources.tables.indexes import (
    MEDIA_KINDS,
    IndexedTable,
    building,
    index_columns,
    index_table,
)
from feedline_server.sources.tables.media import Media
from feedline_server.sources.tables.request import BYTES, DENSE, FILE_NAME, PATH, TEXT, TEXTS
from feedline_server.sources.tables.stored import StoredColumn
from feedline_server.storage import index
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.digest import digest
from feedline_server.system.refusing import refuse

# Fewer rows take less time to number again than to look up.
_FEWEST_KEPT = 100_000


@opens(pb.Table)
@opens(pb.Parquet)
class TableReader(ManyFiles):
    def __init__(self, source: pb.Table | pb.Parquet, opening: Opening) -> None:
        paths, indexes, _, self.correction = table = index_table(source, opening)
        super().__init__(opening.storage, paths, indexes)
        self._is_table, self._opening = isinstance(source, pb.Table), opening
        self._root = source.root if isinstance(source, pb.Table) else ""
        self._identity = digest(source.SerializeToString(deterministic=True))
        self._columns = {n: StoredColumn(n, indexes) for n in indexes[0]["forms"] if PATH not in n}
        self._warn_of_oversize(self._ragged_bytes)
        # By field: the files that it names, each row's class, and its classes' names.
        self._media: dict[str, Media] = {}
        self._codes: dict[str, Array] = {}
        self._classes: dict[str, Sequence[str]] = {}
        # For a field whose files name its classes differently: how each file's numbers change.
        self._renumberings: dict[str, list[Array | None]] = {}
        # The fields that look like paths, and are not declared.
        self._undeclared: list[str] = []
        self._images = self._images_among(source.pattern)
        self.schema = {name: self._field(name) for name in self._columns}
        if not (isinstance(source, pb.Table) and source.whole_files):
            self._check_spans(table)
        # One class for each sample comes before a list of them, such as tags.
        named = sorted(self._classes, key=lambda name: (bool(self.schema[name].shape), "." in name))
        self.classes = self._classes[named[0]] if named else ()
        del self._opening

    def name(self, record: int) -> str:
        row = self._row_name(record)
        named = (each.path(record) for each in self._media.values() if each.has_path(record))
        return f"{row} ({path})" if (path := next(named, None)) else row

    def bytes_in_hand(self, records: Array) -> Array:
        places, sizes = self._files_and_rows(records), super().bytes_in_hand(records)
        for name, field in self.schema.items():
            if field.encoding == FILE:
                sizes += self._columns[name].lengths(*places)
                sizes += self._media[name].sizes(records) if name in self._media else 0
        return sizes

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        (files, rows), samples = self._files_and_rows(records), Samples({})
        self._check_unchanged(files)
        # Not at the opening: a split or a filter opens its source before any later `declare`.
        for name in filter(reading.wants, self._undeclared):
            refuse(
                SpecError(
                    f"the column {name!r} of {self._paths[0]} names files, and would be delivered "
                    f'as text. `declare` it as "{name}" to read them, or as "text"'
                )
            )
        for name in filter(reading.wants, self.schema):
            faults = self._columns[name].faults(files, rows)
            samples.columns[name] = self._column(name, records, files, rows, faults, reading)
            samples.failures |= faults
        return samples

    def examples(self) -> list[dict[str, Array]]:
        if self._media or self._codes:  # Then a read gives something else than what is stored.
            return []
        return [
            {name: column.item(*place) for name, column in self._columns.items()}
            for place in self._places(probe_ids(self.size))
        ]

    def classes_of(self, name: str) -> Sequence[str]:
        return self._classes.get(name, ())

    def lengths(self, name: str, records: Array) -> Array:
        if name in self._media:
            return self._media[name].sizes(records)
        return self._columns[name].lengths(*self._files_and_rows(records))

    def _row_name(self, record: int) -> str:
        ((file, row),) = self._places(np.array([record]))
        lines = self._indexes[file]["lines"]
        return f"{self._paths[file]}, {f'row {row}' if lines is None else f'line {lines[row]}'}"

    def _column(
        self,
        name: str,
        records: Array,
        files: Array,
        rows: Array,
        faults: dict[int, str],
        reading: Reading,
    ) -> Stored:
        """It adds to the faults, and takes away those of the bytes that a file stands in for."""
        if name in self._codes:
            codes = self._codes[name][records].astype(np.int64)
            faults |= dict.fromkeys(np.flatnonzero(codes < 0).tolist(), f"its {name} is empty")
            return codes.clip(0)
        column = self._columns[name]
        if name in self._renumberings:
            return self._renumbered(name, column.take(files, rows), files)
        if (media := self._media.get(name)) is None:
            return column.take(files, rows)
        has_path = media.has_path(records)
        named, rest = np.flatnonzero(has_path), np.flatnonzero(~has_path)
        blobs, failures = media.read(records[named], reading.ahead)
        for row in faults.keys() & named.tolist() if faults else ():
            del faults[row]
        for row, reason in failures.items():
            faults[int(named[row])] = f"its {name}, {media.path(records[named[row]])}: {reason}"
        if not len(rest):
            return blobs
        embedded = column.take(files[rest], rows[rest])
        assert isinstance(embedded, Blobs)
        return merged_blobs([blobs, embedded], [named, rest])

    def _renumbered(self, name: str, column: Any, files: Array) -> Stored:
        is_ragged = isinstance(column, Ragged)
        values: Array = (column.values if is_ragged else column).astype(np.int64)
        owners = np.repeat(files, np.diff(column.offsets)) if is_ragged else files
        for file in np.unique(files).tolist():
            if (numbers := self._renumberings[name][file]) is not None:
                values[owners == file], _ = agreement.renumbered(values[owners == file], numbers)
        return Ragged(values, column.shapes) if is_ragged else values

    def _holds_images(self, name: str) -> bool:
        first = self._indexes[0]
        if name + PATH in first["forms"]:
            return name not in first["other_media"]
        return name == "image" and self._columns[name].form.layout == BYTES

    def _images_among(self, pattern: str) -> list[str]:
        images = [name for name in self._columns if self._holds_images(name)]
        if self._is_table:
            return images
        # A released Parquet decoded one, and any other only as it was declared.
        others = sorted(images, key="image".__ne__)[1:]
        declared = {each.field for each in self._opening.declared}.intersection(others)
        if len(declared) < len(others):
            self.fingerprint = digest(self.fingerprint.encode(), b"all images")
            self.correction = f"it decoded only one column of images in {pattern}"
        return [name for name in images if name not in declared]

    def _field(self, name: str) -> Field:
        column, is_declared = self._columns[name], partial(self._opening.is_declared, name)
        is_text = column.form.layout == TEXT
        if is_text and is_declared(pb.KIND_CLASS):
            self._number_classes(name)
            return field_of(name, np.int64)
        self._unite_classes(name)
        if is_declared(*MEDIA_KINDS) and column.form.layout == TEXTS:
            raise SpecError(
                f"the column {name!r} of {self._paths[0]} has a list of paths or files in each "
                "row, so `declare` cannot make it one image, mask, sound or clip. Give each file a "
                "row or a column of its own"
            )
        is_media = is_declared(*MEDIA_KINDS) and column.form.layout in (TEXT, BYTES)
        if (is_media and is_text) or self._has_media_by_path(name):
            self._find_media(name, name if is_text else name + PATH)
        if name in self._images or (is_media and is_declared(pb.KIND_IMAGE)):
            return file_field(name, "image")
        stated = str(self._indexes[0]["other_media"].get(name)).lower()
        if self._is_table and stated in ("audio", "video") and column.form.layout == BYTES:
            return media_field(name, stated)
        if is_media:
            return file_field(name)
        is_named = name in ("image", "mask", "audio", "video") and not is_declared(
            *pb.Kind.values()
        )
        if is_text and is_named:
            texts = (column.item(*place).tobytes() for place in self._places(probe_ids(self.size)))
            if any(FILE_NAME.fullmatch(os.fsdecode(text).strip()) for text in texts):
                self._undeclared.append(name)
        dtype = np.dtype(np.int64) if name in self._renumberings else column.field.dtype
        unit = self._indexes[0]["units"].get(name, "")
        return replace(column.field, dtype=dtype, unit=unit)

    def _check_spans(self, table: IndexedTable) -> None:
        kinds = {pb.KIND_AUDIO: "audio", pb.KIND_VIDEO: "video"}
        stated = {name: field.kind or name for name, field in self.schema.items()}
        stated |= {each.field: kinds.get(each.kind, "") for each in self._opening.declared}
        recordings = [
            (name, stated[name])
            for name, column in self._columns.items()
            if stated[name] in kinds.values()
            and (name in self._media or column.form.layout == BYTES)
        ]
        names = dict.fromkeys(name for each in self._indexes for name in each["names"])
        if not recordings or not (roles := spans.columns_among(names)):
            return

        def build() -> index.Index:
            indexes = index_columns(self._storage, table, list(roles.values()))
            times = {
                role: np.concatenate([_times_in(each, name) for each in indexes])
                for role, name in roles.items()
            }
            is_offset = "offset" in roles.get("start", "").lower()
            rows = (self._partial_row(*each, times, is_offset) for each in recordings)
            return {"row": next((row for row in rows if row is not None), None)}

        identity, state = ["spans", self._identity, recordings], [self.fingerprint, self.stamp]
        if (row := index.cached(identity, state, build, self._storage.activity)["row"]) is not None:
            refuse(
                DataError(
                    f"{self.name(row)}: by its {' and '.join(roles.values())}, it is only a part "
                    "of its file, but it would get all of it. Cut the parts into files of their "
                    "own. If the whole file is meant, give a Table whole_files=True"
                )
            )

    def _partial_row(
        self, name: str, kind: str, times: dict[str, Array], is_offset: bool
    ) -> int | None:
        def bytes_of(record: int) -> bytes:
            files = self.read(np.array([record]), Reading(only=[name])).columns[name]
            assert isinstance(files, Blobs)
            return bytes(files[0])

        records = np.arange(self.size)
        files, sizes = records, self._columns[name].lengths(*self._files_and_rows(records))
        if media := self._media.get(name):
            firsts: dict[str, int] = {}
            named = np.flatnonzero(has_path := media.has_path(records))
            files, sizes = records.copy(), np.where(has_path, media.sizes(records), sizes)
            if "start" in times and np.nan_to_num(times["start"]).any():
                files[named] = [firsts.setdefault(media.path(n), n) for n in named.tolist()]
        return spans.partial_row(times, is_offset, files, sizes, bytes_of, kind)

    def _has_media_by_path(self, name: str) -> bool:
        return any(
            f"faults {name}" in each for each in self._indexes if name + PATH in each["forms"]
        )

    def _find_media(self, name: str, column: str) -> None:
        roots = [self._root or os.path.dirname(path) for path in self._paths]
        media = Media(self._storage, self._indexes, column, roots, self._identity)
        self._media[name] = media
        # Version 0.1 did not look at the files that a Parquet file names.
        if self._is_table:
            self.fingerprint = digest(self.fingerprint.encode(), media.fingerprint.encode())
        self.stamp = digest(self.stamp.encode(), media.stamp.encode())
        if not len(media.missing):
            return
        first = int(media.missing[0])
        example = f"{media.path(first)} ({self._row_name(first)})"
        if len(media.missing) == self.size or (
            len(media.missing) == media.named and column == name
        ):
            raise DataError(
                f"none of the files in the column {name!r} exists, such as {example}; give a Table "
                "the folder that its paths start from as root="
            )

    def _number_classes(self, name: str) -> None:
        def build() -> index.Index:
            return dict(building().class_codes(self._indexes, name))

        if self.size < _FEWEST_KEPT:
            found = build()
        else:
            state = [each["fingerprint"] for each in self._indexes]
            found = index.cached(
                ["codes", self._identity, name], state, build, self._storage.activity
            )
        check_class_names(name, found["names"])
        self._codes[name], self._classes[name] = found["codes"], found["names"]

    def _unite_classes(self, name: str) -> None:
        lists = [each["classes"].get(name, []) for each in self._indexes]
        if not (named := [names for names in lists if names]):
            return
        try:
            self._classes[name] = united = agreement.united_names(named)
        except agreement.DisagreementError as error:
            raise DataError(
                f"the files of {self._paths[0]}'s table name the classes of {name!r} differently, "
                f"and {error}"
            ) from None
        numbers = [agreement.renumbering(names, united) for names in lists]
        if any(each is not None for each in numbers):
            self._renumberings[name] = numbers

    def _ragged_bytes(self, own: index.Index) -> Array | int:
        """Only if the file is large enough for a sample to pass the limit."""
        ragged = [name for name in self._columns if f"offsets {name}" in own]
        if sum(own[f"values {name}"].nbytes for name in ragged) <= limits.SAMPLE_BYTES:
            return 0
        return sum(self._columns[name].sizes(np.diff(own[f"offsets {name}"])) for name in ragged)


def _times_in(own: index.Index, name: str) -> Array:
    """In seconds, or as they are stored. NaN where a row states none."""
    times = np.full(own["count"], np.nan)
    layout, _, shape = own["forms"].get(name, (None, None, None))
    if layout == DENSE and not shape:
        per_second = {"ms": 1e3, "us": 1e6, "ns": 1e9}.get(own["units"].get(name), 1.0)
        times = own[f"values {name}"] / per_second
    elif layout == TEXT:
        column = StoredColumn(name, [own])
        texts = column.take(np.zeros(len(times), np.int64), np.arange(len(times)))
        times[:] = [spans.seconds_in(os.fsdecode(bytes(texts[n]))) for n in range(len(times))]
    return np.where(own.get(f"faults {name}", 0), np.nan, times)
