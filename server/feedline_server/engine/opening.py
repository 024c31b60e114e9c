"""Opens any source, with the sources that it is made of."""

from __future__ import annotations

import copy
import dataclasses
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import feedline_server.engine.filtering
import feedline_server.engine.online
import feedline_server.engine.prepare
import feedline_server.engine.stream
import feedline_server.usercode.dataset  # noqa: F401
from feedline.fields import Array
from feedline.spec.declarations import kind_of
from feedline.spec.parts import code_in, declarations_of, overlaid, parts_of, replace_urls, urls_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.codecs.arrays import hollow
from feedline_server.digest import digest
from feedline_server.engine.lists import as_listed
from feedline_server.engine.source_fields import source_schema
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OPENERS,
    FileChoice,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    Unit,
    readers_in,
    seekable_field,
)
from feedline_server.sources.compose.joined import SOURCE
from feedline_server.sources.compose.subsets import Wrapper
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage, as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.types.base import (
    Field,
    List,
    Schema,
    Untyped,
    field_of,
    for_items,
    items_of,
    of_type,
)
from feedline_server.types.classes import Class, classes_of
from feedline_server.types.json_arrays import adapted
from feedline_server.usercode.runner import Runner


def open_reader(
    source: pb.Source,
    storage: Storage,
    runner: Runner | None = None,
    context: Context | None = None,
    attached: Mapping[str, Array] | None = None,
    open_files: Callable[[pb.Source], Reader] | None = None,
    choice: FileChoice | None = None,
) -> Reader:
    """A source that runs users' code needs the runner, and does that within the context.

    `attached` has the long lists of ids, by digest. `open_files` opens the parts that run no code.
    """
    opener = _Opener(storage, runner, context or Context(), attached or {}, open_files)
    opener.choice = choice or opener.choice
    with as_data_errors(), storage.objects.remembering():
        return opener.open(source)


def runs_code(source: pb.Source) -> bool:
    return bool(code_in(pb.Pipeline(source=source)))


def pin_urls(pipeline: pb.Pipeline, storage: Storage) -> dict[str, str]:
    """Has its URLs name for good what they name now. Gives those that it has changed."""
    urls = list(dict.fromkeys(urls_in(pipeline)))
    own = storage.for_source(Activity()).objects if urls else storage.objects
    with as_data_errors(), own.remembering():
        pins = {url: pinned for url in urls if (pinned := own.pinned(url)) != url}
    replace_urls(pipeline, pins)
    return pins


@dataclass
class _Opener:
    storage: Storage
    runner: Runner | None
    context: Context
    attached: Mapping[str, Array]
    open_files: Callable[[pb.Source], Reader] | None
    token: str = dataclasses.field(default_factory=partial(secrets.token_hex, 8))
    choice: FileChoice = dataclasses.field(default_factory=FileChoice)
    # A source that is named twice is opened once.
    _opened: dict[bytes, Reader] = dataclasses.field(default_factory=dict)

    def open(self, source: pb.Source) -> Reader:
        if (key := source.SerializeToString(deterministic=True)) not in self._opened:
            is_elsewhere = self.open_files is not None and not runs_code(source)
            opener = self.open_files if self.open_files and is_elsewhere else self._open_afresh
            self._opened[key] = opener(source)
        return self._opened[key]

    def _open_afresh(self, source: pb.Source) -> Reader:
        member, declared = member_of(source), declarations_of(source)
        if isinstance(member, pb.Mix):
            declared = [each for each in declared if each.field != SOURCE]
        given = self.storage, self.runner, self.context, self.attached, self.token
        opening = OpenContext(
            *given, declared, self._part, source.layout, source.is_scanned, self.choice
        )
        reader = OPENERS[type(member)](member, opening)
        info, seeks = reader.info, None if readers_in(reader) else reader.info.seeks
        if not (seeks or readers_in(reader)) and seekable_field(reader):
            place = member.ListFields()[0][1]  # The first argument of such a source is its path.
            seeks = SeekIndex(place, info.fingerprint, info.stamp, info.size)
        arguments = digest(source.SerializeToString(deterministic=True))
        traffic = tuple(dict.fromkeys([*info.placement.traffic, self.storage.objects.traffic]))
        placement = replace(info.placement, traffic=traffic if info.placement.is_remote else ())
        reader.info = replace(
            info, arguments=arguments, seeks=seeks, placement=placement, storage=self.storage
        )
        return reader

    def _part(self, part: pb.Source, inherited: list[pb.Declaration]) -> Reader:
        """A part is opened as the whole declares it, and gives its classes as numbers.

        Its own `classes` name those numbers first, and then the whole's number them again.
        """
        own = {each.field: each for each in part.declared}
        later = own | {each.field: overlaid(own.get(each.field), each) for each in inherited}
        first = {
            name: overlaid(each, own[name])
            if name in own and kind_of(own[name]) == kind_of(each)
            else each
            for name, each in later.items()
        }
        reader = self.open(source := _declared_as(part, first))
        if not parts_of(part):
            reader = numbered(reader, source, self.context)
        return (
            reader if first == later else numbered(reader, _declared_as(part, later), self.context)
        )


def _declared_as(source: pb.Source, declared: Mapping[str, pb.Declaration]) -> pb.Source:
    twin = copy.deepcopy(source)
    twin.ClearField("declared")
    twin.declared.extend(declared.values())
    return twin


def numbered(reader: Reader, source: pb.Source, context: Context) -> Reader:
    names = [each.field for each in declarations_of(source) if each.kind == pb.KIND_CLASS]
    if not reader.info.schema.keys() & names:
        return reader
    schema = source_schema(source, reader, context, only_known=True)
    return _Numbered(reader, {name: schema[name] for name in of_type(items_of(schema), Class)})


class _Numbered(Wrapper):
    def __init__(self, part: Reader, fields: Schema) -> None:
        self._fields, info = fields, part.info
        named = {name: info.classes_of(name) for name in info.schema}
        super().__init__(
            part,
            schema=info.schema | {name: _as_numbers(field) for name, field in fields.items()},
            classes=next(filter(None, map(classes_of, fields.values())), info.classes),
            classes_by_field=named | {name: classes_of(field) for name, field in fields.items()},
        )

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        samples = super().read(records, options)
        for name in filter(options.wants, self._fields):
            field, column, failures = self._fields[name], samples.columns[name], samples.failures
            column = as_listed(field, column, failures) if isinstance(field.type, List) else column
            samples.columns[name] = for_items(column, failures, partial(adapted, field.item))
        return samples

    def units(self, fields: Collection[str]) -> list[Unit]:
        own = [field for name, field in self._fields.items() if name in fields]
        work = digest(repr(own).encode())
        return [each.with_work(work) if own else each for each in super().units(fields)]

    def examples(self) -> list[Mapping[str, Any]]:
        return [
            {
                name: _example_of(field, each) if (field := self._fields.get(name)) else each
                for name, each in example.items()
            }
            for example in super().examples()
        ]


def _as_numbers(field: Field) -> Field:
    stored = List(Untyped()) if isinstance(field.type, List) else Untyped()
    return field_of(field.name, field.dtype, field.shape, stored)


def _example_of(field: Field, values: Any) -> Array | list[Array]:
    if isinstance(field.type, List):
        return [hollow(np.maximum(field.shape, 0).astype(int).tolist(), np.int64)]
    return hollow(values.shape[: len(field.shape)], np.int64)
