"""Parquet. One row costs its whole row group, so the chosen columns are unpacked into the index."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError, FeedlineError, needed
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.schema import (
    FILE,
    Field,
    field_of,
    file_field,
    probe_ids,
    schema_of,
)
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens
from feedline_server.sources.many_files import ManyFiles
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage


@opens(pb.Parquet)
class ParquetReader(ManyFiles):
    def __init__(self, source: pb.Parquet, opening: Opening) -> None:
        storage = opening.storage
        columns = list(source.columns)
        super().__init__(
            source.pattern, storage, ["parquet", columns], partial(_build, storage, columns)
        )
        first = self._indexes[0]
        # For each column: "image", "ragged" or "dense", its type, and the shape of one item.
        self._forms: dict[str, list[Any]] = first["forms"]
        for path, index in zip(self._paths, self._indexes, strict=True):
            if index["forms"] != self._forms:
                raise DataError(
                    f"{path} has other columns or types than {self._paths[0]}; pass columns="
                )
        images = [name for name, (form, *_) in self._forms.items() if form == "image"]
        image = "image" if "image" in images else next(iter(images), None)
        self.schema = schema_of(
            file_field(name, "image") if name == image else _field(name, *form)
            for name, form in self._forms.items()
        )
        self.classes = first["classes"]
        self._warn_of_oversize(self._ragged_bytes)

    def name(self, sample_id: int) -> str:
        ((file, row),) = self._places(np.array([sample_id]))
        return f"{self._paths[file]}, row {row}"

    def bytes_in_hand(self, ids: Array) -> Array:
        files = [name for name, (form, *_) in self._forms.items() if form == "image"]
        sizes = (self.lengths(name, ids).astype(np.int64) for name in files)
        return sum(sizes, super().bytes_in_hand(ids))

    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        return self._read(ids, self.schema)

    def read_field(self, name: str, ids: Array, reading: Reading) -> Samples:
        return self._read(ids, [name])

    def examples(self) -> list[dict[str, Array]]:
        return [
            {name: np.asarray(_item(self._indexes[file], name, row)) for name in self._forms}
            for file, row in self._places(probe_ids(self.size))
        ]

    def classes_of(self, name: str) -> Sequence[str]:
        with self._storage.stream(self._paths[0]) as stream:
            schema = needed("pyarrow.parquet", "parquet", "Parquet").read_schema(stream)
        feature = _features(schema).get(name)
        return feature.get("names", ()) if isinstance(feature, dict) else ()

    def _read(self, ids: Array, names: Iterable[str]) -> Samples:
        places, samples = self._places(ids), Samples({})
        for file in {file for file, _ in places}:
            self._storage.read(self._paths[file], self._versions[file], ())
        for name in names:
            samples.columns[name] = items = [_item(self._indexes[f], name, n) for f, n in places]
            check_size(sum(item.nbytes for item in items))
            if self.schema[name].encoding == FILE:
                samples.columns[name] = Blobs.of(items)
            for place, (file, row) in enumerate(places):
                if self._indexes[file][f"null {name}"][row]:
                    samples.failures[place] = f"its {name} is null, or holds a null"
        return samples

    def lengths(self, name: str, ids: Array) -> Array:
        return np.array([len(_item(self._indexes[f], name, row)) for f, row in self._places(ids)])

    def _ragged_bytes(self, index: Index) -> Array | int:
        ragged = [name for name in self._forms if f"offsets {name}" in index]
        return sum(np.diff(index[f"offsets {n}"]) * index[f"values {n}"][:1].nbytes for n in ragged)


def _field(name: str, form: str, dtype: str, shape: list[int]) -> Field:
    sides = shape if form == "dense" else [-1] * (1 + len(shape))
    return field_of(name, dtype, sides, looks_like=FILE * (form == "image"))


def _features(schema: Any) -> dict[str, Any]:
    """What Hugging Face's library says of each column."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features: dict[str, Any] = described.get("info", {}).get("features", {})
    return features


def _item(index: Index, name: str, row: int) -> Array:
    offsets, values = index.get(f"offsets {name}"), index[f"values {name}"]
    item: Array = values[row] if offsets is None else values[offsets[row] : offsets[row + 1]]
    return item


def _build(storage: Storage, columns: Sequence[str], path: str) -> Index:
    arrow, parquet = (needed(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    with storage.stream(path) as stream:
        try:
            file = parquet.ParquetFile(stream)
            names = file.schema_arrow.names
            if absent := [name for name in columns if name not in names]:
                raise DataError(f"{path} has no column {absent[0]!r}; it has {', '.join(names)}")
            table = file.read(list(columns) or None, use_threads=False)
        except FeedlineError:
            raise
        except (arrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The storage's fault, not the file's.
                raise
            raise DataError(f"{path} is not a sound Parquet file: {error}") from None
    features = _features(table.schema)
    arrays: dict[str, Array] = {}
    forms = {}
    for name in table.column_names:
        try:
            form, values, offsets, null = _unpack(arrow, table[name])
        except TypeError:
            raise DataError(
                f"{path}: the column {name!r}, of {table[name].type}, is not numbers, lists of "
                "them, bytes, text or images; leave it out with columns="
            ) from None
        if form == "image" and features.get(name, {}).get("_type", "Image") != "Image":
            form = "ragged"  # Audio and video are stored in the same way.
        elif name == "image" and "binary" in str(table[name].type):
            form = "image"
        forms[name] = [form, values.dtype.name, list(values.shape[1:])]
        arrays |= {f"values {name}": values, f"null {name}": null}
        arrays |= {} if offsets is None else {f"offsets {name}": offsets}
    described = [features.get(name) for name in forms]
    classes: list[str] = next(
        (each["names"] for each in described if isinstance(each, dict) and "names" in each), []
    )
    fingerprint = digest(*arrays.values())
    return {
        **arrays,
        "forms": forms,
        "classes": classes,
        "count": len(table),
        "fingerprint": fingerprint,
    }


def _unpack(arrow: Any, column: Any) -> tuple[str, Array, Array | None, Array]:
    """The column's form, values, offsets, and whether each row has a null."""
    types, form = arrow.types, "ragged"
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
        form, column = "image", column.flatten()[column.type.get_field_index("bytes")]
    kind = column.type
    if any(
        test(kind)
        for test in (types.is_binary, types.is_large_binary, types.is_string, types.is_large_string)
    ):
        array = column.cast(arrow.large_binary()).combine_chunks()
        null = np.asarray(array.is_null())
        array = array.fill_null(b"")
        offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array) + 1]
        return (
            form,
            np.frombuffer(array.buffers()[2] or b"", np.uint8)[: offsets[-1]],
            offsets,
            null,
        )
    if not (types.is_list(kind) or types.is_large_list(kind)):
        values, null = _numbers(arrow, column.combine_chunks())
        return "dense", values, None, null
    array = column.cast(arrow.large_list(kind.value_type)).combine_chunks()
    offsets = offsets_of(np.asarray(array.value_lengths().fill_null(0)))
    values, inner_null = _numbers(arrow, array.flatten())
    return (
        form,
        values,
        offsets,
        np.asarray(array.is_null()) | (np.diff(offsets_of(inner_null)[offsets]) > 0),
    )


def _numbers(arrow: Any, array: Any) -> tuple[Array, Array]:
    types, kind, null = arrow.types, array.type, np.asarray(array.is_null())
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        inner, inner_null = _numbers(
            arrow, array.values[array.offset * size :][: len(array) * size]
        )
        return inner.reshape(-1, size, *inner.shape[1:]), null | inner_null.reshape(-1, size).any(1)
    if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise TypeError
    filled = array.fill_null(arrow.scalar(0).cast(kind)) if array.null_count else array
    return filled.to_numpy(zero_copy_only=False), null
