"""What travels beside a pipeline: long lists of ids to any worker, and pickles to a private one."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from feedline import _objects
from feedline._parts import attachments_in, code_in, target_in
from feedline.errors import SpecError
from feedline.pipeline import Pipeline
from feedline.v1 import worker_pb2 as pb
from feedline.v1.pipeline_pb2 import Attachment
from feedline.v1.worker_pb2_grpc import WorkerStub

_CHUNK_BYTES = 1 << 20


class Luggage:
    def __init__(self, pipeline: Pipeline, is_private: bool) -> None:
        self.message, self._data = pipeline.to_proto(), pipeline._attached
        self._attachments = attachments_in(self.message.source)
        self.pickles: dict[str, bytes] = {}
        for code in code_in(self.message):
            target = target_in(code)
            if code.pickle and not is_private:
                refusal = _objects.refusal_of(target, "sent to a shared server")
                raise SpecError(
                    f"{refusal}; then start the workers with --allow-module. Or leave out address= "
                    "and FEEDLINE_ADDRESS, as a private server takes any object"
                )
            if is_private and not code.pickle and _objects.is_out_of_reach(target):
                found = getattr(sys.modules["__main__"], target.partition(":")[2])
                args = json.loads(getattr(code, "arguments", "") or "{}")
                pickled = _objects.pickled(code.DESCRIPTOR.name, found, args, target)
                code.pickle, self._data = pickled.digest or "", self._data | pickled.attached
            if code.pickle:
                self.pickles[code.pickle] = self._data[code.pickle]

    def hand_over(self, channel: grpc.Channel, metadata: Any, timeout: float | None = None) -> None:
        """Sends a worker the lists that it lacks. Closing the channel ends the wait."""
        if not self._attachments:
            return
        attach = WorkerStub(channel).Attach
        named = (pb.AttachRequest(attachment=each) for each in self._attachments)
        if lacking := set(attach(named, timeout=timeout, metadata=metadata).digests):
            wanted = (each for each in self._attachments if each.digest in lacking)
            attach(self._chunks(wanted), timeout=timeout, metadata=metadata)

    def _chunks(self, attachments: Iterable[Attachment]) -> Iterator[pb.AttachRequest]:
        for each in attachments:
            data = self._data[each.digest]
            for start in range(0, len(data), _CHUNK_BYTES):
                yield pb.AttachRequest(attachment=each, data=data[start : start + _CHUNK_BYTES])
