"""`Table`, and `Parquet`, which is a table of Parquet files."""

from __future__ import annotations

import collections
import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from feedline_server.sources.formats.tables.by_rows import WORD_TYPES, ByRows
from feedline_server.sources.formats.tables.indexes import (
    MEDIA_KINDS,
    TableFiles,
    as_table,
    building,
    is_json,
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
    items_of_rows,
)
from feedline_server.sources.formats.unpacked import Keeping, placement_of
from feedline_server.storage import index
from feedline_server.storage.arrays import Arrays, ArraySet, InBlocks, Mapped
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
from feedline_server.types.recordings import recordings_in
from feedline_server.types.text import Json

# Fewer rows take less time to number again than to look up.
_FEWEST_KEPT = 100_000


class _Columns(NamedTuple):
    """Of the fields that a read wants."""

    arrays: ArraySet
    columns: dict[str, StoredColumn]
    # For each declared list, each row's first item.
    lists: dict[str, Arrays]


@opens(pb.Parquet)
@opens(pb.Table)
class TableReader(ManyFiles):
    """Its columns are in parts: its files, or Parquet's row groups."""

    def __init__(self, given: pb.Table | pb.Parquet, opening: OpenContext) -> None:
        source, self._table = as_table(given), TableFiles(given, opening)
        self._found = found = self._table.opened()
        super().__init__(self._table.files, indexes := found.summaries)
        self._opening = self._table.opening
        self._root, self._lines = source.root, found.lines["lines"]
        self._identity = digest(source.SerializeToString(deterministic=True))
        self._is_whole = found.keeping is Keeping.WHOLE
        self._place_parts()
        names = [name for name in indexes[0]["forms"] if PATH not in name]
        self._names, self._lists = frozenset(names), [n for n in names if n in indexes[0]["lists"]]
        self._columns_of = functools.lru_cache(8)(self._make_columns)
        self._columns = self._columns_of(self._names).columns
        # By field: the files that it names, each row's class, and its classes' names.
        self._media: dict[str, Media] = {}
        self._codes: dict[str, Array] = {}
        self._classes: dict[str, Sequence[str]] = {}
        # For a field whose files name its classes differently: how each file's numbers change.
        self._renumberings: dict[str, list[Array | None]] = {}
        # Those of the media that are sound or video, whose long files are not read whole.
        self._recordings: set[str] = set()
        # Of its columns, chosen or not.
        self.stored_names = list(dict.fromkeys(name for each in indexes for name in each["names"]))
        # The fields that look like paths, and are not declared.
        self._undeclared: list[str] = []
        schema = {name: self._field(name) for name in names}
        for name in self._lists:
            schema[name] = replace(schema[name], type=List(schema[name].type))
        fingerprint, stamp = self.info.fingerprint, self.info.stamp
        for media in self._media.values():
            if given is source:  # Parquet's fingerprint is of the tables alone.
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
        # For `spans`: the keys that some rows of a manifest in JSON lack. Those that the user has
        # not asked for are `optional`, each with whether any row has it.
        self.with_nulls = {name for each in filter(is_json, indexes) for name in each["faulty"]}
        self.optional = {
            name: not all(name in each["hollow"] for each in indexes)
            for name in names
            if name in self.with_nulls and not source.columns
            if not (name in self._media or self._opening.is_declared(name, *pb.Kind.values()))
        }
        self._by_rows = self._copies_by_rows()
        self._warn_of_oversize()
        if not source.whole_files:
            self._check_spans()
        del self._opening

    def name(self, record: int) -> str:
        row = self._row_name(record)
        singles = (each for name, each in self._media.items() if name not in self._lists)
        named = (each.path(record) for each in singles if each.has_path(record))
        return f"{row} ({path})" if (path := next(named, None)) else row

    def read_sizes(self, records: Array) -> Array:
        sizes = np.zeros(len(records), np.int64)
        wanted = [n for n, field in self.info.schema.items() if field.encoding == Encoding.FILE]
        if self._found.keeping in (Keeping.GROUPS, Keeping.SCANNED):  # Or they would be loaded.
            return sizes + bool(wanted) * self.info.placement.size // self.info.size
        for name in wanted:
            parts, rows, counts = self._items(self._names, name, *self._parts_and_rows(records))
            own = self._columns[name].lengths(parts, rows)
            if media := self._media.get(name):
                of = media.read_sizes if name in self._recordings else media.sizes
                own += of(self._item_firsts(name)[parts] + rows)
            sizes += own if counts is None else np.diff(offsets_of(own)[offsets_of(counts)])
        return sizes

    def hold(self, records: Array, options: ReadOptions) -> object:
        (parts, rows), names = self._parts_and_rows(records), self._wanted(options)
        arrays, columns, _ = self._columns_of(names)
        if not isinstance(arrays, InBlocks):
            return [columns[n].hold(*self._items(names, n, parts, rows)[:2]) for n in names]
        parts = np.unique(parts)
        return arrays.blocks.hold(parts.tolist()) if names and self._may_load(parts) else None

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        (parts, rows), names = self._parts_and_rows(records), self._wanted(options)
        self._ranges.check_unchanged(self._part_files[parts])
        samples, arrays = Samples({}), self._columns_of(names).arrays
        # Not at the opening: a split or a filter opens its source before any later `declare`.
        for name in filter(options.wants, self._undeclared):
            refuse(
                SpecError(
                    f"the column {name!r} of {self._paths[0]} names files, and would be delivered "
                    f'as text. `declare` it as "{name}" to read them, or as "text"'
                )
            )
        for name in filter(options.wants, self._table.lacking):
            raise DataError(self._table.lacking[name])
        held = self._loaded(arrays, parts) if names else None
        taken = {n: a for each in self._by_rows for n, a in each.take(names, records).items()}
        for name in filter(names.__contains__, self.info.schema):
            if name in taken:
                samples.columns[name] = taken[name]
                samples.failures |= self._columns[name].faults(parts, rows)
                continue
            own_parts, own_rows, counts = self._items(names, name, parts, rows)
            stored = self._columns_of(names).columns[name]
            column = self._column(stored, own_parts, own_rows, faults := dict[int, str](), options)
            samples.columns[name] = column if counts is None else Listed(column, counts)
            samples.failures |= faults if counts is None else failures_of_owners(faults, counts)
        del held
        if self._files.is_remote and names and self._found.keeping is not Keeping.RANGED:
            self._storage.objects.traffic.count(used=round(len(records) * self._row_bytes))
        return samples

    def examples(self) -> list[dict[str, Array]]:
        if self._media or self._codes or self._lists:  # Then a read converts what is stored.
            return []
        if self._is_scanned and not self._is_whole:  # It may never have to be read.
            return []
        return [
            {name: column.item(*place) for name, column in self._columns.items()}
            for place in self._probes()
        ]

    def lengths(self, name: str, records: Array) -> Array:
        if name in self._media:
            return self._media[name].sizes(records)
        parts, rows = self._parts_and_rows(records)
        held = self._loaded(self._columns_of(self._names).arrays, parts)
        lengths = self._columns[name].lengths(parts, rows)
        del held
        return lengths

    def _work_on(self, file: int, fields: list[str]) -> object:
        media = [[each.fingerprint, each.stamp] for n, each in self._media.items() if n in fields]
        classes = [self._classes_digests.get(name) for name in fields]
        return [self._table.work_on(file, fields), media, classes]

    @functools.cached_property
    def _classes_digests(self) -> dict[str, str]:
        return {name: digest(json.dumps(names).encode()) for name, names in self._classes.items()}

    def _place_parts(self) -> None:
        found, files, summaries = self._found, self._files, self._summaries
        self._is_scanned, groups, size, stored = self._opening.is_scanned, None, 0, files.size
        self._part_firsts, self._part_files = self._firsts, np.arange(len(summaries))
        if found.keeping is Keeping.GROUPS:
            counts = [count for each in summaries for count in each["groups"]]
            self._part_firsts = groups = offsets_of(np.array(counts, np.int64))
            self._part_files = self._part_files.repeat([len(each["groups"]) for each in summaries])
            size = sum(each["unpacked_bytes"] for each in summaries)
            stored = sum(each["stored_bytes"] for each in summaries)
        self._row_bytes = stored / self.info.size
        placement = placement_of(found, files, self._firsts, groups, size)
        self.info = replace(self.info, placement=placement)

    def _copies_by_rows(self) -> list[ByRows]:
        def work_on(names: list[str]) -> tuple[object, object]:
            works = [self._table.work_on(file, names) for file in range(len(self._summaries))]
            return self._identity, [self.info.fingerprint, self.info.stamp, works]

        if not (self._is_whole and isinstance(self._columns_of(self._names).arrays, Mapped)):
            return []
        changed = {*self._lists, *self._codes, *self._renumberings, *self._media}
        columns = {name: each for name, each in self._columns.items() if name not in changed}
        given = self.info.size, self._parts_and_rows, work_on, self._storage.activity
        return [ByRows(columns, word, *given) for word in WORD_TYPES]

    def _make_columns(self, names: frozenset[str]) -> _Columns:
        arrays = self._found.columns(None if names == self._names else names)
        has_faults: dict[str, Array] = collections.defaultdict(
            lambda: np.zeros(len(self._part_files), bool)
        )
        for file, summary in enumerate(self._summaries):
            for name in summary["faulty"]:
                has_faults[name][file] = True
        is_in_groups, forms = self._found.keeping is Keeping.GROUPS, self._summaries[0]["forms"]
        columns = {
            name: StoredColumn(name, forms[name], arrays, has_faults[name] | is_in_groups)
            for name in forms
            if name in names
        }
        return _Columns(arrays, columns, {n: arrays[f"lists {n}"] for n in self._lists})

    def _wanted(self, options: ReadOptions) -> frozenset[str]:
        return self._names if options.only is None else self._names.intersection(options.only)

    def _may_load(self, parts: Array) -> bool:
        rows = np.diff(self._part_firsts)[parts].sum()
        return (
            len(parts) < 2 or rows / self.info.size * self.info.placement.size <= limits.BLOCK_BYTES
        )

    def _loaded(self, arrays: ArraySet, parts: Array) -> object:
        """The blocks stay while the result lives, and so from one column to the next."""
        if not isinstance(arrays, InBlocks):
            return None
        if not self._may_load(parts := np.unique(parts)):
            raise SpecError(
                f"a batch has samples of {len(parts)} blocks of {self._paths[0]}'s table, which "
                f"take over {limits.BLOCK_BYTES} bytes. A table of this size cannot be read at "
                'random: leave shuffle_block= at "auto", and give `select` its ids in order'
            )
        return arrays.blocks.loaded(parts.tolist())

    def _parts_and_rows(self, records: Array) -> tuple[Array, Array]:
        parts = np.searchsorted(self._part_firsts, records, "right") - 1
        return parts, records - self._part_firsts[parts]

    def _probes(self) -> Iterator[tuple[int, int]]:
        parts, rows = self._parts_and_rows(probe_ids(self.info.probed))
        return zip(parts.tolist(), rows.tolist(), strict=True)

    def _row_name(self, record: int) -> str:
        files, rows = self._files_and_rows(np.array([record]))
        has_lines = self._summaries[files[0]]["has_lines"]
        place = f"line {self._lines.take(files, rows)[0]}" if has_lines else f"row {rows[0]}"
        return f"{self._paths[files[0]]}, {place}"

    def _items(
        self, names: frozenset[str], name: str, parts: Array, rows: Array
    ) -> tuple[Array, Array, Array | None]:
        """The parts and rows of a field's values, which for a list are items, and its counts."""
        if name not in self._lists:
            return parts, rows, None
        return items_of_rows(self._columns_of(names).lists[name], parts, rows)

    def _item_indexes(self, name: str) -> list[index.Index]:
        """For a table that is whole: as those of a table whose rows are a field's items."""
        if name not in self._lists:
            return self._summaries
        return [each | {"count": each["lists"][name]} for each in self._summaries]

    def _item_firsts(self, name: str) -> Array:
        if name not in self._lists:
            return self._firsts
        return offsets_of(np.array([each["lists"][name] for each in self._summaries]))

    def _has_no_items(self, name: str) -> bool:
        if self._found.keeping is Keeping.GROUPS:
            return name in self._lists and name in self._summaries[0]["hollow"]
        return name in self._lists and not any(each["lists"][name] for each in self._summaries)

    def _column(
        self,
        column: StoredColumn,
        parts: Array,
        rows: Array,
        faults: dict[int, str],
        options: ReadOptions,
    ) -> Stored:
        """It fills in the faults, but for those of the bytes that a file stands in for."""
        name = column.name
        faults |= column.faults(parts, rows)
        if not len(rows) and self._has_no_items(name):
            return []
        if name in self._codes:
            codes: Array = self._codes[name][self._firsts[parts] + rows].astype(np.int64)
            faults |= dict.fromkeys(np.flatnonzero(codes < 0).tolist(), f"its {name} is empty")
            return codes.clip(0)
        if name in self._renumberings:
            return self._renumbered(name, column.take(parts, rows), self._part_files[parts])
        if (media := self._media.get(name)) is None:
            return column.take(parts, rows)
        has_path = media.has_path(records := self._item_firsts(name)[parts] + rows)
        named, rest = np.flatnonzero(has_path), np.flatnonzero(~has_path)
        if name in self._recordings:
            blobs, failures = media.recordings(records[named])
        else:
            blobs, failures = media.read(records[named], first_bytes=options.first_bytes)
        for row in faults.keys() & named.tolist() if faults else ():
            del faults[row]
        for row, reason in failures.items():
            faults[int(named[row])] = f"its {name}, {media.path(records[named[row]])}: {reason}"
        if not len(rest):
            return blobs
        embedded = column.take(parts[rest], rows[rest])
        assert isinstance(embedded, Blobs)
        if isinstance(blobs, Blobs):
            return merged_blobs([blobs, embedded], [named, rest])
        items = [*blobs, *embedded]
        return [items[place] for place in np.concatenate([named, rest]).argsort()]

    def _renumbered(self, name: str, column: Any, files: Array) -> Stored:
        is_ragged = isinstance(column, Ragged)
        values: Array = (column.values if is_ragged else column).astype(np.int64)
        owners = np.repeat(files, np.diff(column.offsets)) if is_ragged else files
        for file in np.unique(files).tolist():
            if (numbers := self._renumberings[name][file]) is not None:
                values[owners == file], _ = agreement.renumbered(values[owners == file], numbers)
        return Ragged(values, column.shapes) if is_ragged else values

    def _holds_images(self, name: str) -> bool:
        first = self._summaries[0]
        if name + PATH in first["forms"]:
            return name not in first["other_media"]
        return name == "image" and self._columns[name].form.layout == BYTES

    def _field(self, name: str) -> Field:
        column, is_declared = self._columns[name], partial(self._opening.is_declared, name)
        is_text = column.form.layout == TEXT
        is_unsplit = name in self._opening.declared_lists() and name not in self._lists
        if is_unsplit:  # Its cells may hold JSON arrays.
            return column.field
        if self._has_no_items(name):
            return self._field_of_no_items(name)
        if is_text and is_declared(pb.KIND_JSON):
            is_written = name in self._table.request.conversations
            is_valid = is_written or all(each["valid_json"] for each in self._summaries)
            return replace(column.field, type=Json(is_valid))
        if is_text and is_declared(pb.KIND_CLASS) and name not in self._lists and self._is_whole:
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
        stated = str(self._summaries[0]["other_media"].get(name)).lower()
        is_stated = stated in ("audio", "video") and not is_declared(*pb.Kind.values())
        if (is_stated or is_declared(pb.KIND_AUDIO, pb.KIND_VIDEO)) and name not in self._lists:
            self._recordings.add(name)
        if self._holds_images(name) or (is_media and is_declared(pb.KIND_IMAGE)):
            return file_field(name, Image())
        if stated in ("audio", "video") and column.form.layout == BYTES:
            return media_field(name, stated)
        if is_media:
            return file_field(name)
        is_named = name in ("image", "mask", "audio", "video") and not is_declared(
            *pb.Kind.values()
        )
        if is_text and is_named:
            texts = (column.item(*place).tobytes() for place in self._probes())
            if any(FILE_NAME.fullmatch(os.fsdecode(text).strip()) for text in texts):
                self._undeclared.append(name)
        dtype = np.dtype(np.int64) if name in self._renumberings else column.field.dtype
        unit = self._summaries[0]["units"].get(name, "")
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

    def _check_spans(self) -> None:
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
        if not recordings or not (roles := spans.columns_among(self.stored_names)):
            return

        def build() -> index.Index:
            indexes = self._table.other_columns(self._found, list(roles.values()))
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
            stop = next(([f"{r}={roles[r]!r}"] for r in ("end", "duration") if r in roles), [])
            call = ", ".join([repr(recordings[0][0]), repr(roles.get("start")), *stop])
            refuse(
                DataError(
                    f"{self.name(row)}: by its {' and '.join(roles.values())}, it is only a part "
                    f"of its file, but it would get all of it. If those are seconds, call "
                    f".spans({call}) on the table. If the whole file is meant, give a Table "
                    "whole_files=True"
                )
            )

    def _partial_row(
        self, name: str, kind: str, times: dict[str, Array], is_offset: bool
    ) -> int | None:
        def file_of(record: int) -> object:
            files = self.read(np.array([record]), ReadOptions(only=[name])).columns[name]
            return recordings_in(files)[0].data

        records = np.arange(len(next(iter(times.values()))))
        files, sizes = records, self._columns[name].lengths(*self._parts_and_rows(records))
        if media := self._media.get(name):
            firsts: dict[str, int] = {}
            named = np.flatnonzero(has_path := media.has_path(records))
            files, sizes = records.copy(), np.where(has_path, media.stored_sizes(records), sizes)
            if "start" in times and np.nan_to_num(times["start"]).any():
                files[named] = [firsts.setdefault(media.path(n), n) for n in named.tolist()]
        return spans.partial_row(times, is_offset, files, sizes, file_of, kind)

    def _has_media_by_path(self, name: str) -> bool:
        return any(
            name in each["faulty"] for each in self._summaries if name + PATH in each["forms"]
        )

    def _find_media(self, name: str, column: str) -> None:
        roots = [self._root or os.path.dirname(path) for path in self._paths]
        media = Media(self._storage, self._item_indexes(name), column, roots, self._identity)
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
            return dict(building().class_codes(self._summaries, name))

        if self.info.size < _FEWEST_KEPT:
            found = build()
        else:
            state = [each["fingerprint"] for each in self._summaries]
            found = index.cached(
                ["codes", self._identity, name], state, build, self._storage.activity
            )
        check_class_names(name, found["names"])
        self._codes[name], self._classes[name] = found["codes"], found["names"]

    def _unite_classes(self, name: str) -> None:
        lists = [each["classes"].get(name, []) for each in self._summaries]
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


def _times_in(own: index.Index, name: str) -> Array:
    """In seconds, or as they are stored. NaN where a row states none."""
    times = np.full(own["count"], np.nan)
    layout, _, shape = own["forms"].get(name, (None, None, None))
    if layout == DENSE and not shape:
        per_second = spans.PER_SECOND.get(own["units"].get(name), 1.0)
        times = own[f"values {name}"] / per_second
    elif layout == TEXT:
        column = StoredColumn(name, own["forms"][name], Mapped([own]), np.zeros(1, bool))
        texts = column.take(np.zeros(len(times), np.int64), np.arange(len(times)))
        times[:] = [spans.seconds_in(os.fsdecode(bytes(texts[n]))) for n in range(len(times))]
    return np.where(own.get(f"faults {name}", 0), np.nan, times)
