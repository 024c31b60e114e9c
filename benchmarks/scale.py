"""A thousand simulated ranks on one real coordinator, and planning a step of a billion samples."""

import asyncio
import tempfile
import time
import tracemalloc

import grpc
import psutil

import feedline as fl
from common import etcd, feedline, is_installed, sized, spread
from feedline.loader.cursor import Steps
from feedline.loader.ownership import Ownership
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.coordinator_pb2_grpc import CoordinatorStub
from feedline.v1.worker_pb2 import Order
from feedline.wire.shards import positions_in
from feedline_server.ordering.order import ids_at
from feedline_server.system.listening import allow_many_descriptors

RANKS, BATCH, SIZE = sized(1000, 20), 64, 10**9
SPEC = pb.JobSpec(
    pipeline=fl.Pipeline(fl.sources.ImageFolder("/data")).to_proto(),
    world_size=RANKS,
    num_shards=2 * RANKS,
    global_batch_size=RANKS * BATCH,
    max_batch_size=2 * BATCH,
    size=SIZE,
)


async def rank(address, number, joined):
    """Has a connection of its own, reports as often as a real one, and answers fences."""
    ownership, reports = Ownership(number, RANKS, SPEC.num_shards), asyncio.Queue()

    async def report():
        join = pb.Join(job="j", spec=SPEC, rank=number, session=str(number), host=f"h{number // 8}")
        yield pb.RankReport(join=join)
        while True:
            timer = asyncio.get_running_loop().call_later(2, reports.put_nowait, None)
            await reports.get()
            timer.cancel()
            yield pb.RankReport(fence=ownership.fence, progress=pb.Progress(samples=1))

    async with grpc.aio.insecure_channel(
        address, [("grpc.use_local_subchannel_pool", 1)]
    ) as channel:
        async for view in CoordinatorStub(channel).Attend(report()):
            ownership.apply(view, pb.Place())
            joined.set()
            if ownership.fence:
                reports.put_nowait(None)


def moves(address):
    with fl.Admin(address) as admin:
        for shard in range(10):
            began = time.perf_counter()
            assert admin.reassign("j", shard, rank=RANKS // 2 + shard)["changed"]
            yield time.perf_counter() - began


async def crowd(address):
    joined, began = [asyncio.Event() for _ in range(RANKS)], time.perf_counter()
    tasks = [asyncio.create_task(rank(address, n, event)) for n, event in enumerate(joined)]
    await asyncio.wait_for(asyncio.gather(*(event.wait() for event in joined)), 120)
    print(f"{RANKS:,} ranks joined in {time.perf_counter() - began:.1f} s")
    print(f"A move, s: {spread(await asyncio.to_thread(list, moves(address)), '{:.2f}')}")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def plan():
    def step(size):
        steps = Steps(size, SPEC.global_batch_size, RANKS, "partial")
        bounds = [steps.start_of(steps.stop - 1), steps.start_of(steps.stop)]
        return ids_at(Order(shuffle=True), 0, size, positions_in(bounds, [7], RANKS))

    step(10**6)
    resident = psutil.Process().memory_info().rss
    tracemalloc.start()
    step(SIZE)
    peak, grown = tracemalloc.get_traced_memory()[1], psutil.Process().memory_info().rss - resident
    tracemalloc.stop()
    print(f"Planning a step of {SIZE:,}: {peak / 1e6:.2f} MB at peak, {grown / 1e6:.2f} MB kept")


if __name__ == "__main__":
    plan()
    allow_many_descriptors()
    for name, store in (("SQLite", tempfile.TemporaryDirectory), ("etcd", etcd)):
        if store is etcd and not is_installed("etcd", "the state in etcd"):
            continue
        with (
            store() as state,
            feedline("coordinator", "--listen=127.0.0.1:0", "--state", state) as (_, listening),
        ):
            print(f"With {name}:")
            asyncio.run(crowd(listening))
