"""Ops on tokens and other lists."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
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
from feedline_server.types.text import Json, PaddedTexts, Text
from feedline_server.types.tokens import (
    Labels,
    PerToken,
    Tokens,
    conventions_of,
    faults_of_cut,
    followers_of,
    tokenized,
)


class Tokenize(ColumnOp[pb.Tokenize]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        op = self.arguments
        named = {"field": op.field} | ({"pair": op.pair} if op.pair else {})
        for argument, name in named.items():
            field = schema.get(name)
            if field is None or not holds_bytes(field) or isinstance(field.type, Tokens):
                remedy = f"pass another {argument}="
                if field is not None and isinstance(field.type, PaddedTexts):
                    remedy = 'declare it as "list[text]"'
                raise SpecError(
                    f"Tokenize needs {name!r} to be text, among {listed(schema)}; {remedy}"
                )
        for output in self.outputs:
            if output in schema and output != op.field:
                raise SpecError(
                    f"Tokenize would replace the field {output!r}; pass another output="
                )
        self._is_file = {name: is_file(schema[name]) for name in named.values()}
        self._is_bare = op.HasField("special_tokens") and not op.special_tokens
        return list(named.values())

    @property
    def outputs(self) -> tuple[str, ...]:
        output = self.arguments.output
        types = f"{'token' if output == 'tokens' else output}_type_ids"
        return (output, types) if self.arguments.pair else (output,)

    def open(self, storage: Storage) -> str:
        self.tokenizer = opened(storage, self.arguments.tokenizer)
        self.tokenizer.check_eos(self.arguments.eos)
        self.vocabulary = self.tokenizer.vocabulary
        op, conventions = self.arguments, self.tokenizer.conventions
        conventions = conventions._replace(opening=(), closing=()) if self._is_bare else conventions
        if op.HasField("eos") and op.eos not in conventions.closing[-1:]:
            conventions = conventions._replace(closing=(*conventions.closing, op.eos))
        if op.HasField("eos") and op.eos == 0 and conventions.pad is None:
            conventions = conventions._replace(pad=0)  # It is no text's token, so it can pad.
        self._conventions, least = conventions, len(conventions.opening) + len(conventions.closing)
        if op.pair:
            self._layout = [
                ([], types[:1] or [0])
                if number % 2
                else ([], [])
                if self._is_bare
                else (ids, types)
                for number, (ids, types) in enumerate(self.tokenizer.pair_layout)
            ]
            (ids, types), last = self._layout[-1], self._layout[-2][1]
            if op.HasField("eos") and op.eos not in ids[-1:]:
                self._layout[-1] = [*ids, op.eos], [*types, *last]
            least = sum(len(ids) for ids, _ in self._layout)
        if op.HasField("max_length") and op.max_length < least:
            raise SpecError(
                f"max_length={op.max_length} has no room for the {least} special tokens of "
                f"{op.output!r}; pass a greater one"
            )
        return self.tokenizer.digest

    def fields_after(self, schema: Schema) -> list[Field]:
        tokens, *types = (field_of(n, np.int64, (-1,), is_declared=True) for n in self.outputs)
        of_types = PerToken(Conventions((), (), False, 0), of=tokens.name)
        return [
            tokenized(tokens, self._conventions),
            *(replace(f, type=of_types, fill=0) for f in types),
        ]

    def lengths_after(self, lengths: Array) -> Array:
        """`lengths` leaves out an eos that a text ends in already."""
        return lengths + self.arguments.HasField("eos")

    def convert(self, batch: BatchView, draws: Draws) -> None:
        op, is_bare = self.arguments, self._is_bare or bool(self.arguments.pair)
        tokens, *others = (
            self.tokenizer.encode_all(texts, batch.failures, batch.context.run, is_bare)
            for name in self.fields
            for column in [as_ragged(batch.columns[name])]
            for texts in [texts_in(column, name, batch.failures, self._is_file[name])]
        )
        if others:
            batch.columns |= dict(zip(self.outputs, self._paired(tokens, others[0]), strict=True))
            return
        tokens = with_eos(tokens, op.eos) if op.HasField("eos") else tokens
        if op.HasField("max_length"):
            (tokens,) = truncated([tokens], op.max_length, self._conventions)
        batch.columns[op.output] = tokens

    def _paired(self, one: Ragged, other: Ragged) -> list[Ragged]:
        """The tokens, and their type ids."""
        texts, specials = [one, other], sum(len(ids) for ids, _ in self._layout)
        if self.arguments.HasField("max_length"):
            room, (first, second) = (
                self.arguments.max_length - specials,
                (t.shapes[:, 0] for t in texts),
            )
            # As in Transformers, the longer text gets the odd token, or the second of equal ones.
            first = np.minimum(first, np.maximum(room - second, (room + (first > second)) // 2))
            bare = self._conventions._replace(opening=(), closing=())
            texts = truncated([one], first, bare) + truncated([other], room - first, bare)
        counts = np.column_stack(
            [
                texts[number // 2].shapes[:, 0] if number % 2 else np.full(len(one), len(ids))
                for number, (ids, _) in enumerate(self._layout)
            ]
        )
        starts = offsets_of(counts.ravel())[:-1].reshape(counts.shape)
        tokens, types = np.empty((2, counts.sum()), np.int64)
        for number, (ids, own) in enumerate(self._layout):
            places = indices_in_runs(starts[:, number], counts[:, number])
            tokens[places] = texts[number // 2].values if number % 2 else np.tile(ids, len(one))
            types[places] = own[0] if number % 2 else np.tile(own, len(one))
        return [Ragged(each, counts.sum(axis=1, keepdims=True)) for each in (tokens, types)]


def truncated(columns: list[Ragged], length: int | Array, conventions: Conventions) -> list[Ragged]:
    """The first column is tokens, and the others have a value for each of those."""
    tokens, (opening, closing, cuts_left, _) = columns[0], conventions
    if ((lengths := tokens.shapes[:, 0]) <= length).all():
        return columns
    # Each row keeps a head, and as much of its tail as then fits.
    if cuts_left:
        heads = len(opening) * holds(tokens, np.zeros_like(lengths), opening)
    else:
        heads = length - len(closing) * holds(tokens, lengths - len(closing), closing)
    places = np.arange(len(tokens.values)) - np.repeat(tokens.offsets[:-1] + heads, lengths)
    is_kept = (places < 0) | (places >= np.repeat(lengths - length, lengths))
    return [Ragged(each.values[is_kept], np.minimum(lengths, length)[:, None]) for each in columns]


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
        self._followers = followers_of(name, schema)
        return [name, *(each.name for each in self._followers)]

    def fields_after(self, schema: Schema) -> list[Field]:
        return [_resized(schema[self.arguments.field])]

    def lengths_after(self, lengths: Array) -> Array:
        return np.minimum(lengths, self.arguments.length)

    def convert(self, batch: BatchView, draws: Draws) -> None:
        whole, *others = columns = [as_ragged(batch.columns[name]) for name in self.fields]
        if any((each.shapes != whole.shapes).any() for each in others):
            raise SpecError(
                f"{self.fields[1]!r} no longer has a value for each of the {self.fields[0]!r}; "
                f"Truncate only {self.fields[0]!r}, which cuts both"
            )
        tokens, *others = columns = truncated(columns, self.arguments.length, self._conventions)
        batch.columns |= dict(zip(self.fields, columns, strict=True))
        for field, column in zip(self._followers, others, strict=True):
            if isinstance(field.type, Labels):
                batch.failures |= faults_of_cut(whole, tokens, column, field.type) | batch.failures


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
        self._fills = {op.field: self._fill}
        self._fills |= {each.name: each.fill or 0 for each in followers_of(op.field, schema)}
        return list(self._fills)

    def fields_after(self, schema: Schema) -> list[Field]:
        op, fields = self.arguments, []
        for name, fill in self._fills.items():
            padded = replace(_resized(schema[name]), shape=(op.length or -1,), fill=fill)
            padded = replace(padded, is_declared=isinstance(padded.type, Audio))
            if conventions := conventions_of(padded):
                own = conventions._replace(pad=int(fill))
                padded = padded.with_type(conventions=own, is_padded=True)
            fields.append(padded)
        return [*fields, *[field_of(op.lengths, np.int64, (), Plain(), fill=0)] * bool(op.lengths)]

    def lengths_after(self, lengths: Array) -> Array:
        op = self.arguments
        return np.full_like(lengths, op.length) if op.length else lengths + -lengths % op.multiple

    def convert(self, batch: BatchView, draws: Draws) -> None:
        if self.arguments.lengths:
            lengths = as_ragged(batch.columns[self.arguments.field]).shapes[:, 0]
            batch.columns[self.arguments.lengths] = lengths
        for name, fill in self._fills.items():
            batch.columns[name] = self._padded(batch, as_ragged(batch.columns[name]), fill)

    def _padded(self, batch: BatchView, column: Ragged, fill: float) -> Array | Ragged:
        op, lengths = self.arguments, column.shapes[:, 0]
        padded = self.lengths_after(lengths)
        is_long = lengths > padded
        for row in np.flatnonzero(is_long).tolist():
            reason = f"its {op.field} are {lengths[row]}, too many for PadTo({op.length})"
            batch.failures.setdefault(row, f"{reason}; put Truncate({op.length}) before it")
        check_size(int(padded.sum()) * column.values.itemsize)
        values = np.full(padded.sum(), fill, column.values.dtype)
        shifts = offsets_of(padded)[:-1] - column.offsets[:-1]
        places, is_kept = (
            np.arange(len(column.values)) + np.repeat(shifts, lengths),
            np.repeat(~is_long, lengths),
        )
        values[places[is_kept]] = column.values[is_kept]
        return values.reshape(-1, op.length) if op.length else Ragged(values, padded[:, None])


def _resized(field: Field) -> Field:
    """Cut or padded bytes may no longer be text, nor a sound last as long as it was cropped to."""
    if isinstance(field.type, Text | Json):
        return replace(field, type=Plain())
    return field.with_type(seconds=0.0) if isinstance(field.type, Audio) else field
