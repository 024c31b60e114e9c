"""What the Scheduler has its driver do."""

from __future__ import annotations

from typing import NamedTuple

from feedline.loader.lanes import Connect, Disconnect, Lane
from feedline.v1.worker_pb2 import BatchRequest


class Send(NamedTuple):
    lane: Lane
    batch_request: BatchRequest


class Cancel(NamedTuple):
    """The worker still answers each of these, if only with an error."""

    lane: Lane
    ask_ids: list[int]


class WarnOfRefusal(NamedTuple):
    lane: Lane


Command = Connect | Disconnect | Send | Cancel | WarnOfRefusal
