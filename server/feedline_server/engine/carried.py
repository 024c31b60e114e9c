"""What `Packed` carries beside the tokens: fields with a value for each, and lists of images."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import NO_LOSS, Array, Ragged, indices_in_runs, offsets_of
from feedline.wire.layout import Listed
from feedline_server.codecs.chat.columns import IMAGES
from feedline_server.engine.lists import as_listed
from feedline_server.sources.base import Reader, ReadOptions, Samples, lengths_in
from feedline_server.system.context import Context
from feedline_server.types.base import (
    Field,
    List,
    Plain,
    Schema,
    Sparse,
    as_ragged,
    failures_of_owners,
    field_of,
    is_file,
    probe_ids,
    rows_of,
)
from feedline_server.types.image import Image
from feedline_server.types.json_arrays import adapted
from feedline_server.types.text import PaddedTexts
from feedline_server.types.tokens import Labels, PerToken, faults_of_cut, followers_of

_READ_AT_ONCE = 1024


class Carried:
    """`tokens` is the field that is packed, and `schema` is that of its source, `part`."""

    def __init__(
        self, tokens: Field | None, schema: Schema, part: Reader, context: Context
    ) -> None:
        self.per_token, self.images = Schema(), Schema()
        self._tokens, self._labels = tokens.name if tokens else "", Labels()
        if tokens is None:
            return
        self.per_token = _per_token_in(tokens, schema, part, context)
        followers = [each.type for each in followers_of(tokens.name, schema)]
        self._labels = next((each for each in followers if isinstance(each, Labels)), self._labels)
        in_chat = IMAGES if self._labels.image_token is not None else ()
        self.images = {
            name: field
            for name, field in schema.items()
            if isinstance(field.item.type, Image)
            and (isinstance(field.type, List) or name in in_chat)
        }
        if self.images and part.info.runs_code:
            raise SpecError("Packed cannot carry a Dataset's images; list their paths in a Table")

    @property
    def is_of_chat(self) -> bool:
        return bool(self._labels.of)

    def schema(self, length: int) -> Schema:
        """Of the rows."""
        fields = {
            name: field_of(name, np.int64, (length,), Plain(), fill=NO_LOSS)
            if _is_labels(field)
            else field_of(name, field.dtype, (length, *field.shape[1:]), Plain())
            for name, field in self.per_token.items()
        }
        return fields | {n: replace(f, type=List(f.item.type)) for n, f in self.images.items()}

    def mismatches(self, reader: Reader, records: Array, lengths: Array) -> dict[int, str]:
        """By their places among these."""
        faults = {}
        for name, field in self.per_token.items():
            own = lengths_in(reader, name, records)
            for row in np.flatnonzero(own != lengths).tolist():
                faults[row] = f"it has {own[row]} {name} for its {lengths[row]} {self._tokens}"
            for first in range(0, len(records) if field.shape[1:] else 0, _READ_AT_ONCE):
                run = records[first : first + _READ_AT_ONCE]
                shapes = as_ragged(reader.read(run, ReadOptions(only=[name])).columns[name]).shapes
                is_odd = (shapes[:, 1:] != field.shape[1:]).any(axis=1) & (shapes[:, 0] > 0)
                for row in np.flatnonzero(is_odd).tolist():
                    faults[first + row] = f"its {name} have the shape {tuple(shapes[row].tolist())}"
        return faults

    def faults_of_cut(self, reader: Reader, records: Array, length: int) -> dict[int, str]:
        """By their places among these, which are all to be cut to `length` tokens."""
        names, faults = (
            [n for n, f in self.per_token.items() if _is_labels(f)][:1],
            dict[int, str](),
        )
        for first in range(0, len(records) if names else 0, _READ_AT_ONCE):
            options = ReadOptions(only=[self._tokens, *names])
            columns = reader.read(records[first : first + _READ_AT_ONCE], options).columns
            whole, labels = (as_ragged(columns[name]) for name in (self._tokens, *names))
            sizes = np.full(len(whole), length)
            kept = indices_in_runs(whole.offsets[:-1], sizes)
            tokens, labels = (Ragged(each.values[kept], sizes[:, None]) for each in (whole, labels))
            found = faults_of_cut(whole, tokens, labels, self._labels)
            faults |= {first + row: reason for row, reason in found.items()}
        return faults

    def write(
        self,
        reader: Reader,
        columns: Mapping[str, Any],
        rows: Array,
        spans: tuple[Array, Array, Array],
        options: ReadOptions,
    ) -> None:
        """Fills these rows, whose tokens are written already. `spans` is `spans_in_rows`'s result.

        An eos that Packed has added gets the value of the token before it.
        """
        records, reads, writes = spans
        owners, stored, sizes = writes.T
        whole = lengths_in(reader, self._tokens, records)
        starts = np.minimum(reads[:, 0], whole - 1).clip(0)
        counts = np.minimum(sizes, whole - starts)
        before = offsets_of(sizes)[:-1]
        is_new_row = np.diff(owners, prepend=-1) != 0
        firsts = before - np.maximum.accumulate(before * is_new_row)
        steps = indices_in_runs(np.zeros_like(sizes), sizes)
        places = owners.repeat(sizes), firsts.repeat(sizes) + steps
        steps = np.minimum(steps, (counts - 1).repeat(sizes))
        for name, field in self.per_token.items():
            is_list, out = len(field.shape) == 1, columns[name]
            wanted = np.column_stack([starts, counts]) if is_list else None
            column = as_ragged(
                reader.read(records, options._replace(only=[name], spans=wanted)).columns[name]
            )
            bases = offsets_of(column.shapes[:, 0])[:-1] + (0 if is_list else starts)
            # An empty document has only its eos, which takes the fill.
            values = column.values.reshape(-1, *field.shape[1:])
            fill = NO_LOSS if _is_labels(field) else 0
            values = np.concatenate([values, np.full((1, *values.shape[1:]), fill, out.dtype)])
            out[rows] = fill
            out[places] = values[np.where(steps < 0, -1, bases.repeat(sizes) + steps)]
            if _is_labels(field):
                ends = owners[stored < sizes], (firsts + stored)[stored < sizes]
                out[ends] = np.where(out[ends] == NO_LOSS, NO_LOSS, columns["tokens"][ends])
                out[owners, firsts] = NO_LOSS

    def read_images(
        self, reader: Reader, records: Array, per_row: Array, options: ReadOptions
    ) -> Samples:
        """For rows that have these many of the documents."""
        names = list(filter(options.wants, self.images))
        read = reader.read(records, options._replace(only=names)) if names else Samples({})
        samples = Samples({})
        for name in names:
            field, column = self.images[name], read.columns[name]
            own = Listed(column, np.ones_like(records))
            own = as_listed(field, column, read.failures) if isinstance(field.type, List) else own
            samples.columns[name] = Listed(own.items, np.diff(own.offsets[offsets_of(per_row)]))
        named = {
            row: f"{reader.name(int(records[row]))}: {why}" for row, why in read.failures.items()
        }
        samples.failures = failures_of_owners(named, per_row)
        return samples


def _is_labels(field: Field) -> bool:
    is_named = field.name == "labels" and len(field.shape) == 1 and field.dtype.kind in "iu"
    return is_named or isinstance(field.type, Labels)


def _per_token_in(tokens: Field, schema: Schema, part: Reader, context: Context) -> Schema:
    """Those that say so, and those that are as long as the tokens in most of the samples tried."""
    stated = {each.name: each for each in followers_of(tokens.name, schema)}
    possible = {
        name: field
        for name, field in schema.items()
        if name not in (tokens.name, "tokens", "segments", "positions")
        and field.shape
        and field.type.kind in ("plain", "tokens")
        and not isinstance(field.type, Sparse | PerToken)
        and not (isinstance(field.type, PaddedTexts) or is_file(field))
    }
    if not possible:
        return stated
    records = part.info.ids.records_at(probe_ids(part.info.probed), 0)
    seeds = np.zeros(len(records), np.uint64)
    read = part.read(records, ReadOptions(seeds, context, [tokens.name, *possible]))
    shapes = {
        name: [each.shape for each in rows_of(adapted(schema[name], read.columns[name], {}))]
        for name in (tokens.name, *possible)
    }
    rows = [n for n, own in enumerate(shapes[tokens.name]) if n not in read.failures and own[0]]
    for name, field in possible.items():
        agreeing = [
            shapes[name][n] for n in rows if shapes[name][n][0] == shapes[tokens.name][n][0]
        ]
        if 2 * len(agreeing) > len(rows) and len({each[1:] for each in agreeing}) == 1:
            stated[name] = replace(field, shape=(-1, *agreeing[0][1:]))
    return {name: stated[name] for name in schema if name in stated}
