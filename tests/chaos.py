"""Trainers that keep step with each other, and the faults that strike them and their service."""

import collections
import contextlib
import json
import pickle
import random
import shutil
import subprocess
import sys
import threading
import zlib

import numpy as np
import psutil

import feedline as fl
from programs import program
from support import wait_until

SHARDS = 12


def rows_of(batch):
    """Each sample's id, and a checksum of all its fields."""
    columns = list(batch.values())
    return [
        [sample_id, zlib.crc32(b"".join(np.asarray(each[row]).tobytes() for each in columns))]
        for row, sample_id in enumerate(batch.ids.tolist())
        if batch.valid[row]
    ]


class Trainers:
    def __init__(self, pipeline, address, folder):
        self._pipeline, self._address, self._path = pipeline, address, folder / "trainer.pickle"
        self.processes = []

    def start(self, count, options, state):
        self._path.write_bytes(pickle.dumps((self._pipeline, options, state)))
        command = [sys.executable, __file__, self._path, self._address, str(count)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.processes = [subprocess.Popen([*command, str(n)], **pipes) for n in range(count)]

    def step(self):
        """Each rank's epoch, rows and checkpoint. They wait for each other, as in an all-reduce."""
        for each in self.processes:
            print(file=each.stdin)
        lines = [each.stdout.readline() for each in self.processes]
        assert all(lines), "a trainer has ended"
        return list(map(json.loads, lines))

    def kill(self):
        for each in self.processes:
            each.kill()
            each.communicate()


def _serve(request):
    return None


class Chaos:
    def __init__(self, seed, coordinator, workers, trainers, admin, state, relays, disk, store):
        self.random, self.relays, self.disk = random.Random(seed), relays, disk
        self.coordinator, self.workers, self.trainers = coordinator, workers, trainers
        self.admin, self.state, self.store = admin, state, store
        self.done = collections.Counter()
        self.timers = []
        self.is_resume_due, self.restarting = False, threading.Lock()
        self.is_over, self.watcher = (
            threading.Event(),
            threading.Thread(target=self.keep_coordinator_up),
        )
        self.watcher.start()

    def strike(self):
        """Counts a fault only if it happened."""
        faults = [
            self.kill_worker,
            self.freeze,
            self.kill_coordinator,
            self.move,
            self.pin,
            self.drain,
            self.kill_child,
            self.cut_network,
            self.fill_disk,
            self.resume,
            self.fail_store,
        ]
        weights = [4, 3, 2, 5, 1, 1, 2, 3, 2 * bool(self.disk), 2, 8 * bool(self.store)]
        (fault,) = self.random.choices(faults, weights)
        with contextlib.suppress(fl.FeedlineError, psutil.NoSuchProcess, IndexError):
            self.done[fault() or fault.__name__] += 1

    def later(self, longest, action):
        self.timers.append(threading.Timer(self.random.uniform(0, longest), action))
        self.timers[-1].start()

    def kill_worker(self):
        self.random.choice(self.workers).children()[0].kill()

    def kill_child(self):
        """One that runs users' code or a decoder."""
        self.random.choice(self.random.choice(self.workers).children()[0].children(True)).kill()

    def resume(self):
        self.is_resume_due = True

    def cut_network(self):
        relay, how = self.random.choice(self.relays), self.random.choice(["cut", "stalled"])
        setattr(relay, how, True)
        self.later(self.random.choice([0.5, 2, 2, 12]), lambda: setattr(relay, how, False))

    def fill_disk(self):
        """Then a worker has to build its indexes again, and the coordinator to store a move."""
        for index in [
            *self.disk.glob("indexes/*.index"),
            *self.disk.glob("indexes/[pr]*/**/*[0-9a-f]"),
        ]:
            with contextlib.suppress(OSError):
                index.unlink()
        with contextlib.suppress(OSError), open(self.disk / "filler", "ab", 0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        self.later(4, lambda: (self.disk / "filler").unlink(missing_ok=True))
        with contextlib.suppress(fl.FeedlineError, psutil.NoSuchProcess, IndexError):
            self.kill_worker()
            self.move()

    def fail_store(self):
        """It refuses some or all requests for a while, or loses pieces of the shared index."""
        pieces = [key for key in list(self.store.objects) if key.startswith("index/")]
        if pieces and self.random.random() < 0.4:
            for key in self.random.sample(pieces, -(-len(pieces) // 3)):
                del self.store.objects[key]
            self.kill_worker()
            return "lose_pieces"
        share, status = self.random.choice([0.3, 1]), self.random.choice([500, 503])
        self.store.refusal = lambda _: random.random() < share and (status, "SlowDown")
        self.later(
            self.random.choice([0.5, 2, 12]), lambda: vars(self.store).update(refusal=_serve)
        )
        return None

    def keep_coordinator_up(self):
        """It ends if it cannot store its state. This starts it again, as Kubernetes would."""
        while not self.is_over.wait(0.1):
            with self.restarting, contextlib.suppress(AssertionError):  # The disk may be full.
                if self.coordinator.process.poll() is not None:
                    self.coordinator.kill()
                    self.coordinator.start()

    def close(self):
        self.is_over.set()
        for timer in self.timers:
            timer.cancel()
        if self.store:
            self.store.refusal = _serve
        self.watcher.join()

    def freeze(self):
        pids = [self.coordinator.process.pid, *(each.pid for each in self.trainers.processes)]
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
        with self.restarting:
            self.coordinator.kill()
            if loses_state := self.random.random() < 0.3:
                self.erase_state()
        wait_until(lambda: self.coordinator.process.poll() is None)
        return "kill_coordinator_and_state" if loses_state else None

    def erase_state(self):
        if not self.state.startswith("etcd://"):
            shutil.rmtree(self.state, ignore_errors=True)
            return
        address, _, prefix = self.state.removeprefix("etcd://").partition("/")
        command = [program("etcdctl", "etcd"), "--endpoints", address, "del", "--prefix"]
        subprocess.run([*command, f"/{prefix}/"], capture_output=True, check=True)

    def move(self):
        if self.random.random() < 0.3:
            result = self.admin.rebalance("chaos")
        else:
            result = self.admin.reassign(
                "chaos",
                self.random.randrange(SHARDS),
                rank=self.random.randrange(len(self.trainers.processes)),
            )
        if not result["changed"]:
            raise fl.RefusedError("it was already there")

    def pin(self):
        self.admin.reassign(
            "chaos", self.random.randrange(SHARDS), worker=self.random.choice("abc")
        )

    def drain(self):
        name = self.random.choice("abc")
        self.admin.drain(name)
        wait_until(lambda: self.undrain(name))

    def undrain(self, name):
        with contextlib.suppress(fl.UnavailableError, fl.WaitTimeoutError):
            with contextlib.suppress(fl.NotFoundError):
                self.admin.undrain(name)
            return True


def train(path, address, world_size, rank):
    with open(path, "rb") as file:
        pipeline, options, state = pickle.load(file)
    options |= {"job": "chaos", "num_shards": SHARDS, "transport": ["shm", "grpc"][int(rank) % 2]}
    ranks = {"rank": int(rank), "world_size": int(world_size)}
    with fl.Loader(pipeline, address=address, **ranks, **options) as loader:
        if state:
            loader.load_state_dict(state)
        for _, batch in zip(sys.stdin, loader.stream(), strict=False):
            print(json.dumps([batch.epoch, rows_of(batch), loader.state_dict()]), flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
