"""Works a run's past steps out again, from its pipeline and a checkpoint."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline import Origin, Pipeline
from feedline.errors import SpecError, StateError
from feedline.fields import Array, Ragged
from feedline.loader.cursor import Cursor, Opening, Schedule
from feedline.loader.history import History, Point, point_of
from feedline.spec.parts import chats_in, replace_urls, sources_in
from feedline.v1 import worker_pb2 as pb
from feedline.wire.urls import is_url, redacted
from feedline_server.codecs import tokenizer
from feedline_server.sources.base import Reader, ReadOptions
from feedline_server.sources.origins import origins_in, records_with
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import LocalPipeline
from feedline_server.types.text import Text

_REVISION = re.compile(r"^(hf://datasets/[^/]+/[^/@]+)@[^/]+")


class Row(NamedTuple):
    """One of a step's, among those of all the ranks."""

    # Of a Stream.
    part: str | None
    # None if the pipeline no longer has that part.
    origins: list[Origin] | None
    # One for each origin, if they were asked for.
    texts: list[str] | None = None


class Run:
    def __init__(self, pipeline: Pipeline, state: Mapping[str, Any]) -> None:
        self.last, opening = Cursor.saved_in(state), Opening.of(state)
        if "sampler" in state:
            raise StateError(
                "a sampler chose this run's samples, so only loader.origins knows them"
            )
        self.history, self._context = History.of(state, self.last), Context()
        replace_urls(message := pipeline.to_proto(), dict(opening.pins))
        if self.last.is_stream != message.source.HasField("stream"):
            raise StateError("only one of this state and this pipeline is of a Stream")
        opened = LocalPipeline(message.source, pipeline._attached, layout=opening.layout)
        self._compiled, self._message = opened.compile(message), message
        if self.last.is_stream:
            order = _message_of(self.last.current)
            self._planned = self._compiled.planned(order, self.history.bookmarks_text)
            if len(self.absent_parts) == len(self._planned.plan.parts):
                raise StateError("this pipeline has the data of none of this state's parts")
        elif state["fingerprint"] != opened.reader.info.fingerprint:
            raise StateError("this state is from other data than the pipeline has now")

    @property
    def absent_parts(self) -> list[str]:
        """Those that the run has had, and this pipeline does not have as they were."""
        parts = enumerate(self._planned.plan.parts if self.last.is_stream else ())
        return [part.name for place, part in parts if not self._planned.has(place)]

    def rows_of(self, point: Point, with_texts: bool, tokenizer_path: str | None) -> list[Row]:
        if self.last.is_stream and point[0]:
            raise SpecError("a Stream has no epochs; leave out --epoch")
        if point >= point_of(self.last):
            raise SpecError(
                f"this state was saved before {self.called(point_of(self.last))}, so it does not "
                "tell of that or any later step; pass a later one"
            )
        (epoch, step), context = point, self._context
        schedule = self._schedule_at(point)
        steps, order = schedule.steps, _message_of(schedule)
        if step >= steps.stop:
            raise SpecError(f"epoch {epoch} has the steps up to {steps.stop - 1}")
        bounds = steps.start_of(step), min(steps.start_of(step + 1), steps.size)
        positions, reader = np.arange(*bounds), self._compiled.reader
        with as_data_errors():
            if self.last.is_stream:
                planned = self._planned
                ids, places = planned.ids_in(positions, context)
                names: list[Any] = [planned.plan.parts[place].name for place in places]
                is_known = np.array(list(map(planned.has, places.tolist())), bool)
                reader, records = planned.reader, planned.records_at(ids[is_known], context)
            else:
                records = reader.info.ids.records_at(self._ids_at(order, epoch, positions), epoch)
                names, is_known = [None] * len(records), np.ones(len(records), bool)
            origins = iter(origins_in(reader, records, context))
            texts = self._texts(reader, records, tokenizer_path) if with_texts else iter(())
            return [
                Row(name, next(origins), next(texts, None)) if known else Row(name, None)
                for name, known in zip(names, is_known, strict=True)
            ]

    def steps_with(self, path: str, row: int) -> list[Point] | None:
        """None if the pipeline has no such document."""

        def is_path(own: str) -> bool:
            own = redacted(own) if is_url(own) else os.path.normpath(own)
            return own in spellings or _REVISION.sub(r"\1", own) in spellings

        local = () if is_url(path) else (os.path.abspath(path), os.path.realpath(path))
        spellings, context, last = {redacted(path), *local}, self._context, self.last
        with as_data_errors():
            if last.is_stream:
                positions = self._planned.positions_with(is_path, row, last.position, context)
                return None if positions is None else self._steps_at(0, lambda _: positions)
            reader = self._compiled.reader
            if not len(records := records_with(reader, is_path, row, context)):
                return None
            found, ids = [], reader.info.ids.ids_of(records, 0)
            for epoch in range(last.epoch + bool(last.position)):
                ids = reader.info.ids.ids_of(records, epoch) if reader.info.ids.varies else ids
                sampler = self._compiled.sampler
                positions_in = partial(sampler.positions_of, epoch=epoch, ids=ids, context=context)
                found += self._steps_at(epoch, positions_in)
            return found

    def called(self, point: Point) -> str:
        return f"step {point[1]}" + f" of epoch {point[0]}" * (not self.last.is_stream)

    def _steps_at(self, epoch: int, positions_in: Callable[[pb.Order], Array]) -> list[Point]:
        """`positions_in` takes an order. Each schedule of the epoch is asked for its own steps."""
        changes = [step for (own, step), _ in self.history.schedules if own == epoch and step]
        stop, found = self.last.step if epoch == self.last.epoch else 1 << 62, set[int]()
        for first, after in itertools.pairwise([0, *changes, stop]):
            if first < after:
                schedule = self._schedule_at((epoch, first))
                steps, positions = schedule.steps, positions_in(_message_of(schedule)).tolist()
                own = (steps.step_at(each) for each in positions if each >= steps.start_of(first))
                found.update(step for step in own if step < min(after, steps.stop))
        return [(epoch, step) for step in sorted(found)]

    def _schedule_at(self, point: Point) -> Schedule:
        order, steps = self.history.schedule_at(point, self.last)
        if point[1] < steps.first:
            raise StateError(
                f"the run had another batch size at {self.called(point)}, and was resumed by a "
                "version of Feedline that did not record which; pass a state from before that"
            )
        if (order.budget or order.bucket_rest) and not order.stream:
            message = _message_of(Schedule(order, steps))
            size = self._compiled.sampler.count(message, point[0], self._context)
            steps = replace(steps, size=size)
        return Schedule(order, steps)

    def _ids_at(self, order: pb.Order, epoch: int, positions: Array) -> Array:
        return self._compiled.sampler.ids_in(order, epoch, positions, self._context)

    def _texts(self, reader: Reader, records: Array, path: str | None) -> Iterator[list[str]]:
        """As they are stored or packed, before any op."""
        schema = self._compiled.program.source_schema
        texts = [name for name, field in schema.items() if isinstance(field.type, Text)]
        name = "tokens" if "tokens" in schema else "text" if "text" in schema else [*texts, ""][0]
        if not name:
            raise SpecError("this pipeline's source has no text or tokens to show")
        options = ReadOptions(np.zeros(len(records), np.uint64), self._context, [name, "segments"])
        columns = reader.read(records, options).columns
        if name != "tokens":
            column: Blobs | Ragged = columns[name]
            return ([bytes(column[n]).decode(errors="replace")] for n in range(len(records)))
        decode, segments = self._decoder(path), columns.get("segments")
        if segments is None or not reader.info.schema["tokens"].shape[0] > 0:
            return ([decode(row.tolist())] for row in columns[name])
        return (
            [decode(row[own == number].tolist()) for number in range(1, own.max() + 1)]
            for row, own in zip(columns[name], segments, strict=True)
        )

    def _decoder(self, path: str | None) -> Callable[[list[int]], str]:
        sources = list(sources_in(self._message.source))
        named = [each.packed.tokenizer or each.text_lines.tokenizer for each in sources]
        named += [op.tokenize.tokenizer for each in sources for op in each.prepare.ops]
        named += [chat.tokenizer for chat in chats_in(self._message.source)]
        if path := path or next(filter(None, named), None):
            return tokenizer.opened(self._compiled.tools.storage, path).decode
        if words := self._compiled.program.vocabulary:
            return lambda tokens: " ".join(words[each] for each in tokens)
        raise SpecError("the pipeline names no tokenizer to decode with; pass --tokenizer")


def _message_of(schedule: Schedule) -> pb.Order:
    return pb.Order(**vars(schedule.order))
