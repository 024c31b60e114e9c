"""Any map-style data set as a source."""

from __future__ import annotations

import copy

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    opens,
)
from feedline_server.system.context import Context
from feedline_server.types.inference import declared_in
from feedline_server.usercode.forms import COPIES, Forms, call_of, try_samples
from feedline_server.usercode.runner import Outcome, Runner, bytes_of


@opens(pb.Dataset)
class DatasetReader(Reader):
    def __init__(self, source: pb.Dataset, opening: OpenContext) -> None:
        self._runner: Runner = opening.runner
        context, declared = opening.context, declared_in(opening.declared)
        self._call = call_of(source, declared, opening.token)
        size, classes = self._runner.open(self._call, context)
        if not size:
            raise DataError(f"{self._call.target} holds no samples")
        tried = try_samples(size, lambda records: self._map(records, records, context, True)[0])
        self._forms = Forms(self._call.target, tried, source.ragged, declared)
        # What the code reads is out of sight, so this is all that can be known of it.
        known = digest(*(part.encode() for part in (source.factory, source.arguments, str(size))))
        self.info = SourceInfo(
            IdMap(size), self._forms.schema, known, known, instance=opening.token, classes=classes
        )
        self._sample_bytes = bytes_of(tried) // len(tried)
        self._examples = [each for each in tried if not isinstance(each, str)]

    def for_job(self, runner: Runner) -> DatasetReader:
        twin = copy.copy(self)
        twin._runner = runner
        return twin

    def name(self, record: int) -> str:
        return f"{self._call.target}[{record}]"

    def files(self) -> tuple[list[str], Array]:
        return [self._call.target], np.array([0, self.info.size])

    def examples(self) -> list[dict[str, Array]]:
        return self._examples

    def read_sizes(self, records: Array) -> Array:
        return np.full(len(records), COPIES * self._sample_bytes)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        seeds = np.zeros_like(records) if options.seeds is None else options.seeds
        outcomes, seconds = self._map(records, seeds, options.context or Context())
        samples = self._forms.collate(outcomes, {})
        samples.code_seconds = seconds
        return samples

    def _map(
        self, records: Array, seeds: Array, context: Context, shapes_only: bool = False
    ) -> tuple[list[Outcome], float]:
        def name_of(row: int) -> str:
            return f"{self.name(records[row])} (sample {records[row]})"

        return self._runner.map(self._call, records.tolist(), seeds, name_of, context, shapes_only)
