"""The service's own costs: the gRPC transport, and memory over many epochs."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
from PIL import Image

import feedline as fl
from common import (
    BATCH,
    PHOTOS,
    SIDE,
    DifferentWorkError,
    feedline,
    sized,
    spread,
    training_pipeline,
)
from feedline.wire.frames import FRAME_BYTES

BATCH_BYTES = BATCH * SIDE * SIDE * 3 * 4
BATCHES = sized(40, 2)


def serve_without_work(coordinator):
    """A real worker whose backend leaves the pixels as they are, and a bare stream beside it."""
    from feedline.v1.coordinator_pb2 import Endpoint, WorkerReport
    from feedline_server.codecs.sandbox import Sandbox
    from feedline_server.kernels.cpu.backend import CpuBackend
    from feedline_server.system import tuning
    from feedline_server.worker.registration import Registration
    from feedline_server.worker.service import WorkerService
    from feedline_server.worker.settings import WorkerSettings

    class Idle(CpuBackend):
        def render(self, work, run):
            pass

    def bare(request, context):
        size = int(request)
        return itertools.repeat(np.random.bytes(size), BATCHES * BATCH_BYTES // size)

    def copied(request, context):
        for start in list(range(0, BATCH_BYTES, FRAME_BYTES)) * BATCHES:
            yield batch[start : start + FRAME_BYTES].tobytes()

    batch = np.random.default_rng(0).integers(0, 256, BATCH_BYTES, np.uint8)
    # As in a worker's own process. The bare stream gains from these too.
    tuning.wake_without_preempting()
    tuning.keep_freed_memory(2)
    settings = WorkerSettings(coordinator, "", ("/",), threads=2)
    service = WorkerService(settings, Idle(), Sandbox())
    streaming = grpc.unary_stream_rpc_method_handler
    handler = {"Stream": streaming(bare), "Copied": streaming(copied)}
    handlers = [service.handler(), grpc.method_handlers_generic_handler("Bare", handler)]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    identity = WorkerReport(endpoint=Endpoint(name="idle", address=address, host="here"))
    Registration(settings, identity, service, lambda: None, sys.exit)
    print(address, flush=True)
    sys.stdin.read()


def transport(rounds):
    with contextlib.ExitStack() as stack:
        _, coordinator = stack.enter_context(feedline("coordinator", "--listen=127.0.0.1:0"))
        command = [sys.executable, __file__, "--serve", coordinator]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        address = stack.enter_context(worker).stdout.readline().strip()
        channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        stream = stack.enter_context(channel).unary_stream("/Bare/Stream")
        # Tiny files, so that reading them does not count against the transport.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (root / "a").mkdir()
        for number in range(4 * BATCH):
            Image.new("RGB", (8, 8)).save(root / "a" / f"{number}.jpg")
        pipeline = training_pipeline(fl.sources.ImageFolder(root), "float32")
        loader = fl.Loader(pipeline, BATCH, address=coordinator, transport="grpc", last_batch="pad")
        batches = itertools.chain.from_iterable(itertools.repeat(stack.enter_context(loader)))

        def rate(sizes):
            began, total = time.perf_counter(), sum(sizes)
            if not 0 <= BATCHES * BATCH_BYTES - total < FRAME_BYTES:
                raise DifferentWorkError(f"{total} bytes came, not {BATCHES * BATCH_BYTES}")
            return total / (time.perf_counter() - began) / 1e6

        def copied():
            """A bare stream that takes each message from one array, and puts it in another."""
            messages = channel.unary_stream("/Bare/Copied")(b"")
            for start, message in zip(
                itertools.cycle(range(0, BATCH_BYTES, FRAME_BYTES)), messages
            ):
                room[start : start + len(message)] = np.frombuffer(message, np.uint8)
                yield len(message)

        ours, bare, copying, room = [], [], [], np.ones(BATCH_BYTES, np.uint8)
        for _ in range(rounds):
            bare.append(rate(map(len, stream(b"%d" % FRAME_BYTES))))
            copying.append(rate(copied()))
            sum(1 for _ in itertools.islice(batches, 6))
            ours.append(rate(batch["image"].nbytes for batch in itertools.islice(batches, BATCHES)))
            time.sleep(0.5)  # For the prefetch to end.
    print(f"gRPC transport, MB/s: {spread(ours)}")
    for name, theirs in {"a bare stream": bare, "one from array to array": copying}.items():
        share = spread([a / b for a, b in zip(ours, theirs, strict=True)], "{:.0%}")
        print(f"Against {name}, which gives {spread(theirs)}: {share}")


def memory(data):
    with feedline("serve", "--listen=127.0.0.1:0", "--data-root", data) as (process, address):
        (worker,) = psutil.Process(process.pid).children()
        pipeline = training_pipeline(fl.sources.ImageFolder(data), "uint8")
        sizes = []
        with fl.Loader(pipeline, BATCH, address=address) as loader:
            for _ in range(200):
                for _ in loader:
                    pass
                sizes.append(worker.memory_info().rss / 1e6)
    medians = [f"{np.median(sizes[start : start + 10]):.0f}" for start in (10, 20, 30, 40, 190)]
    print(f"Worker memory by epochs 20, 30, 40, 50 and 200, MB: {', '.join(medians)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=str(PHOTOS))
    parser.add_argument("--rounds", type=int, default=sized(5, 1))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        serve_without_work(flags.serve)
    else:
        transport(flags.rounds)
        memory(flags.data)
