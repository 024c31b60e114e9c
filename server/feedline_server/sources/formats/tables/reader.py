"""`Table`, and `Parquet`, which is a table of Parquet files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.layout import Listed
from feedline_server.digest import digest
from feedline_server.sources import agreement
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    ReadOptions,
    Samples,
    check_class_names,
    opens,
)
from feedline_server.sources.formats.folders import media_field
from feedline_server.sources.formats.indexed import ManyFiles
from feedline_server.sources.formats.tables import spans
from feedline_server.sources.formats.tables.indexes import (
    MEDIA_KINDS,
    IndexedTable,
    building,
    index_columns,
    index_table,
)
from feedline_server.sources.formats.tables.media import Media
from feedline_server.sources.formats.tables.stored import (
    BYTES,
    DENSE,
    FILE_NAME,
    PATH,
    TEXT,
    TEXTS,
    StoredColumn,
    StoredList,
)
from feedline_server.storage import index
from feedline_server.storage.blobs import Blobs, merged_blobs
from feedline_server.system.refusing import refuse
from feedline_server.types.base import (
    Encoding,
    Field,
    List,
    Stored,
    Untyped,
    failures_of_owners,
    field_of,
    file_field,
    probe_ids,
)
from feedline_server.types.image import Image
from feedline_server.types.text import Json

# Fewer rows take less time to number again than to look up.
_FEWEST_KEPT = 100_000


@opens(pb.Parquet)
def open_parquet(source: pb.Parquet, opening: OpenContext) -> TableReader:
    columns, patterns = dict.fromkeys(source.columns), source.more_patterns
    table = pb.Table(pattern=source.pattern, columns=list(columns), more_patterns=patterns)
    # The fingerprint in its checkpoints is of the tables alone.
    return TableReader(table, opening, fingerprints_media=False)


@opens(pb.Table)
class TableReader(ManyFiles):
    def __init__(
        self, source: pb.Table, opening: OpenContext, fingerprints_media: bool = True
    ) -> None:
        paths, indexes, _ = table = index_table(source, opening)
        super().__init__(opening.storage, paths, indexes)
        self._opening, self._root = opening, source.root
        self._identity = digest(source.SerializeToString(deterministic=True))
        names = [name for name in indexes[0]["forms"] if PATH not in name]
        self._lists = {n: StoredList(n, indexes) for n in names if f"lists {n}" in indexes[0]}
        self._columns = {
            name: StoredColumn(name, self._lists[name].indexes if name in self._lists else indexes)
            for name in names
        }
        # By field: the files that it names, each row's class, and its classes' names.
        self._media: dict[str, Media] = {}
        self._codes: dict[str, Array] = {}
        self._classes: dict[str, Sequence[str]] = {}
        # For a field whose files name its classes differently: how each file's numbers change.
        self._renumberings: dict[str, list[Array | None]] = {}
        # The fields that look like paths, and are not declared.
        self._undeclared: list[str] = []
        schema = {name: self._field(name) for name in names}
        for name in self._lists:
            schema[name] = replace(schema[name], type=List(schema[name].type))
        fingerprint, stamp = self.info.fingerprint, self.info.stamp
        for media in self._media.values():
            if fingerprints_media:
                fingerprint = digest(fingerprint.encode(), media.fingerprint.encode())
            stamp = digest(stamp.encode(), media.stamp.encode())
        # One class for each sample comes before a list of them, such as tags.
        named = sorted(self._classes, key=lambda name: (bool(schema[name].shape), "." in name))
        self.info = replace(
            self.info,
            schema=schema,
            fingerprint=fingerprint,
            stamp=stamp,
            classes=self._classes[named[0]] if named else (),
            classes_by_field=self._classes,
        )
        self._warn_of_oversize(self._ragged_bytes)
        if not source.whole_files:
            self._check_spans(table)
        del self._opening

    def name(self, record: int) -> str:
        row = self._row_name(record)
        singles = (each for name, each in self._media.items() if name not in self._lists)
        named = (each.path(record) for each in singles if each.has_path(record))
        return f"{row} ({path})" if (path := next(named, None)) else row

    def read_sizes(self, records: Array) -> Array:
        sizes = np.zeros(len(records), np.int64)
        for name in (
            name for name, field in self.info.schema.items() if field.encoding == Encoding.FILE
        ):
            files, rows, counts = self._items(name, *self._files_and_rows(records))
            column = self._columns[name]
            own = column.lengths(files, rows)
            own += (
                self._media[name].sizes(column.firsts[files] + rows) if name in self._media else 0
            )
            sizes += own if counts is None else np.diff(offsets_of(own)[offsets_of(counts)])
        return sizes

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        (files, rows), samples = self._files_and_rows(records), Samples({})
        self._check_unchanged(files)
        # Not at the opening: a split or a filter opens its source before any later `declare`.
        for name in filter(options.wants, self._undeclared):
            refuse(
                SpecError(
                    f"the column {name!r} of {self._paths[0]} names files, and would be delivered "
                    f'as text. `declare` it as "{name}" to read them, or as "text"'
                )
            )
        for name in filter(options.wants, self.info.schema):
            own_files, own_rows, counts = self._items(name, files, rows)
            faults = self._columns[name].faults(own_files, own_rows)
            column = self._column(name, own_files, own_rows, faults, options)
            samples.columns[name] = column if counts is None else Listed(column, counts)
            samples.failures |= faults if counts is None else failures_of_owners(faults, counts)
        return samples

    def examples(self) -> list[dict[str, Array]]:
        if self._media or self._codes or self._lists:  # Then a read converts what is stored.
            return []
        return [
            {name: column.item(*place) for name, column in self._columns.items()}
            for place in self._places(probe_ids(self.info.size))
        ]

    def lengths(self, name: str, records: Array) -> Array:
        if name in self._media:
            return self._media[name].sizes(records)
        return self._columns[name].lengths(*self._files_and_rows(records))

    def _row_name(self, record: int) -> str:
        ((file, row),) = self._places(np.array([record]))
        lines = self._indexes[file]["lines"]
        return f"{self._paths[file]}, {f'row {row}' if lines is None else f'line {lines[row]}'}"

    def _items(self, name: str, files: Array, rows: Array) -> tuple[Array, Array, Array | None]:
        """The files and rows of a field's values, which for a list are items, and its counts."""
        return self._lists[name].items(files, rows) if name in self._lists else (files, rows, None)

    def _column(
        self,
        name: str,
        files: Array,
        rows: Array,
        faults: dict[int, str],
        options: ReadOptions,
    ) -> Stored:
        """It adds to the faults, and takes away those of the bytes that a file stands in for."""
        column = self._columns[name]
        records: Array = column.firsts[files] + rows
        if not column.firsts[-1]:
            return []
        if name in self._codes:
            codes = self._codes[name][records].astype(np.int64)
            faults |= dict.fromkeys(np.flatnonzero(codes < 0).tolist(), f"its {name} is empty")
            return codes.clip(0)
        if name in self._renumberings:
            return self._renumbered(name, column.take(files, rows), files)
        if (media := self._media.get(name)) is None:
            return column.take(files, rows)
        has_path = media.has_path(records)
        named, rest = np.flatnonzero(has_path), np.flatnonzero(~has_path)
        blobs, failures = media.read(records[named], options.ahead)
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

    def _field(self, name: str) -> Field:
        column, is_declared = self._columns[name], partial(self._opening.is_declared, name)
        is_text = column.form.layout == TEXT
        is_unsplit = name in self._opening.declared_lists() and name not in self._lists
        if is_unsplit:  # Its cells may hold JSON arrays.
            return column.field
        if name in self._lists and not column.firsts[-1]:
            return self._field_of_no_items(name)
        if is_text and is_declared(pb.KIND_JSON):
            return replace(
                column.field, type=Json(all(each["valid_json"] for each in self._indexes))
            )
        if is_text and is_declared(pb.KIND_CLASS) and name not in self._lists:
            self._number_classes(name)
            return field_of(name, np.int64)
        self._unite_classes(name)
        if is_declared(*MEDIA_KINDS) and column.form.layout == TEXTS:
            raise SpecError(
                f"the column {name!r} of {self._paths[0]} has a list of paths or files in each "
                "row, so it cannot be one image, mask, sound or clip. Declare it as a list, such "
                'as "list[image]"'
            )
        is_media = is_declared(*MEDIA_KINDS) and column.form.layout in (TEXT, BYTES)
        if (is_media and is_text) or self._has_media_by_path(name):
            self._find_media(name, name if is_text else name + PATH)
        if self._holds_images(name) or (is_media and is_declared(pb.KIND_IMAGE)):
            return file_field(name, Image())
        stated = str(self._indexes[0]["other_media"].get(name)).lower()
        if stated in ("audio", "video") and column.form.layout == BYTES:
            return media_field(name, stated)
        if is_media:
            return file_field(name)
        is_named = name in ("image", "mask", "audio", "video") and not is_declared(
            *pb.Kind.values()
        )
        if is_text and is_named:
            texts = (
                column.item(*place).tobytes() for place in self._places(probe_ids(self.info.size))
            )
            if any(FILE_NAME.fullmatch(os.fsdecode(text).strip()) for text in texts):
                self._undeclared.append(name)
        dtype = np.dtype(np.int64) if name in self._renumberings else column.field.dtype
        unit = self._indexes[0]["units"].get(name, "")
        return replace(column.field, dtype=dtype, type=Untyped(unit) if unit else column.field.type)

    def _field_of_no_items(self, name: str) -> Field:
        """Lists that are all empty show no type, so they are stored as their kind usually is."""
        match self._opening.declared_lists()[name]:
            case "image":
                return file_field(name, Image())
            case "audio" | "video":
                return file_field(name)
            case "text" | "json":
                return field_of(name, np.uint8, (-1,))
            case "tokens":
                return field_of(name, np.int64, (-1,))
        return self._columns[name].field

    def _check_spans(self, table: IndexedTable) -> None:
        kinds = {pb.KIND_AUDIO: "audio", pb.KIND_VIDEO: "video"}
        stated = {
            n: n if f.type.kind in ("", "text") else f.type.kind
            for n, f in self.info.schema.items()
        }
        stated |= {each.field: kinds.get(each.kind, "") for each in self._opening.declared}
        recordings = [
            (name, stated[name])
            for name, column in self._columns.items()
            if stated[name] in kinds.values()
            and name not in self._lists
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

        identity, state = (
            ["spans", self._identity, recordings],
            [self.info.fingerprint, self.info.stamp],
        )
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
            files = self.read(np.array([record]), ReadOptions(only=[name])).columns[name]
            assert isinstance(files, Blobs)
            return bytes(files[0])

        records = np.arange(self.info.size)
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
        media = Media(self._storage, self._columns[name].indexes, column, roots, self._identity)
        self._media[name] = media
        if not len(media.missing):
            return
        first = int(media.missing[0])
        example = media.path(first) + ("" if name in self._lists else f" ({self._row_name(first)})")
        if len(media.missing) == media.count or (
            len(media.missing) == media.named and column == name
        ):
            raise DataError(
                f"none of the files in the column {name!r} exists, such as {example}; give a Table "
                "the folder that its paths start from as root="
            )

    def _number_classes(self, name: str) -> None:
        def build() -> index.Index:
            return dict(building().class_codes(self._indexes, name))

        if self.info.size < _FEWEST_KEPT:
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
        ragged = [n for n in self._columns if f"offsets {n}" in own and n not in self._lists]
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
