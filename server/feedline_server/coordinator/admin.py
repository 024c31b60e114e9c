"""The Admin service."""

from __future__ import annotations

import logging
import secrets
import time
from typing import Any

from feedline.errors import RefusedError, SpecError
from feedline.v1 import admin_pb2 as pb
from feedline.v1.coordinator_pb2 import Move
from feedline_server.coordinator import moves, status, workers
from feedline_server.coordinator.records import Job
from feedline_server.coordinator.runtime import CoordinatorRuntime

_log = logging.getLogger(__name__)


class AdminService:
    def __init__(self, runtime: CoordinatorRuntime) -> None:
        self._runtime = runtime
        self._state = runtime.state

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            jobs, now = sorted(self._state.jobs.items()), time.monotonic()
            return pb.ListJobsResponse(jobs=[status.of_job(job, now) for _, job in jobs])

    async def ListWorkers(self, request: pb.ListWorkersRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            known = sorted(self._state.workers.items())
            return pb.ListWorkersResponse(workers=[status.of_worker(each) for _, each in known])

    async def GetAssignment(self, request: pb.JobRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            return status.assignment(self._state, moves.find_job(self._state, request.job))

    async def Reassign(self, request: pb.ReassignRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            job = await self._job_at_rest(request.job)
            if request.HasField("rank"):
                return await self._move(job, {request.shard: request.rank}, unpin=False)
            if not request.HasField("worker"):
                raise SpecError("give a rank or a worker to move the shard to")
            changed = workers.pin(self._state, job, request.shard, request.worker, time.monotonic())
            member = job.members.get(job.owners[request.shard])
            start = member.progress.next if member else None
            return pb.MoveResult(changed=changed, version=job.record.version, start=start)

    async def Rebalance(self, request: pb.JobRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            job = await self._job_at_rest(request.job)
            first = {shard: job.first_owner(shard) for shard in range(len(job.owners))}
            return await self._move(job, first, unpin=True)

    async def Drain(self, request: pb.DrainRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            workers.set_drained(self._state, request.worker, True, request.force, time.monotonic())
            worker = self._state.workers[request.worker]
            if request.wait:
                await self._runtime.until(
                    lambda: (
                        status.of_worker(worker).state != "draining" or not worker.record.drained
                    )
                )
            return status.of_worker(worker)

    async def Undrain(self, request: pb.UndrainRequest, context: Any) -> Any:
        async with self._runtime.call("admin", context):
            worker = workers.find_worker(self._state, request.worker)
            was_drained, asked = worker.record.drained, time.monotonic()
            workers.set_drained(self._state, request.worker, False, False, asked)
            # So that the caller can pin a shard to it straight away.
            await self._runtime.until(
                lambda: not was_drained or worker.serves or time.monotonic() - asked > 2
            )
            return status.of_worker(worker)

    async def _job_at_rest(self, name: str) -> Job:
        """Moves of one job take turns."""
        await self._runtime.until(lambda: moves.find_job(self._state, name).pending is None)
        return self._state.jobs[name]

    async def _move(self, job: Job, wanted: dict[int, int], unpin: bool) -> pb.MoveResult:
        version = job.record.version
        pending = moves.begin(
            self._state, job, wanted, unpin, secrets.token_hex(8), time.monotonic()
        )
        if pending is None:
            # A retry learns where its first attempt started.
            made = (move for move in reversed(job.record.moves) if wanted.keys() & set(move.ranks))
            move = next(made, Move())
        else:
            # A rank that still held its fence would stand still if the coordinator died now.
            await self._runtime.until(lambda: moves.is_settled(job, pending, time.monotonic()))
            if not isinstance(pending.outcome, Move):
                raise RefusedError(f"nothing was moved: {pending.outcome}")
            move = pending.outcome
            _log.info(
                "job %r moves %d shards at epoch %d, step %d",
                *(job.record.name, len(move.ranks), move.start.epoch, move.start.step),
                extra={"event": "moved", "job": job.record.name},
            )
        changed = job.record.version != version
        return pb.MoveResult(changed=changed, version=job.record.version, start=move.start)
