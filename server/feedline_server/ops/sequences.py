"""Ops on tokens and other lists."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.codecs.tokenizer import (
    Conventions,
    holds,
    opened,
    texts_in,
    with_eos,
)
from feedline_server.draws import Draws
from feedline_server.ops.base import ColumnOp, Objections
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.types.audio import Audio
from feedline_server.types.base import (
    BatchView,
    Field,
    Plain,
    Schema,
    Sparse,
    as_ragged,
    field_of,
    holds_bytes,
    is_file,
    listed,
)
from feedline_server.types.text import Json, Text
from feedline_server.types.tokens import Tokens, conventions_of, tokenized


class Tokenize(ColumnOp[pb.Tokenize]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        name, output = self.arguments.field, self.arguments.output
        if (
            name not in schema
            or not holds_bytes(schema[name])
            or isinstance(schema[name].type, Tokens)
        ):
            raise SpecError(
                f"Tokenize needs {name!r} to be text, among {listed(schema)}; pass another field="
            )
        if output in schema and output != name:
            raise SpecError(f"Tokenize would replace the field {output!r}; pass another output=")
        self._is_file = is_file(schema[name])
        return [name]

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.arguments.output,)

    def open(self, storage: Storage) -> str:
        self.tokenizer = opened(storage, self.arguments.tokenizer)
        self.tokenizer.check_eos(self.arguments.eos)
        self.vocabulary = self.tokenizer.vocabulary
        return self.tokenizer.digest

    def fields_after(self, schema: Schema) -> list[Field]:
        op, conventions = self.arguments, self.tokenizer.conventions
        if op.HasField("eos") and op.eos not in conventions.closing[-1:]:
            conventions = conventions._replace(closing=(*conventions.closing, op.eos))
        if op.HasField("eos") and op.eos == 0 and conventions.pad is None:
            conventions = conventions._replace(pad=0)  # It is no text's token, so it can pad.
        made = field_of(op.output, np.int64, (-1,), is_declared=True)
        return [tokenized(made, conventions)]

    def lengths_after(self, lengths: Array) -> Array:
        """`lengths` leaves out an eos that a text ends in already."""
        return lengths + self.arguments.HasField("eos")

    def convert(self, batch: BatchView, draws: Draws) -> None:
        op = self.arguments
        texts = texts_in(
            as_ragged(batch.columns[op.field]), op.field, batch.failures, self._is_file
        )
        tokens = self.tokenizer.encode_all(texts, batch.failures, batch.context.run)
        batch.columns[op.output] = with_eos(tokens, op.eos) if op.HasField("eos") else tokens


class Truncate(ColumnOp[pb.Truncate]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        name = self.arguments.field
        if name not in schema or schema[name].shape != (-1,) or schema[name].follows:
            raise SpecError(
                f"Truncate needs {name!r} to be a ragged list, among {listed(schema)}; "
                "pass another field="
            )
        if isinstance(schema[name].type, Text | Json) and schema[name].is_declared:
            raise SpecError(f"Truncate would cut the text {name!r} inside a character")
        field, length = schema[name], self.arguments.length
        self._conventions = Conventions((), (), False, None)
        if conventions := conventions_of(field):
            self._conventions = opening, closing, cuts_left, _ = conventions
            if length < (least := len(opening) + len(closing)):
                raise SpecError(
                    f"Truncate({length}) has no room for the {least} special tokens of {name!r}; "
                    "pass a greater length"
                )
            if field.type_as(Tokens).is_padded and (closing or cuts_left):
                refuse(SpecError(f"Truncate would cut {name!r} wrongly; put it before PadTo"))
        return [name]

    def fields_after(self, schema: Schema) -> list[Field]:
        return [_resized(schema[self.arguments.field])]

    def lengths_after(self, lengths: Array) -> Array:
        return np.minimum(lengths, self.arguments.length)

    def convert(self, batch: BatchView, draws: Draws) -> None:
        column, length = batch.columns[self.arguments.field], self.arguments.length
        lengths, (opening, closing, cuts_left, _) = column.shapes[:, 0], self._conventions
        # Each row keeps a head, and as much of its tail as then fits.
        if cuts_left:
            heads = len(opening) * holds(column, np.zeros_like(lengths), opening)
        else:
            heads = length - len(closing) * holds(column, lengths - len(closing), closing)
        places = np.arange(len(column.values)) - np.repeat(column.offsets[:-1] + heads, lengths)
        is_kept = (places < 0) | (places >= np.repeat(lengths - length, lengths))
        cut = Ragged(column.values[is_kept], self.lengths_after(column.shapes))
        batch.columns[self.arguments.field] = cut


class PadTo(ColumnOp[pb.PadTo]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        op, field = self.arguments, schema.get(self.arguments.field)
        if (
            field is None
            or len(field.shape) != 1
            or field.follows
            or isinstance(field.type, Sparse)
        ):
            raise SpecError(
                f"PadTo needs {op.field!r} to be a list, among {listed(schema)}; "
                "pass another field="
            )
        if op.lengths in schema:
            raise SpecError(f"PadTo would replace the field {op.lengths!r}; pass another lengths=")
        if op.multiple and op.lengths == f"{op.field}_lengths":
            raise SpecError(
                f"a Loader that pads would replace {op.lengths!r}; pass another lengths="
            )
        lacks_pad = (conventions := conventions_of(field)) and conventions.pad is None
        if lacks_pad and not (op.HasField("fill") or op.lengths):
            refuse(
                SpecError(
                    f"the tokenizer of {op.field!r} has no pad token, so PadTo's padding could not "
                    "be told from text; pass fill=, such as the id of its end token, or lengths="
                )
            )
        self._fill = op.fill if op.HasField("fill") else field.fill or 0
        with np.errstate(invalid="ignore"):
            if field.dtype.kind != "f" and np.array(self._fill).astype(field.dtype) != self._fill:
                raise SpecError(f"PadTo cannot fill {field} with {self._fill}")
        return [op.field]

    def fields_after(self, schema: Schema) -> list[Field]:
        op, field = self.arguments, schema[self.arguments.field]
        padded = replace(_resized(field), shape=(op.length or -1,), fill=self._fill)
        padded = replace(padded, is_declared=isinstance(field.type, Audio))
        if conventions := conventions_of(padded):
            padded = replace(padded, type=Tokens(conventions._replace(pad=int(self._fill)), True))
        return [padded, *[field_of(op.lengths, np.int64, (), Plain(), fill=0)] * bool(op.lengths)]

    def lengths_after(self, lengths: Array) -> Array:
        op = self.arguments
        return np.full_like(lengths, op.length) if op.length else lengths + -lengths % op.multiple

    def convert(self, batch: BatchView, draws: Draws) -> None:
        op, column = self.arguments, as_ragged(batch.columns[self.arguments.field])
        lengths = column.shapes[:, 0]
        padded = self.lengths_after(lengths)
        is_long = lengths > padded
        for row in np.flatnonzero(is_long).tolist():
            reason = f"its {op.field} are {lengths[row]}, too many for PadTo({op.length})"
            batch.failures.setdefault(row, f"{reason}; put Truncate({op.length}) before it")
        check_size(int(padded.sum()) * column.values.itemsize)
        values = np.full(padded.sum(), self._fill, column.values.dtype)
        shifts = offsets_of(padded)[:-1] - column.offsets[:-1]
        places, is_kept = (
            np.arange(len(column.values)) + np.repeat(shifts, lengths),
            np.repeat(~is_long, lengths),
        )
        values[places[is_kept]] = column.values[is_kept]
        batch.columns[op.field] = (
            values.reshape(-1, op.length) if op.length else Ragged(values, padded[:, None])
        )
        if op.lengths:
            batch.columns[op.lengths] = lengths


def _resized(field: Field) -> Field:
    """Cut or padded bytes may no longer be text, nor a sound last as long as it was cropped to."""
    if isinstance(field.type, Text | Json):
        return replace(field, type=Plain())
    return field.with_type(seconds=0.0) if isinstance(field.type, Audio) else field
