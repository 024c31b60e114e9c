"""The coordinator's decisions and the ranks' Ownership, as they are, under a seeded scheduler.

Messages are delayed and lost with their connections. The coordinator dies at any moment, even
inside a write, and sometimes loses its store. Ranks run at their own pace, rewind and restart.
"""

import collections
import contextlib
import random

import pytest

import feedline as fl
from feedline.loader.ownership import Ownership
from feedline.v1 import coordinator_pb2 as pb
from feedline_server.coordinator import moves, ranks
from feedline_server.coordinator.records import State
from support import AUGMENT

WORLD, SHARDS, STEP, STEPS = 3, 6, 6, 5
SPEC = pb.JobSpec(
    pipeline=fl.Pipeline(fl.sources.ImageFolder("/data"), AUGMENT).to_proto(),
    world_size=WORLD,
    num_shards=SHARDS,
    global_batch_size=STEP,
    max_batch_size=STEP,
)


class Crash(Exception):
    pass


class Connection:
    def __init__(self, first):
        self.first, self.joined = first, False
        self.reports, self.views = collections.deque([first]), collections.deque()


class Rank:
    def __init__(self, number, session, step=0):
        self.number, self.session, self.step = number, session, step
        # What a dead process delivered is only known through the checkpoint that it left.
        self.first_step = step
        self.ownership = Ownership(number, WORLD, SHARDS)
        self.connection = None

    def place(self, later=0):
        epoch, step = divmod(self.step + later, STEPS)
        return epoch, step * STEP, step


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loses_store = seed % 2
        self.now, self.disk, self.made = 0.0, {}, 0
        self.state = State([], self.journal, self.now)
        self.ranks = [Rank(number, "first") for number in range(WORLD)]
        # For each step, the shards that each rank delivered.
        self.delivered = collections.defaultdict(dict)

    def run(self, events=4000):
        actions = {
            self.deliver: 25, self.hear: 25, self.tell: 15, self.learn: 25, self.report: 8,
            self.connect: 10, self.move: 6, self.tick: 2, self.rewind: 1, self.disconnect: 1,
            self.crash: 0.7, self.restart_rank: 0.2,
        }  # fmt: skip
        for action in self.random.choices(list(actions), list(actions.values()), k=events):
            try:
                action(self.random.choice(self.ranks))
            except Crash:
                self.crash(None)
        return self

    def journal(self, facts):
        dies = self.random.random() < 0.03
        if dies and self.random.random() < 0.5:
            raise Crash
        for fact in facts:
            self.disk[fact.key] = fact.record.SerializeToString(), type(fact.record)
            if fact.deleted:
                del self.disk[fact.key]
        if dies:
            raise Crash

    def replayed(self):
        records = [kind.FromString(data) for data, kind in self.disk.values()]
        return State(records, self.journal, self.now)

    def deliver(self, rank):
        point = rank.place()[:2]
        if rank.ownership.generation and not rank.ownership.is_fenced(point):
            shards = rank.ownership.shards_at(point)
            rank.ownership.deliver(point, rank.place(1))
            step = self.delivered[rank.step]
            assert step.setdefault(rank.number, shards) == shards, "a step changed on a rewind"
            owned = sorted(shard for each in step.values() for shard in each)
            assert len(owned) == len(set(owned)), "a position has two owners"
            assert len(step) < WORLD or owned == list(range(SHARDS)), "a position has no owner"
            rank.step += 1

    def rewind(self, rank):
        rank.step = max(rank.first_step, rank.step + self.random.randint(-7, 2))

    def restart_rank(self, rank):
        # Alone, and without the store, it could not learn the moves that only it knew of.
        others_live = all(each.connection and each.connection.joined for each in self.ranks)
        if others_live and not self.loses_store:
            self.disconnect(rank)
            step = max([n + 1 for n, step in self.delivered.items() if rank.number in step] or [0])
            self.ranks[rank.number] = Rank(rank.number, str(self.random.random()), step)
            self.connect(self.ranks[rank.number])
            self.hear(self.ranks[rank.number])

    def connect(self, rank):
        if rank.connection is None:
            known = {"generation": rank.ownership.generation, "moves": rank.ownership.moves}
            join = pb.Join(
                job="j", spec=SPEC, rank=rank.number, session=rank.session, host="h", **known
            )
            rank.connection = Connection(pb.RankReport(join=join, fence=rank.ownership.fence))

    def disconnect(self, rank):
        if connection := rank.connection:
            rank.connection = None
            if self.random.random() < 0.7:  # Otherwise the coordinator has not noticed yet.
                ranks.disconnect(self.state, connection.first.join, connection, self.now)

    def report(self, rank):
        if rank.connection:
            rank.connection.reports.append(pb.RankReport(fence=rank.ownership.fence))

    def hear(self, rank):
        if (connection := rank.connection) and connection.reports:
            join = connection.first.join
            try:
                if not connection.joined:
                    ranks.join(self.state, join, connection, self.now, self.now)
                    connection.joined = True
                ranks.report(self.state, join, connection, connection.reports.popleft(), self.now)
            except fl.UnavailableError:
                rank.connection = None

    def tell(self, rank):
        if (connection := rank.connection) and connection.joined:
            first = connection.first
            with contextlib.suppress(fl.UnavailableError):
                connection.views.append(ranks.view(self.state, first.join, connection, first.fence))

    def learn(self, rank):
        if rank.connection and rank.connection.views:
            epoch, position, step = rank.place()
            place = pb.Place(epoch=epoch, position=position, step=step)
            rank.ownership.apply(rank.connection.views.popleft(), place)
            self.made = max(self.made, len(rank.ownership.moves))
            self.report(rank)

    def move(self, rank):
        wanted = {self.random.randrange(SHARDS): rank.number}
        if self.random.random() < 0.15:
            wanted = {shard: shard % WORLD for shard in range(SHARDS)}
        with contextlib.suppress(fl.RefusedError, fl.NotFoundError):
            job = moves.find_job(self.state, "j")
            moves.begin(self.state, job, wanted, False, str(self.random.random()), self.now)

    def tick(self, _):
        self.now += self.random.random() * 2
        ranks.expire(self.state, self.now)
        replayed = self.replayed().jobs
        assert {n: (j.record, j.owners) for n, j in replayed.items()} == {
            n: (j.record, j.owners) for n, j in self.state.jobs.items()
        }

    def crash(self, _):
        if self.loses_store and self.random.random() < 0.5:
            self.disk.clear()
        self.state = self.replayed()
        for rank in self.ranks:
            rank.connection = None


def simulate(seeds=300):
    return [Simulation(seed).run() for seed in range(seeds)]


@pytest.mark.slow
def test_each_position_has_exactly_one_owner():
    runs = simulate()
    assert sum(run.made for run in runs) > 1000
    assert sum(len(step) == WORLD for run in runs for step in run.delivered.values()) > 3000


def lowest_fence(monkeypatch):
    monkeypatch.setattr(
        moves, "start_of", lambda places: min(places, key=lambda p: (p.epoch, p.position))
    )


def fence_is_not_kept(monkeypatch):
    monkeypatch.setattr(Ownership, "is_fenced", lambda self, point: False)


def fence_forgets_rewinds(monkeypatch):
    monkeypatch.setattr(Ownership, "deliver", lambda self, point, following: None)


def lost_store_ends_fences(monkeypatch):
    view = ranks.view
    monkeypatch.setattr(
        ranks, "view", lambda state, join, on, held: view(state, join, on, pb.Fence())
    )


@pytest.mark.parametrize(
    "plant", [lowest_fence, fence_is_not_kept, fence_forgets_rewinds, lost_store_ends_fences]
)
def test_it_catches_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    # Without the ranks' own last check, which would turn some of these into errors.
    deliver = Ownership.deliver

    def unchecked(self, point, following):
        deliver(self, point, following)
        self._delivered = None

    monkeypatch.setattr(Ownership, "deliver", unchecked)
    with pytest.raises(AssertionError, match=r"owner|rewind"):
        simulate()
