"""Real processes under random kills, freezes and moves. `make chaos` runs it at length."""

import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import zlib

import psutil
import pytest

import feedline as fl
from programs import program
from support import forever, wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", "20"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
WORLD, SIZE, BATCH = 3, 100, 4
SIDE = 96

TRAINER = f"""
import json, sys, zlib
import feedline as fl
from support import forever
folder, address, rank = sys.argv[1:]
options = dict(job="chaos", num_shards=6, max_batch_size=8, address=address, rank=int(rank))
transport = ["shm", "grpc"][int(rank) % 2]
pipeline = fl.Pipeline(fl.sources.ImageFolder(folder), [fl.ops.RandomResizedCrop({SIDE})])
with fl.Loader(pipeline, {BATCH}, world_size={WORLD}, transport=transport, **options) as loader:
    for _, batch in zip(sys.stdin, forever(loader)):
        rows = zip(batch.ids.tolist(), batch["label"].tolist(), map(zlib.crc32, batch["image"]))
        print(json.dumps([batch.epoch, batch.step, list(rows)]), flush=True)
"""


class Chaos:
    def __init__(self, coordinator, workers, trainers, admin, state):
        self.random = random.Random(SEED)
        self.coordinator, self.workers, self.trainers = coordinator, workers, trainers
        self.admin, self.state = admin, state
        self.done = collections.Counter()
        self.timers = []

    def strike(self):
        """Counts a fault only if it happened."""
        faults = [
            self.kill_worker,
            self.freeze,
            self.kill_coordinator,
            self.move,
            self.pin,
            self.drain,
        ]
        (fault,) = self.random.choices(faults, [4, 3, 2, 5, 1, 1])
        with contextlib.suppress(fl.FeedlineError, psutil.NoSuchProcess, IndexError):
            self.done[fault() or fault.__name__] += 1

    def later(self, longest, action):
        self.timers.append(threading.Timer(self.random.uniform(0, longest), action))
        self.timers[-1].start()

    def kill_worker(self):
        self.random.choice(self.workers).children()[0].kill()

    def freeze(self):
        pids = [self.coordinator.process.pid, *(each.pid for each in self.trainers)]
        workers = [child for each in self.workers for child in each.children()]
        victim = self.random.choice([*map(psutil.Process, pids), *workers * 2])
        victim.suspend()

        def thaw():
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.resume()

        self.later(self.random.choice([0.5, 2, 2, 12]), thaw)

    def kill_coordinator(self):
        def move_meanwhile():
            with contextlib.suppress(fl.FeedlineError):
                self.move()

        self.later(0, move_meanwhile)
        self.timers[-1].join(self.random.uniform(0, 0.006))
        self.coordinator.kill()
        if loses_state := self.random.random() < 0.3:
            self.erase_state()
        self.coordinator.start()
        return "kill_coordinator_and_state" if loses_state else None

    def erase_state(self):
        if not self.state.startswith("etcd://"):
            shutil.rmtree(self.state)
            return
        address, _, prefix = self.state.removeprefix("etcd://").partition("/")
        command = [program("etcdctl", "etcd"), "--endpoints", address, "del", "--prefix"]
        subprocess.run([*command, f"/{prefix}/"], capture_output=True, check=True)

    def move(self):
        if self.random.random() < 0.3:
            result = self.admin.rebalance("chaos")
        else:
            result = self.admin.reassign(
                "chaos", self.random.randrange(6), rank=self.random.randrange(WORLD)
            )
        if not result["changed"]:
            raise fl.RefusedError("it was already there")

    def pin(self):
        self.admin.reassign("chaos", self.random.randrange(6), worker=self.random.choice("abc"))

    def drain(self):
        name = self.random.choice("abc")
        self.admin.drain(name)
        wait_until(lambda: self.undrain(name))

    def undrain(self, name):
        with contextlib.suppress(fl.UnavailableError, fl.WaitTimeoutError):
            with contextlib.suppress(fl.NotFoundError):
                self.admin.undrain(name)
            return True


# With a third of the data set in each cache, batches come in parts.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "cache"), [("sqlite", "0"), ("etcd", "110KB")], indirect=["state"]
)
def test_no_sample_is_lost_repeated_or_changed(servers, folder, load, state, cache):
    coordinator = servers.coordinator("--state", state)
    workers = servers.workers(coordinator, *"abc", env={"FEEDLINE_CACHE_BYTES": cache})
    undisturbed = forever(load(SIZE, BATCH * WORLD, [fl.ops.RandomResizedCrop(SIDE)], world_size=1))
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [sys.executable, "-c", TRAINER, folder(SIZE), coordinator.address]
        trainers = [
            stack.enter_context(subprocess.Popen([*command, str(r)], **pipes)) for r in range(WORLD)
        ]
        for trainer in trainers:
            stack.callback(trainer.kill)
        admin = stack.enter_context(fl.Admin(coordinator.address, timeout=8))
        chaos = Chaos(coordinator, workers, trainers, admin, state)
        samples, striking = 0, threading.Thread()
        striking.start()
        # The ranks keep step with each other, as an all-reduce makes them, while faults strike.
        for step in itertools.count(1):
            for trainer in trainers:
                print(file=trainer.stdin)
            got, batch = (
                [json.loads(each.stdout.readline()) for each in trainers],
                next(undisturbed),
            )
            rows = zip(
                batch.ids.tolist(),
                batch["label"].tolist(),
                map(zlib.crc32, batch["image"]),
                strict=True,
            )
            assert {(epoch, number) for epoch, number, _ in got} == {(batch.epoch, batch.step)}
            assert sorted(tuple(row) for *_, each in got for row in each) == sorted(rows)
            samples += len(batch.ids)
            if step % 25 == 0 and not striking.is_alive():
                if chaos.done.total() >= FAULTS:
                    break
                striking = threading.Thread(target=chaos.strike)
                striking.start()
        for timer in chaos.timers:
            timer.cancel()
    print(f"\n{chaos.done.total()} faults: {dict(chaos.done)}")
    print(f"{samples:,} samples compared: 0 lost, repeated or changed")
