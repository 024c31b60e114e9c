"""An open data set with its compiled stages, and the tools that run them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from feedline.batch import Origin
from feedline.errors import SpecError, printable, printable_lines
from feedline.spec.parts import sources_in
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.v1.worker_pb2 import Numbering
from feedline.wire import limits
from feedline.wire.arguments import check_range, member_of
from feedline.wire.stream import GROUP_BITS, GROUPS
from feedline.wire.urls import redacted
from feedline_server.engine.batch import Footprint, Tools
from feedline_server.engine.buckets import dense_fields, is_bucketed
from feedline_server.engine.compile import Program, compile_pipeline
from feedline_server.engine.measures import Measures, Shared
from feedline_server.engine.read_ahead import ReadAhead
from feedline_server.engine.stream import Planned, Streaming, StreamReader
from feedline_server.ordering.listed import listed_rows
from feedline_server.ordering.sampler import Rows, Sampler
from feedline_server.sources.base import Reader, WritesInPlace
from feedline_server.sources.origins import origins_in
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.types.base import Field, List, Sparse, is_costly, items_of, of_type
from feedline_server.types.classes import Class, classes_of
from feedline_server.types.image import Image
from feedline_server.types.masks import Mask
from feedline_server.types.text import Json, Text
from feedline_server.usercode.policy import CodeFault

# Of the bad samples that a scan has met. The rest are only counted.
_MOST_NAMED = 100


class CompiledPipeline:
    """`shared` is from an earlier compilation of the same pipeline, which spares another."""

    def __init__(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        tools: Tools,
        context: Context,
        shared: Shared | None = None,
        as_levels: bool = False,
    ) -> None:
        self.reader, self.tools, self.footprint = reader, tools, Footprint()
        self.shared = shared or Shared(compile_pipeline(pipeline, reader, tools, context))
        self.program = self.shared.program
        self.schema = self.program.schema
        # The fields that the trainer normalizes.
        self.as_levels = tuple(self.program.lookups if as_levels else ())
        self.has_images = bool(of_type(items_of(self.program.source_schema), Image))
        # Whether a sample takes far longer to make than to copy.
        self.is_costly = is_costly(self.program.source_schema) or self.program.runs_code
        is_as_read = not pipeline.ops and not any(f.is_declared for f in self.schema.values())
        self.is_in_place = is_as_read and isinstance(reader, WritesInPlace) and not self.is_costly
        # What each sample takes at least.
        dense = [
            f
            for f in self.schema.values()
            if not (f.is_ragged or isinstance(f.type, Sparse | List))
        ]
        self.dense_bytes = sum(
            math.prod(field.shape) * (1 if field.name in self.as_levels else field.dtype.itemsize)
            for field in dense
        )
        self._source = pipeline.source
        self.measures = Measures(self.shared, reader, tools, pipeline.ignore_exif)
        placement = reader.info.placement
        self.sampler = Sampler(
            reader.info.ids, reader.name, self.measures, placement.blocks, placement.size
        )
        self._read_ahead = ReadAhead(reader, self.sampler)
        self._stream = (
            Streaming(reader, self.measures) if isinstance(reader, StreamReader) else None
        )

    def planned(self, order: pb.Order, bookmarks: str = "") -> Planned:
        if self._stream is None:
            raise SpecError("an order with a stream's plan needs a Stream")
        return self._stream.planned(order, bookmarks)

    def rows(
        self, request: pb.BatchRequest, response: pb.BatchResponse, context: Context
    ) -> tuple[Reader, Rows, object]:
        """The reader of a request's records, its rows, and what keeps them at hand."""
        if request.HasField("listed"):
            return self.reader, listed_rows(request, self.reader.info.ids), None
        if request.order.stream:
            planned = self.planned(request.order, request.bookmarks)
            return planned.reader, *planned.rows(request, response, context)
        if request.order.bucket_rest:
            # First, as it may have to measure the images, which a cancellation must interrupt.
            self.sampler.count(request.order, request.epoch, context)
        held = self._read_ahead.around(request, context)
        return self.reader, self.sampler.rows(request, response, context), held

    def step_tokens(self, request: pb.BatchRequest, context: Context) -> Iterator[int]:
        """For each step, the tokens that all the ranks have to learn."""
        if "labels" not in self.schema:
            raise SpecError("this pipeline has no labels to count")
        order, epoch = request.order, request.epoch
        for start, stop in itertools.pairwise(request.bounds):
            check_range("the global batch size", stop - start, 1, limits.BATCH_SIZE)
            positions = np.arange(start, stop)
            if order.stream:
                planned = self.planned(order, request.bookmarks)
                records = planned.records_at(planned.ids_in(positions, context)[0], context)
            else:
                ids = self.sampler.ids_in(order, epoch, positions, context)
                records = self.reader.info.ids.records_at(ids, epoch)
            yield int(self.measures.learnt(records, context).sum())

    def origins(self, request: pb.TraceRequest, context: Context) -> list[list[Origin]]:
        check_range("the batch size", len(request.ids), 0, limits.BATCH_SIZE)
        size = limits.SAMPLES if request.order.stream else self.reader.info.size
        size = GROUPS << GROUP_BITS if request.order.stream and request.order.budget else size
        check_range("an id", max(request.ids, default=0), 0, size - 1)
        ids = np.array(request.ids, np.int64)
        with as_data_errors():
            if request.order.stream:
                return self.planned(request.order, request.bookmarks).origins(ids, context)
            records = self.reader.info.ids.records_at(ids, request.epoch)
            return origins_in(self.reader, records, context)

    def describe(
        self, order: pb.Order | None = None, epoch: int = 0, context: Context | None = None
    ) -> pb.Description:
        """With an order that needs the samples' lengths, it measures them."""
        description, order, context = self._described(), order or pb.Order(), context or Context()
        if self._stream is not None:
            self._stream.describe(description)
        if order.budget and self._stream is not None:
            self._stream.describe_groups(description, order, context)
        elif order.budget:
            budgeting = self.measures.budgeting(order.bucket_by, context)
            description.groups = budgeting.count(order, epoch)
            description.unreadable.extend(budgeting.failures(order.budget))
            description.groups_vary = budgeting.varies
            description.lengths_digest = budgeting.digest
        elif self._stream is None and is_bucketed(self.program, order.bucket_by):
            bucketing = self.measures.bucketing(order.bucket_by, context)
            description.groups = self.sampler.count(order, epoch, context)
            description.groups_vary, description.lengths_digest = bucketing.varies, bucketing.digest
            description.warnings.extend(bucketing.warnings(order))
            dense = dense_fields(self.program, order.bucket_by)
            for field in description.fields:
                field.form = pb.FORM_DENSE if field.name in dense else field.form
        elif lengths := self.measures.measured_lengths(order.bucket_by, context):
            description.lengths_digest = lengths.digest
            description.lengths_change = lengths.change
        return description

    def _described(self) -> pb.Description:
        faults = itertools.chain(self.reader.info.left_out, self.reader.info.unreadable)
        placement = self.reader.info.placement
        return pb.Description(
            size=self.reader.info.size,
            fields=[_described(f, self.program.lookups.get(f.name)) for f in self.schema.values()],
            classes=self.program.classes,
            vocabulary=()
            if self.program.vocabulary == self.program.classes
            else self.program.vocabulary,
            ops_digest=self.program.ops_digest,
            fingerprint=self.reader.info.fingerprint,
            stamp=self.reader.info.stamp,
            warnings=map(printable, self.program.warnings),
            unreadable=[_failure(*each) for each in itertools.islice(faults, _MOST_NAMED)],
            left_out=len(self.reader.info.left_out) + self.reader.info.more_left_out,
            too_long=self.reader.info.too_long,
            is_relaid=placement.is_relaid,
            has_blocks=placement.blocks is not None,
            prefers_blocks=placement.prefers_blocks,
            is_remote=placement.is_remote,
            numberings=numberings_of(self._source, self.reader, self.program),
        )


def _failure(name: str, reason: str) -> pb.Failure:
    in_code = isinstance(reason, CodeFault)
    name, reason = redacted(name), redacted(reason)
    return pb.Failure(sample=printable(name), reason=printable_lines(reason), in_code=in_code)


def _described(field: Field, lookup: pb.Lookup | None) -> pb.Field:
    item = field.item.type
    form = pb.FORM_RAGGED if field.is_ragged else pb.FORM_DENSE
    return pb.Field(
        name=field.name,
        kind=field.type.kind,
        form=pb.FORM_CSR if isinstance(field.type, Sparse) else form,
        dtype=field.dtype.name,
        shape=field.shape,
        fill=field.fill or 0,
        fill_is_foreground=isinstance(item, Mask) and item.fill_is_foreground,
        is_text=isinstance(item, Text | Json),
        is_list=isinstance(field.type, List),
        lookup=lookup,
    )


# Labels may count from above 0, and then a field's list begins with these.
_BLANK = re.compile(r"<\d+>")
_TAKE_CLASSES = (
    pipeline_pb2.ImageFolder,
    pipeline_pb2.AudioFolder,
    pipeline_pb2.VideoFolder,
    pipeline_pb2.Coco,
)


def numberings_of(
    source: pipeline_pb2.Source, reader: Reader, program: Program
) -> Iterator[Numbering]:
    sources = list(sources_in(source))
    for name, field in program.source_schema.items():
        if name not in program.schema:
            continue
        if isinstance(field.type, Sparse) and (
            files := [s.lib_svm for s in sources if s.HasField("lib_svm")]
        ):
            guess = field.type.guessed_first_index
            first = int(not files[0].zero_based) if guess is None else guess
            argument = "" if guess is None else "zero_based="
            yield Numbering(field=name, things="features", argument=argument, first_index=first)
        elif names := _classes_of(field, reader, sources):
            yield Numbering(
                field=name,
                things="classes",
                names=() if names == list(program.classes) else names,
                argument=_argument_for_classes(name, sources),
            )
    texts = [each.text_lines for each in sources if each.HasField("text_lines")]
    if reader.info.vocabulary and texts and not any(each.tokenizer or each.text for each in texts):
        is_stated = any(each.vocabulary or each.vocabulary_of for each in texts)
        yield Numbering(field="tokens", things="words", argument="" if is_stated else "vocabulary=")


def _classes_of(field: Field, reader: Reader, sources: Sequence[pipeline_pb2.Source]) -> list[str]:
    names = classes_of(field)
    # Users' code numbers its labels as it likes, whatever its own list of classes says.
    if not isinstance(field.item.type, Class) and not any(
        each.HasField("dataset") for each in sources
    ):
        names = tuple(reader.info.classes_of(field.name))
    return list(itertools.dropwhile(_BLANK.fullmatch, names))


def _argument_for_classes(name: str, sources: Sequence[pipeline_pb2.Source]) -> str:
    """Empty if the user has given the classes."""
    declared = [each for source in sources for each in source.declared if each.field == name]
    members = map(member_of, sources if name in ("label", "classes") else ())
    lists = [each.classes for each in members if isinstance(each, _TAKE_CLASSES)]
    if any(lists) or any(each.classes for each in declared):
        return ""
    return "classes=" if lists else f".declare(classes={{{name!r}: [...]}})"
