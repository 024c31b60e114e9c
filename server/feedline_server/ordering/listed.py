"""The rows of a request whose ids the trainer's sampler has chosen."""

from __future__ import annotations

import numpy as np

from feedline.errors import SpecError
from feedline.fields import indices_in_runs
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range
from feedline_server.ordering.records import IdMap
from feedline_server.ordering.sampler import Rows


def listed_rows(request: pb.BatchRequest, ids: IdMap) -> Rows:
    """Their positions are the places that decide their draws."""
    listed, steps = request.listed, len(request.bounds) - 1
    sizes, valid = np.array(listed.sizes, np.int64), np.array(listed.valid, np.int64)
    check_range("the number of listed ids", count := int(sizes.sum()), 0, limits.LISTED_IDS)
    lengths = len(listed.ids), len(listed.places), len(sizes), len(valid)
    if lengths != (8 * count, 8 * count, steps, steps) or request.order.stream:
        raise SpecError("a request's listed ids do not fit its steps")
    chosen = np.frombuffer(listed.ids, "<u8")
    check_range("a sampler's id", int(chosen.max(initial=0)), 0, ids.size - 1)
    is_valid = indices_in_runs(np.zeros_like(sizes), sizes) < valid.repeat(sizes)
    records = ids.records_at(chosen := chosen.astype(np.int64), request.epoch)
    return Rows(chosen, records, np.frombuffer(listed.places, "<u8"), is_valid, np.cumsum(sizes))
