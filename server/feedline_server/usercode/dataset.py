"""Any map-style data set as a source."""

from __future__ import annotations

import secrets

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Timing
from feedline_server.backends.base import Run
from feedline_server.backends.probe import run_in_turn
from feedline_server.readers.base import Reader, Samples, digest
from feedline_server.usercode.forms import Forms, probe_ids
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Runner


class DatasetReader(Reader):
    sees_changes = False

    def __init__(self, source: pb.Dataset, runner: Runner) -> None:
        self._runner = runner
        self._call = Call(source.factory, source.arguments, secrets.token_hex(8))
        self.size, self.classes = runner.open(self._call)
        if not self.size:
            raise DataError(f"{source.factory} holds no samples")
        # What the code reads is out of sight, so this is all that can be known of it.
        described = (source.factory, source.arguments, str(self.size))
        self.fingerprint = self.stamp = digest(*(part.encode() for part in described))
        ids = probe_ids(self.size)
        probes, _ = runner.map(self._call, ids.tolist(), ids, run_in_turn)
        self._forms = Forms(source.factory, probes, source.ragged)

    def name(self, sample_id: int) -> str:
        return f"{self._call.target}[{sample_id}]"

    def read(self, ids: Array) -> Samples:
        return self.draw(ids, np.zeros_like(ids), run_in_turn, Timing())

    def draw(self, ids: Array, seeds: Array, run: Run, timing: Timing) -> Samples:
        outcomes, timing.decode = self._runner.map(self._call, ids.tolist(), seeds, run)
        return self._forms.collate(outcomes, {})
