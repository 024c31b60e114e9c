"""`source.prepare`: a source whose samples have been through ops, once for all hosts and epochs.

A piece has only the fields that the ops make. The others are read from where they are.
"""

from __future__ import annotations

import copy
import enum
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, learnt_counts, offsets_of
from feedline.spec.declarations import kind_of
from feedline.spec.parts import declarations_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.layout import Listed
from feedline_server.codecs.chat.columns import COLUMNS, IMAGES
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.digest import digest
from feedline_server.engine.batch import BatchState, Tools
from feedline_server.engine.compile import Partial, compile_fields, is_media
from feedline_server.engine.lists import without_rows
from feedline_server.engine.passes import Scan, each_unit
from feedline_server.engine.source_fields import source_schema
from feedline_server.engine.stages import CallMap, Convert
from feedline_server.jit.hashing import keys_of
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.ops.chat import Chat
from feedline_server.ops.sequences import Tokenize
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    Unit,
    examples_of,
    hold,
    opens,
    read_with_marks,
    units_in,
)
from feedline_server.sources.compose.subsets import Wrapper
from feedline_server.sources.formats.tables.stored import LIST, NESTED, StoredColumn, items_of_rows
from feedline_server.storage.arrays import Mapped, arrays_of
from feedline_server.storage.index import Index
from feedline_server.system.context import Context, indexing_threads
from feedline_server.system.refusing import Unsuited
from feedline_server.types.base import (
    Field,
    List,
    Schema,
    as_ragged,
    collated,
    is_costly,
)
from feedline_server.types.classes import classes_of
from feedline_server.types.image import Image
from feedline_server.types.tokens import Labels, conventions_of, followers_of
from feedline_server.usercode.policy import MAP, Call, Policy
from feedline_server.usercode.runner import Outcome, Runner

# Of the different reasons that one piece keeps for its bad samples.
_MOST_REASONS = 1000
_OTHER_REASON = "it is one of many that could not be prepared; `feedline check` gives the reasons"
_NOT_PREPARED = "it is in no subset that was prepared"
# Of the samples that a user's function is given together.
_MAPPED_AT_ONCE = 4096
# The arrays that have a row for each sample.
_SUMMARIES = ("lasts", "hashes", "learnt")


class Keeps(enum.Enum):
    VALUES = "prepared"
    # And a hash of each sample's tokens, for the fingerprint of Packed.
    TOKENS = "tokens"
    LENGTHS = "lengths"


def tools_for(opening: OpenContext, calls: Sequence[Call] = ()) -> Tools:
    """`calls` are the user's functions that a pass will run."""
    runner = opening.runner.watching(calls, opening.context) if calls else opening.runner
    return Tools(CpuBackend(), Sandbox(), runner, opening.storage)


@opens(pb.Prepare)
def open_prepare(source: pb.Prepare, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    looked_at = opening.part_as_written(source.source, part)
    schema = source_schema(source.source, looked_at, opening.context)
    read, changed = _fields_of(source.ops, schema)
    tools = tools_for(opening, calls_in(source.ops))
    if tools.runner is None:  # It belongs to no job, but a template needs processes too.
        tools = replace(tools, runner=Runner(Policy(), indexing_threads()))
    reader = Prepared(looked_at, schema, read, changed, source.ops, tools, opening.context, part)
    if opening.runner is None:
        tools.runner.rest()
    declared = declarations_of(source.source)
    applied = {(each.field, kind_of(each)) for each in declared if each.field in reader.changed}
    reader.info = replace(reader.info, applied=reader.info.applied | applied)
    return reader


def calls_in(ops: Sequence[pb.Op]) -> list[Call]:
    maps = [op.map for op in ops if op.HasField("map")]
    return [Call(each.function, each.arguments, role=MAP, pickle=each.pickle) for each in maps]


def counted(
    reader: Reader,
    schema: Schema,
    ops: Sequence[pb.Op],
    tools: Tools,
    context: Context,
    also: Collection[str] = (),
) -> Prepared:
    """It keeps only the lengths, and the counts of learnt tokens, of `also` and the ops' fields."""
    read, changed = _fields_of(ops, schema) if ops else ([], [])
    read, changed = ([*dict.fromkeys([*each, *also])] for each in (read, changed))
    return Prepared(reader, schema, read, changed, ops, tools, context, keeps=Keeps.LENGTHS)


def _fields_of(ops: Sequence[pb.Op], schema: Schema) -> tuple[list[str], list[str]]:
    """Of the source's fields, those that the ops read, and those that they replace or drop."""
    read, changed = set[str](), set[str]()
    for op in ops:
        if op.HasField("map"):
            changed.update(op.map.fields.names if op.map.HasField("fields") else schema)
        elif op.HasField("tokenize"):
            read.update([op.tokenize.field, op.tokenize.pair])
            changed.add(op.tokenize.output)
        elif op.HasField("chat"):
            changed.update(COLUMNS)
            read.update(IMAGES)
        else:
            for name in op.truncate.field, op.pad_to.field, op.pad_to.lengths:
                changed.update([name, *(each.name for each in followers_of(name, schema))])
    if not (names := [name for name in schema if name in read | changed]):
        names = list(schema)  # So that the op's error lists them.
    return names, [name for name in schema if name in changed]


class Prepared(Wrapper):
    """The ops are given the fields of `source` that are `read`, whose types `schema` has.

    It keeps those that are new or `changed`. The rest come from `part`, or else from `source`.
    """

    def __init__(
        self,
        source: Reader,
        schema: Schema,
        read: Collection[str],
        changed: Collection[str],
        ops: Sequence[pb.Op],
        tools: Tools,
        context: Context,
        part: Reader | None = None,
        keeps: Keeps = Keeps.VALUES,
    ) -> None:
        super().__init__(part or source)
        has_code = any(op.HasField("map") for op in ops)
        try:
            program = compile_fields(schema, read, ops, source, tools, context)
        except BaseException:
            if has_code:
                tools.runner.close()
            raise
        media = tuple(n for n, f in program.schema.items() if n in read and is_media(f))
        self.changed = changed = [name for name in changed if name not in media]
        stages = [
            _LeavingMedia(**vars(stage), media=media) if isinstance(stage, CallMap) else stage
            for stage in program.stages
        ]
        self._made = {n: f for n, f in program.schema.items() if n not in read or n in changed}
        self._keeps, self._read = keeps, list(program.read)
        self._tokenizers = [
            stage.op.tokenizer
            for stage in program.stages
            if isinstance(stage, Convert) and isinstance(stage.op, Tokenize | Chat)
        ]
        self._dtypes = {name: self._stored_type(field, ops) for name, field in self._made.items()}
        self._scan = Scan(source, stages, self._read, tools, context, is_costly(program.read))
        self._most = _MAPPED_AT_ONCE if has_code else 1 << 16
        described = digest(*map(_without_paths, ops), *program.digests)
        self._work = digest(repr([described, program.read, self._made]).encode())
        self._work += tools.runner.digest if has_code else ""
        doing = "tokenizing documents" if self._tokenizers else "preparing samples"
        first = source.name(int(source.info.ids.records_at(np.zeros(1, np.int64), 0)[0]))
        try:
            _check_storable(self._made)
            self._done = done = each_unit(
                *(source, self._read, keeps.value, self._work, self._build, tools.storage),
                f"{doing}, from {first}",
                is_exact=has_code,
            )
        finally:
            self._scan.finish()
        self._open_pieces(tools)
        # What code gives may change while the code's name stays.
        contents = [piece.header.digest for piece in filter(None, done.pieces)] if has_code else []
        self._describe(program, changed, contents or [described])

    @property
    def change(self) -> str:
        """As a Tokenizer's."""
        return max(str(piece.values["change"]) for piece in filter(None, self._done.pieces))

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        rest = self._of_the_part(options)
        samples = Samples({})
        # It raises if the files have changed, even with no field to read.
        if rest.only or not self.part.info.runs_code:
            samples = read_with_marks(self.part, records, rest)
        units, rows = self._done.places(records)
        for name in filter(options.wants, self._made):
            samples.columns[name] = self._column(name, units, rows, options.spans)
        columns = {n: samples.columns[n] for n in self.info.schema if options.wants(n)}
        return Samples(columns, samples.failures | self.faults(records), samples.code_seconds)

    def hold(self, records: Array, options: ReadOptions) -> object:
        units, rows = self._done.places(records)
        rest, held = self._of_the_part(options), []
        for name in filter(options.wants, self._made):
            own = items_of_rows(self._lists[name], units, rows) if name in self._lists else None
            held.append(self._columns[name].hold(*(own or (units, rows))[:2], options.spans))
        return held, rest.only and hold(self.part, records, rest)

    def faults(self, records: Array) -> dict[int, str]:
        """By their places among these."""
        units, rows = self._done.places(records)
        places = np.flatnonzero(self._has_faults[units])
        codes = self._faults.take(units[places], rows[places]) if len(places) else places
        found = dict.fromkeys(np.flatnonzero(~self._has_piece[units]).tolist(), _NOT_PREPARED)
        for place, code in zip(places[codes > 0].tolist(), codes[codes > 0].tolist(), strict=True):
            piece = self._done.pieces[units[place]]
            assert piece is not None
            reason, is_unsuited = piece.values["reasons"][code - 1]
            found[place] = Unsuited(reason) if is_unsuited else reason
        return found

    def lengths(self, name: str, records: Array) -> Array:
        if name not in self._made:
            return super().lengths(name, records)
        return self._columns[name].lengths(*self._done.places(records))

    def last_tokens(self, name: str, records: Array) -> Array:
        if name not in self._made:
            return super().last_tokens(name, records)
        return self._arrays[f"lasts {name}"].take(*self._done.places(records))

    def learnt(self, name: str, records: Array) -> Array:
        """How many tokens each has to learn, by a field of labels that it has made."""
        return self._arrays[f"learnt {name}"].take(*self._done.places(records))

    def checksum(self, name: str, records: Array) -> int:
        """Of these samples' tokens. Fingerprints hold it, so it must never change."""
        hashes = self._arrays[f"hashes {name}"].take(*self._done.places(records))
        hashes[:, 0] ^= records.astype(np.uint64)
        return int(hashes.sum(dtype=np.uint64))

    def examples(self) -> Sequence[Mapping[str, Any]]:
        kept = self.info.schema.keys() - self._made.keys()
        if not kept or self._lists:
            return []
        return [{n: each[n] for n in each if n in kept} for each in examples_of(self.part)]

    def units(self, fields: Collection[str]) -> list[Unit]:
        made = sorted(name for name in fields if name in self._made)
        rest = [name for name in fields if name not in made]
        if not made:
            return units_in(self.part, rest)
        pieces = self._done.pieces
        own = [
            unit._replace(key=piece.header.name if piece and piece.is_kept else "").with_work(made)
            for unit, piece in zip(self._done.units, pieces, strict=True)
        ]
        if not rest:
            return own
        pairs = zip(own, units_in(self.part, rest), strict=True)
        return [unit.with_work(other.key) if other.key else other for unit, other in pairs]

    def _of_the_part(self, options: ReadOptions) -> ReadOptions:
        only = [name for name in self.info.schema if name not in self._made and options.wants(name)]
        return options._replace(only=only, spans=options.spans if only else None)

    def _stored_type(self, field: Field, ops: Sequence[pb.Op]) -> np.dtype[Any]:
        """A tokenizer's tokens take less room than the int64 that they are delivered as."""
        is_known = not any(op.HasField("map") or op.HasField("pad_to") for op in ops)
        kept = set(self._read).difference(op.tokenize.output for op in ops)
        if not (is_known and self._tokenizers and conventions_of(field.item)) or field.name in kept:
            return field.dtype
        is_narrow = max(each.largest for each in self._tokenizers) < 1 << 16
        return np.dtype(np.uint16 if is_narrow and not isinstance(field.type, Labels) else np.int32)

    def _open_pieces(self, tools: Tools) -> None:
        pieces, placement = self._done.pieces, self.info.placement
        is_small = not placement.prefers_blocks and placement.size <= limits.WHOLE_BYTES
        arrays = arrays_of(tools.storage, pieces, is_shuffled=is_small)
        keys = {key for piece in filter(None, pieces) for key in piece.header.arrays}
        self._arrays = {key: arrays[key] for key in keys if key.startswith(_SUMMARIES)}
        self._has_piece = np.array([piece is not None for piece in pieces])
        self._has_faults = np.array([bool(piece and piece.values["reasons"]) for piece in pieces])
        self._faults, self._is_mapped = arrays["faults"], isinstance(arrays, Mapped)
        self._is_remote = not self._is_mapped and any(each and each.is_remote for each in pieces)
        self._lists = {
            name: arrays[f"lists {name}"]
            for name, field in self._made.items()
            if isinstance(field.type, List)
        }
        self._columns = {
            name: StoredColumn(name, form, arrays, np.zeros(len(pieces), bool))
            for name, field in self._made.items()
            for dtype in [self._dtypes[name].name]
            for form in [(NESTED, dtype, field.shape) if _has_shapes(field) else (LIST, dtype, [])]
        }

    def _describe(self, program: Partial, changed: Collection[str], contents: list[str]) -> None:
        info, made = self.info, self._made
        schema = {
            name: made.get(name, field)
            for name, field in info.schema.items()
            if name in made or name not in changed
        }
        for name in schema.keys() & program.schema.keys() - made.keys():
            # Its files are as they were, so it is resized to fit its tokens when it is read.
            if isinstance(after := program.schema[name].item.type, Image) and after.is_on_white:
                field, own = program.read[name], Image(patches=after.patches, is_on_white=True)
                is_list = isinstance(field.type, List)
                schema[name] = field.with_type(item=own) if is_list else replace(field, type=own)
        named = {name: info.classes_of(name) for name in schema if name not in made}
        placement = replace(
            info.placement,
            reads_ahead=info.placement.reads_ahead or not self._is_mapped,
            is_remote=info.placement.is_remote or self._is_remote,
        )
        self.info = replace(
            info,
            schema=schema | made,
            fingerprint=digest(info.fingerprint.encode(), json.dumps(contents).encode()),
            classes_by_field=named | {name: classes_of(field) for name, field in made.items()},
            vocabulary=program.vocabulary or info.vocabulary,
            placement=placement,
            span_fields=info.span_fields.difference(changed).union(filter(self._has_spans, made)),
        )

    def _has_spans(self, name: str) -> bool:
        field = self._made[name]
        return len(field.shape) == 1 and name not in self._list_names

    @property
    def _list_names(self) -> list[str]:
        return [name for name, field in self._made.items() if isinstance(field.type, List)]

    def _column(self, name: str, units: Array, rows: Array, spans: Array | None) -> Any:
        field, counts = self._made[name], None
        if not (is_there := self._has_piece[units]).all():  # Any row will do for those.
            units, rows = np.where(is_there, units, self._has_piece.argmax()), rows * is_there
        if name in self._lists:
            units, rows, counts = items_of_rows(self._lists[name], units, rows)
        column: Any = self._columns[name].take(units, rows, spans)
        if spans is None:
            column = Ragged(column.values.astype(field.dtype, copy=False), column.shapes)
        if spans is None and not field.item.is_ragged:
            dense = np.zeros((len(rows), *field.shape), field.dtype)
            is_made = np.diff(column.offsets) > 0
            dense[is_made] = column.values.reshape(np.count_nonzero(is_made), *field.shape)
            column = dense
        return column if counts is None else Listed(column, counts)

    def _build(self, unit: Unit, records: Array) -> Index:
        def take(batch: BatchState) -> None:
            for name in self._made:
                for key, array in self._arrays_of(name, batch):
                    parts.setdefault(f"{key} {name}", []).append(array)
            for row, reason in sorted(batch.failures.items()):
                fault = str(reason), isinstance(reason, Unsuited)
                fault = fault if len(reasons) < _MOST_REASONS else (_OTHER_REASON, False)
                codes[batch.records[row] - unit.first] = reasons.setdefault(fault, len(reasons) + 1)

        parts: dict[str, list[Array]] = {}
        count, rows = unit.stop - unit.first, records - unit.first
        reasons = {(_NOT_PREPARED, False): 1} if len(rows) < count else {}
        codes = np.ones(count, np.uint16)
        codes[rows] = 0
        self._scan.batches(unit, records, take, most=self._most)
        index: Index = {}
        for key in list(parts):
            array, (kind, name) = np.concatenate(parts.pop(key)), key.split(" ", 1)
            if kind == "lists" or (kind != "values" and name not in self._list_names):
                spread = np.zeros((count, *array.shape[1:]), array.dtype)
                spread[rows], array = array, spread
            index[key] = offsets_of(array) if kind in ("lists", "offsets") else array
        change = max((each.change for each in self._tokenizers), default="")
        index |= {"faults": codes} if reasons else {}
        return self._scan.marked(index | {"reasons": list(reasons), "change": change})

    def _arrays_of(self, name: str, batch: BatchState) -> Iterator[tuple[str, Array]]:
        """Those under "lists" and "offsets" are still counts. A bad sample is left empty."""
        field, column, bad = self._made[name], batch.columns[name], list(batch.failures)
        if isinstance(column, Listed):
            column, bad = without_rows(column, batch.failures), []
            yield "lists", column.counts
            column = column.items
        whole: Any = collated(field.item, column)
        column = as_ragged(whole)
        is_sound = np.isin(np.arange(len(column)), bad, invert=True)
        sizes = np.diff(column.offsets)
        values = column.values[is_sound.repeat(sizes)] if bad else column.values
        yield "offsets", (sizes := sizes * is_sound)
        if _has_shapes(field):
            yield "shapes", column.shapes * is_sound[:, None]
        stored = values.astype(self._dtypes[name])
        yield "values", stored[:0] if self._keeps is Keeps.LENGTHS else stored
        if self._has_spans(name):
            ends = offsets_of(sizes)
            yield "lasts", np.append(stored, stored.dtype.type(0))[np.where(sizes, ends[1:], 0) - 1]
        if self._has_spans(name) and name.endswith("labels"):
            yield "learnt", learnt_counts(Ragged(values, sizes[:, None]))
        if self._keeps is Keeps.TOKENS and self._has_spans(name) and field.dtype.kind in "iu":
            wide = np.ascontiguousarray(values, np.int64)
            keys = keys_of(wide.ctypes.data + 8 * ends[:-1], 8 * sizes, np.zeros_like(sizes))
            yield "hashes", np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)


def _has_shapes(field: Field) -> bool:
    return field.item.is_ragged and len(field.shape) > 1


def _without_paths(op: pb.Op) -> bytes:
    """A tokenizer counts by its digest, so that a copy of it makes the same piece."""
    if op.HasField("tokenize"):
        (op := copy.deepcopy(op)).tokenize.ClearField("tokenizer")
    if op.HasField("chat"):
        for name in "tokenizer", "template", "template_file":
            (op := copy.deepcopy(op)).chat.ClearField(name)
    return op.SerializeToString(deterministic=True)


def _check_storable(made: Schema) -> None:
    for name, field in made.items():
        if is_media(field):
            raise _refusal_of_media(name)


def _refusal_of_media(name: str) -> SpecError:
    return SpecError(
        f"prepare keeps no media, which stay in their files, but its ops make or change {name!r}. "
        "Return it as it was given, or put that op in the pipeline's ops"
    )


@dataclass(frozen=True)
class _LeavingMedia(CallMap):
    """The `media` that it returns will be read from their files, so they must be as given."""

    media: tuple[str, ...] = ()

    def outcomes(self, batch: BatchState) -> list[Outcome]:
        outcomes = super().outcomes(batch)
        for row, outcome in enumerate(outcomes):
            if isinstance(outcome, str):
                continue
            for name in self.media:
                if name in outcome and not (
                    name in self.names and _is_same(batch.columns[name][row], outcome[name])
                ):
                    raise _refusal_of_media(name)
        return outcomes


def _is_same(given: Any, returned: Any) -> bool:
    if isinstance(given, list | Ragged):
        return len(given) == len(returned) and all(map(_is_same, given, returned))
    return given.dtype == np.asarray(returned).dtype and np.array_equal(given, returned, True)
