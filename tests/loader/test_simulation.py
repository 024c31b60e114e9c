"""The Loader's two state machines, as they are, under a seeded clock with no socket or thread.

Workers are slow, stall, die, refuse, fail for a while and are reassigned. Shards move. The program
breaks out of loops, jumps, loads checkpoints and is interrupted.
"""

import collections
import heapq
import itertools
import random

import pytest

import feedline as fl
from feedline.loader import progress, scheduler, workers
from feedline.loader.cursor import Cursor, Order, Schedule, Steps
from feedline.loader.machine import Transitions
from feedline.loader.progress import Progress
from feedline.loader.scheduler import Cancel, Delivery, Reply, Scheduler, Send
from feedline.loader.workers import Connect, Disconnect
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec

STEP, STEPS, SHARDS = 4, 9, 4
SCHEDULE = Schedule(Order(0, True, 0), Steps(STEP * STEPS, STEP, 1, "partial"))
START = Cursor.of(0, 0, SCHEDULE, SCHEDULE)
SPEC = JobSpec(
    world_size=1, num_shards=SHARDS, global_batch_size=STEP, max_batch_size=STEP, shuffle=True
)
SEEDS = range(30)


class Interrupted(Exception):
    pass


class Cluster:
    """Stands where the Fetcher, its links and their workers do."""

    def __init__(self, seed):
        self.random, self.now, self.is_stormy = random.Random(seed), 0.0, True
        self.has_caches = seed % 3 == 0
        self.all = [
            Endpoint(name=f"w{n}", address=f"a{n}", host="far", has_cache=self.has_caches)
            for n in range(4)
        ]
        self.workers, self.standby = self.all[: 1 + seed % 3], self.all[3:]
        self.shards = tuple(range(SHARDS))
        self.scheduler = Scheduler(SPEC, "here", self, lambda _: self.shards)
        # Each worker's open stream, which is the set of its unanswered requests.
        self.streams, self.events, self.numbers = {}, [], itertools.count()

    def chance(self, share):
        return self.is_stormy and self.random.random() < share

    def later(self, seconds, worker, what):
        entry = self.now + seconds, next(self.numbers), worker, self.streams[worker], what
        heapq.heappush(self.events, entry)

    def obey(self):
        while self.scheduler.commands:
            match self.scheduler.commands.popleft():
                case Connect(worker):
                    assert worker not in self.streams
                    self.streams[worker] = set()
                    refusal = fl.AccessError("no") if self.chance(0.05) else "opened"
                    self.later(self.random.random() / 20, worker, refusal)
                case Disconnect(worker):
                    del self.streams[worker]
                case Cancel(worker, ids):
                    assert set(ids) == self.streams[worker]
                case Send(worker, request):
                    assert request.id not in self.streams[worker]
                    assert len(self.streams[worker]) < worker.credit
                    self.streams[worker].add(request.id)
                    seconds = 30 if self.chance(0.02) else self.random.expovariate(50)
                    death = fl.UnavailableError("it died")
                    self.later(seconds, worker, death if self.chance(0.03) else request)

    def happen(self):
        """The next event, or a poll's timeout."""
        if not self.events or self.events[0][0] > self.now + 0.05:
            self.now += 0.05
            return
        at, _, worker, stream, what = heapq.heappop(self.events)
        self.now = max(self.now, at)
        if self.streams.get(worker) is not stream:
            return
        if isinstance(what, str):
            self.scheduler.workers.opened(worker)
        elif isinstance(what, Exception):
            self.scheduler.lost(worker, what, True, self.now)
        else:
            stream.remove(what.id)
            self.scheduler.answered(worker, self.reply_to(what), self.now, self.now)
        self.obey()

    def reply_to(self, request):
        response = pb.BatchResponse(
            request_id=request.id, credit=3, rows=[STEP] * (len(request.bounds) - 1), size=64
        )
        response.cacheable_share = 0.4 * self.has_caches
        if self.chance(0.05):
            response.error.message = "the disk is away"
            return Reply(response, fl.UnavailableError(response.error.message), request)
        return Reply(response, None, request)

    def take(self, cursor, following):
        machine, began = self.scheduler, self.now
        machine.seek(cursor)
        self.obey()
        while not (machine.ready or machine.first_replies):
            assert self.now - began < 120, machine.trouble()
            if self.chance(0.01):
                raise Interrupted
            if not machine.workers.any_open and machine.refusal(False):
                raise Interrupted
            machine.dispatch(self.now)
            machine.hedge(self.now)
            self.obey()
            self.happen()
        if not machine.ready:
            run = machine.take_run(self.now)
            self.obey()
            machine.add_ready(self.steps_in(run))
        return machine.hand_out(following)

    def steps_in(self, run):
        """From what the workers were really asked, and not from what the scheduler believes."""
        asks = [reply.payload for reply in run.replies]
        assert [request.part.index for request in asks] == list(
            range(max(len(asks[0].part.homes), 1))
        )
        ((epoch, bounds, shards),) = {(a.epoch, tuple(a.bounds), tuple(a.shards)) for a in asks}
        for start, stop in itertools.pairwise(bounds):
            yield Delivery({"made": (epoch, start, stop, shards)}, [], run.shards)

    def stir(self):
        if self.chance(0.05):
            self.workers = self.random.sample(self.all[:3], self.random.randint(1, 3))
        if self.chance(0.02):
            self.shards = tuple(sorted(self.random.sample(range(SHARDS), 2)))
        for _ in range(2 * self.chance(0.01)):
            self.scheduler.reset()
            self.obey()


class Program:
    """A trainer, which counts steps for itself, from the first of epoch 0."""

    def __init__(self, seed):
        self.random, self.cluster, self.progress = (
            random.Random(-seed),
            Cluster(seed),
            Progress(START),
        )
        self.next, self.delivered = 0, 0

    def loop(self):
        began = self.next
        for _ in range(self.random.choice([1, 1, 2])):  # Some frameworks make one to look at it.
            iterator = self.progress.iterate()
        if self.random.random() < 0.1:  # An iterator that has given nothing goes along.
            self.jump()
            began = self.next
        while True:
            if self.random.random() < 0.03 and self.next != began:  # A `break`.
                if self.next > began + 1 and self.random.random() < 0.5:
                    self.next += -self.next % STEPS
                    self.progress.iterate()
                    return
                self.jump()
                with pytest.raises(fl.FeedlineError, match="out of date"):
                    self.progress.step_for(iterator)
                return
            if self.step(iterator) and self.next % STEPS == 0:
                self.progress.exhaust(iterator)
                return

    def stream(self):
        """It goes on from the last batch, even that of a loop which was left."""
        if self.random.random() < 0.5:
            iterator = self.progress.iterate()
            if self.random.random() < 0.5:
                self.step(iterator)
        goal = self.delivered + self.random.randint(1, 2 * STEPS)
        while self.delivered < goal:
            self.step(None)

    def step(self, iterator):
        self.cluster.stir()
        progress = self.progress
        cursor = progress.step_for_stream() if iterator is None else progress.step_for(iterator)
        try:
            delivery = self.cluster.take(cursor, cursor.advanced())
        except Interrupted:
            return False
        epoch, step = divmod(self.next, STEPS)
        wanted = epoch, step * STEP, (step + 1) * STEP, self.cluster.shards
        assert delivery.columns["made"] == wanted
        self.progress.advance(cursor.advanced())
        self.next, self.delivered = self.next + 1, self.delivered + 1
        return True

    def jump(self):
        self.next = self.random.randrange(100 * STEPS)
        epoch, step = divmod(self.next, STEPS)
        if step and self.random.random() < 0.5:
            self.progress.set_epoch(epoch, step)
            return
        self.progress.load(START.restored(START.at(epoch, step).to_state("f"), "f"))
        for _ in range(self.random.randrange(3)):
            self.progress.set_epoch(epoch, 0)

    def resume_at_an_epochs_end(self):
        """As a loop does that saved on an epoch's last batch, and names that epoch again."""
        epoch = self.random.randrange(2, 100)
        self.progress.load(START.at(epoch))
        for _ in range(self.random.randint(1, 2)):
            self.progress.set_epoch(epoch - 1, 0)
        self.next = epoch * STEPS
        match self.random.randrange(4):
            case 0:
                assert self.progress.iterate() is None
            case 1:
                self.progress.set_epoch(epoch, 0)
            case 2:
                self.progress.set_epoch(epoch + 1, 0)
                self.next += STEPS
            case 3:
                self.jump()

    def run(self):
        while self.delivered < 300:
            self.random.choice(
                [self.loop] * 6 + [self.stream, self.jump, self.resume_at_an_epochs_end]
            )()


@pytest.fixture(scope="module")
def seen():
    """Runs every seed, each of which checks every step, and gives the transitions that came up."""
    found, after = collections.defaultdict(set), Transitions.after

    def noting(table, state, event):
        found[table].add((state, event))
        return after(table, state, event)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transitions, "after", noting)
        for seed in SEEDS:
            Program(seed).run()
    return found


@pytest.mark.parametrize(
    "table", [progress.LOOP, progress.RESUME, scheduler.QUEUE, workers.WORKER, scheduler.REQUEST]
)
def test_each_step_comes_once_and_in_order_through_every_transition(seen, table):
    assert seen[table] == {(state, event) for state, row in table.table.items() for event in row}


def test_a_step_of_another_place_would_be_caught(monkeypatch):
    def trusting(self, cursor, seek=Scheduler.seek):
        self._head = cursor
        seek(self, cursor)

    monkeypatch.setattr(Scheduler, "seek", trusting)
    with pytest.raises(AssertionError):
        Program(1).run()


def test_a_stalled_worker_delays_a_step_by_far_less_than_its_stall():
    cluster, cursor = Cluster(1), START
    cluster.is_stormy = False
    for _ in range(50):
        cluster.take(cursor, cursor := cursor.advanced())
    stalled = next(worker for worker, asks in cluster.streams.items() if asks)
    cluster.events = [event for event in cluster.events if event[2] is not stalled]
    heapq.heapify(cluster.events)
    began = cluster.now
    for _ in range(200):
        cluster.take(cursor, cursor := cursor.advanced())
    assert cluster.now - began < 5
