"""Makes the steps of a torch data set, each collated by the process that has made its samples."""

from __future__ import annotations

import time

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.spec.parts import sources_in
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline_server.draws import Draws
from feedline_server.engine.batch import Allocate
from feedline_server.engine.execute import report_failures
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.ordering.sampler import check_request
from feedline_server.system.context import Context
from feedline_server.usercode.forms import call_of
from feedline_server.usercode.policy import CodeFault
from feedline_server.usercode.replies import Collated


def make_collated(
    compiled: CompiledPipeline,
    source: pipeline_pb2.Source,
    request: pb.BatchRequest,
    allocate: Allocate,
    context: Context,
) -> tuple[pb.BatchResponse, Array]:
    """Each step's first row has all its bytes, which the process sends straight to the buffer."""
    response, began = pb.BatchResponse(), time.perf_counter()
    check_request(request)
    *_, innermost = sources_in(source)
    if request.HasField("part") or not innermost.dataset.pickle:
        raise SpecError("only whole steps of a data set that is an object can be collated")
    reader, planned, _ = compiled.rows(request, response, context)
    ids, records, positions, valid, ends = planned
    drawn = positions if request.HasField("listed") else ids
    seeds = Draws(request.order.seed, request.epoch, drawn).words(1)[:, 0]
    packed: list[layout.Packed] = []

    def room_for(reply: Collated) -> Array:
        kept = np.ones(len(ids), bool)
        kept[list(reply.failures)] = False
        rows = kept | request.keep_failed_rows
        bounds = offsets_of(rows)[np.append(0, ends)]
        shapes = np.zeros((bounds[-1] + 1, 1), np.int64)
        np.add.at(shapes[:, 0], bounds[:-1], reply.sizes)
        data = Ragged(layout.Blank(np.dtype(np.uint8), (sum(reply.sizes),)), shapes[:-1])
        labels = {layout.IDS: ids[rows], layout.VALID: (valid & kept)[rows]}
        packed[:] = [layout.pack({**labels, layout.COLLATED: data}, allocate)]
        response.rows[:] = np.diff(bounds).tolist()
        start = packed[0].columns[-1].arrays[0].offset
        return packed[0].buffer[start : start + sum(reply.sizes)]

    def name_of(row: int) -> str:
        return f"{reader.name(int(records[row]))} (sample {records[row]})"

    call = call_of(innermost.dataset, {}, reader.info.instance)
    items = records.tolist(), seeds.tolist(), ends.tolist()
    reply = compiled.tools.runner.collate(call, items, name_of, room_for, context)
    faults = {row: CodeFault(reason) for row, reason in reply.failures.items()}
    report_failures(response, reader, planned, faults)
    response.timing.decode = min(reply.seconds, time.perf_counter() - began)
    response.columns.extend(packed[0].columns)
    response.size = len(packed[0].buffer)
    return response, packed[0].buffer
