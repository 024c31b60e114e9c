"""Any map-style data set as a source."""

from __future__ import annotations

import copy
import secrets

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Timing
from feedline_server.sources.base import Reader, Samples
from feedline_server.storage.digest import digest
from feedline_server.system.context import Context
from feedline_server.usercode.forms import COPIES, Forms, probe_ids
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Outcome, Runner, bytes_of


class DatasetReader(Reader):
    def __init__(self, source: pb.Dataset, runner: Runner, context: Context) -> None:
        self._runner = runner
        self.opening = secrets.token_hex(8)
        self._call = Call(source.factory, source.arguments, self.opening)
        self.size, self.classes = runner.open(self._call, context)
        if not self.size:
            raise DataError(f"{source.factory} holds no samples")
        # What the code reads is out of sight, so this is all that can be known of it.
        described = (source.factory, source.arguments, str(self.size))
        self.fingerprint = self.stamp = digest(*(part.encode() for part in described))
        ids = probe_ids(self.size)
        probes, _ = self._map(ids, ids, context, shapes_only=True)
        self._forms = Forms(source.factory, probes, source.ragged)
        self._sample_bytes = bytes_of(probes) // len(probes)

    def run_by(self, runner: Runner) -> DatasetReader:
        """The same opening, in another job's processes."""
        twin = copy.copy(self)
        twin._runner = runner
        return twin

    def name(self, sample_id: int) -> str:
        return f"{self._call.target}[{sample_id}]"

    def bytes_in_hand(self, ids: Array) -> Array:
        return np.full(len(ids), COPIES * self._sample_bytes)

    def read(self, ids: Array) -> Samples:
        return self.draw(ids, np.zeros_like(ids), Context(), Timing())

    def draw(self, ids: Array, seeds: Array, context: Context, timing: Timing) -> Samples:
        outcomes, seconds = self._map(ids, seeds, context)
        timing.decode += seconds
        return self._forms.collate(outcomes, {})

    def _map(
        self, ids: Array, seeds: Array, context: Context, shapes_only: bool = False
    ) -> tuple[list[Outcome], float]:
        def name_of(row: int) -> str:
            return f"{self.name(ids[row])} (sample {ids[row]})"

        return self._runner.map(self._call, ids.tolist(), seeds, name_of, context, shapes_only)
