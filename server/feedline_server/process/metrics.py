"""Prometheus metrics. They are read off the reports that exist anyway, and only when scraped."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline.errors import SpecError
from feedline.wire import channel, limits
from feedline.wire.names import parse_unnamed
from feedline_server.coordinator import status
from feedline_server.coordinator.records import Job, State
from feedline_server.coordinator.replica import Replica
from feedline_server.process.supervisor import Supervised

# Jobs beyond this many share one label, so that users cannot make series without end.
JOB_LABELS = 50
_OTHERS = "(others)"
_STAGES = ("storage", "decode", "augment")
_CAUSES = (*_STAGES, "transport", "outage")

# By their names in a WorkerReport.
_WORKER_COUNTERS = {
    "samples": "Samples made.",
    "sent_bytes": "Bytes of the batches made.",
    "failed_samples": "Samples that could not be made.",
    "busy_seconds": "Time that the threads spent working.",
    "cache_hits": "Images that were found in the cache.",
    "cache_misses": "Images that were looked for in the cache, and had to be decoded.",
    "shared_samples": "Samples that were taken from another job's batches.",
}
_WORKER_GAUGES = {
    "threads": "Threads that decode and augment.",
    "streams": "Ranks that it serves.",
    "buffer_bytes": "Memory of outgoing batches.",
    "cache_bytes": "Memory of the cache.",
    "working_bytes": "Memory of the files and pixels that batches have in hand.",
    "jobs": "Jobs that it serves.",
    "code_processes": "Processes that run jobs' own code.",
    "draining": "Whether it is drained or stopping.",
}


@contextlib.contextmanager
def serving(
    address: str, replica: Replica | None, children: Sequence[Supervised]
) -> Iterator[None]:
    host, port = channel.split(address)
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(replica, children))
    try:
        server, _ = prometheus_client.start_http_server(port, host.strip("[]") or "::", registry)
    except OSError as error:
        raise SpecError(
            f"cannot listen on {address}: {error.strerror}; choose another --metrics-listen"
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _Collector(Collector):
    def __init__(self, replica: Replica | None, children: Sequence[Supervised]) -> None:
        self._loop = asyncio.get_running_loop()
        self._replica = replica
        self._children = children

    def collect(self) -> Iterable[Metric]:
        # The state belongs to the event loop.
        return asyncio.run_coroutine_threadsafe(self._gather(), self._loop).result(10)

    async def _gather(self) -> list[Metric]:
        found = list(_of_workers(self._children)) if self._children else []
        if self._replica is not None:
            serving = self._replica.serving
            meaning = "Whether this replica leads."
            found.append(GaugeMetricFamily("feedline_leader", meaning, serving is not None))
            found += _of_state(serving.runtime.state) if serving else ()
        return found


def _of_workers(children: Sequence[Supervised]) -> Iterator[Metric]:
    reports = {str(number): child.report for number, child in enumerate(children)}
    for kind, meanings in (
        (CounterMetricFamily, _WORKER_COUNTERS),
        (GaugeMetricFamily, _WORKER_GAUGES),
    ):
        for name, meaning in meanings.items():
            family = kind(f"feedline_worker_{name}", meaning, labels=["process"])
            for process, report in reports.items():
                family.add_metric([process], getattr(report, name))
            yield family
    stages = CounterMetricFamily(
        "feedline_worker_stage_seconds", "Time in each stage.", labels=["process", "stage"]
    )
    restarts = CounterMetricFamily(
        "feedline_worker_restarts", "Times that the process was started again.", labels=["process"]
    )
    refused = GaugeMetricFamily(
        "feedline_worker_refused_jobs", "Jobs that it could not serve lately.", labels=["process"]
    )
    for (process, report), child in zip(reports.items(), children, strict=True):
        restarts.add_metric([process], child.restarts)
        refused.add_metric([process], len(report.refusals))
        for stage in _STAGES:
            stages.add_metric([process, stage], report.stage_seconds[stage])
    yield from (stages, restarts, refused)


def _of_state(state: State) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"feedline_{name}", meaning, labels=labels)

    now = time.monotonic()
    yield GaugeMetricFamily("feedline_jobs", "Jobs that it knows.", len(state.jobs))
    workers = gauge("workers", "Workers in each state.", "state")
    states = [status.of_worker(worker).state for worker in state.workers.values()]
    for name in ("serving", "draining", "drained", "away"):
        workers.add_metric([name], states.count(name))
    # Not "job", which is Prometheus' own label.
    ranks = gauge("job_ranks", "Ranks in each state.", "training", "state")
    rate = gauge("job_samples_per_second", "What the live ranks consume.", "training")
    waiting = gauge("job_waiting_ratio", "The share of time that the worst rank waits.", "training")
    starved = gauge("job_starved_ranks", "Ranks that wait, by the cause.", "training", "stage")
    skipped = gauge("job_skipped_samples", "Bad samples that its ranks skipped.", "training")
    moves = gauge("job_moves", "Moves between ranks in this generation.", "training")
    parts = {
        name: gauge(
            f"job_part_{name}", f"The {name} of a Stream's part so far.", "training", "part"
        )
        for name in ("samples", "tokens", "passes")
    }
    for label, jobs in _labelled(state).items():
        members = [member for job in jobs for member in job.members.values()]
        counts = collections.Counter(member.state(now) for member in members)
        live = [member.progress for member in members if member.state(now) == "live"]
        for name in ("live", "silent", "gone", "left"):
            ranks.add_metric([label, name], counts[name])
        for stage in _CAUSES:
            starved.add_metric([label, stage], sum(each.bottleneck == stage for each in live))
        rate.add_metric([label], sum(each.samples_per_second for each in live))
        waiting.add_metric([label], max((each.waiting_share for each in live), default=0))
        skipped.add_metric([label], sum(member.progress.skipped for member in members))
        moves.add_metric([label], sum(len(job.record.moves) for job in jobs))
        # Every rank reports the whole job's.
        for part in (
            max(live, key=lambda each: each.next.position).parts[: limits.REPORTED_PARTS]
            if live
            else ()
        ):
            for name, family in parts.items():
                if name != "tokens" or part.HasField("tokens"):
                    family.add_metric([label, part.name], getattr(part, name))
    yield from (workers, ranks, rate, waiting, starved, skipped, moves, *parts.values())


def _labelled(state: State) -> dict[str, list[Job]]:
    groups: dict[str, list[Job]] = {}
    for name, job in state.jobs.items():  # The oldest first, so that their series go on.
        label, _ = parse_unnamed(name) or (name, 0)
        has_room = label in groups or len(groups) < JOB_LABELS
        groups.setdefault(label if has_room else _OTHERS, []).append(job)
    return groups
