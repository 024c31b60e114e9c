import itertools
import time

import pytest

import feedline as fl
from feedline.loader.transport.membership import Membership
from support import forever, patched, slow_disk, summary, wait_until


@pytest.fixture
def admin(server):
    with fl.Admin(server.address) as client:
        yield client


@pytest.fixture
def job(request):
    return request.node.name


def owners(admin, job):
    return [shard["rank"] for shard in admin.assignment(job)["shards"]]


def ids(streams, steps):
    return [[next(each).ids.tolist() for each in streams] for _ in range(steps)]


def test_a_move_starts_at_the_step_that_it_reports(ranks, admin, job):
    loaders = ranks(2, 34, 4, job=job, num_shards=4, max_batch_size=6, shuffle=False)
    slow, fast = map(forever, loaders)
    ids([slow], 1), ids([fast], 2)
    result = admin.reassign(job, 1, rank=0)
    assert (result["changed"], result["start"]) == (True, {"epoch": 0, "position": 16, "step": 2})
    assert admin.reassign(job, 1, rank=0) == result | {"changed": False}
    assert ids([slow], 1) == [[[8, 10, 12, 14]]]
    first, second = next(slow), next(fast)
    assert (first.ids.tolist(), second.ids.tolist()) == ([16, 17, 18, 20, 21, 22], [19, 23])
    assert (first.weight, second.weight) == (1.5, 0.5)
    assert owners(admin, job) == [0, 0, 0, 1]
    assert admin.rebalance(job)["start"]["step"] == 3
    assert ids([slow, fast], 1) == [[[24, 26, 28, 30], [25, 27, 29, 31]]]


def test_a_move_returns_only_once_its_ranks_have_heard_of_it(ranks, admin, job, monkeypatch):
    apply, heard = Membership._apply, []

    def late(self, view):
        if view.moves:
            time.sleep(0.3)  # A slow network.
            heard.append(self)
        apply(self, view)

    monkeypatch.setattr(Membership, "_apply", late)
    ids(list(map(forever, ranks(2, 34, 4, job=job, max_batch_size=8))), 1)
    admin.reassign(job, 1, rank=0)
    assert len(set(heard)) == 2


def test_a_rewind_sees_the_same_owners_and_a_move_starts_above_it(ranks, admin, job):
    loaders = ranks(2, 34, 4, job=job, max_batch_size=8)
    before = [list(map(summary, each)) for each in loaders]
    for loader in loaders:
        loader.set_epoch(0)
    assert admin.reassign(job, 1, rank=0)["start"] == {"epoch": 1, "position": 0, "step": 0}
    assert [list(map(summary, each)) for each in loaders] == before
    assert [sum(len(batch.ids) for batch in each) for each in loaders] == [34, 0]


@pytest.mark.parametrize(
    ("shard", "target", "message"),
    [
        (1, {"rank": 0}, r"headroom .* Loader\(max_batch_size=8\)"),
        (2, {"rank": 0}, "no shard 2"),
        (1, {"rank": 2}, "no rank 2"),
        (1, {"worker": "nobody"}, "no worker 'nobody'"),
    ],
)
def test_a_move_that_cannot_be_made_changes_nothing(ranks, admin, job, shard, target, message):
    ids(list(map(forever, ranks(2, 34, 4, job=job))), 1)
    before = admin.assignment(job)
    with pytest.raises(fl.FeedlineError, match=message):
        admin.reassign(job, shard, **target)
    assert admin.assignment(job) == before


def test_a_move_needs_every_rank(load, admin, job):
    len(load(34, 4, rank=0, world_size=2, job=job, max_batch_size=8))
    with pytest.raises(fl.RefusedError, match="rank 1 has not joined"):
        admin.reassign(job, 0, rank=1)


def test_jobs_show_each_ranks_progress_and_end_with_their_ranks(ranks, admin, job):
    def progress():
        found = [each["ranks"] for each in admin.jobs() if each["name"] == job]
        return [
            (r["progress"]["next"]["step"], r["progress"]["samples"])
            for each in found
            for r in each
        ]

    loaders = ranks(2, 34, 4, job=job)
    ids([forever(loaders[0])], 1), ids([forever(loaders[1])], 3)
    wait_until(lambda: progress() == [(1, 4), (3, 12)])
    for loader in loaders:
        loader.close()
    wait_until(lambda: not progress())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"seed": 1}, "seed: 1 against 0"),
        ({"batch_size": 3}, "batch_size"),
        ({"ops": []}, "pipeline"),
    ],
)
def test_ranks_that_disagree_are_told_the_field(load, job, change, field):
    options = {"batch_size": 4, "world_size": 2, "job": job}
    first = load(34, rank=0, **options)
    len(first)
    with pytest.raises(fl.JobError, match=field):
        len(load(34, rank=1, **options | change))
    assert len(list(first)) == 5


def test_unnamed_runs_never_disturb_each_other(load):
    one, other, third = (load(34, size, rank=0, world_size=2) for size in (4, 4, 5))
    assert list(map(summary, one)) == list(map(summary, other))
    assert (len(list(third)), len(list(one))) == (4, 5)


def test_a_restarted_rank_follows_the_moves_and_turns_its_old_self_away(load, ranks, admin, job):
    options = {"job": job, "max_batch_size": 8}
    old, other = ranks(2, 34, 4, **options)
    len(old), len(other)
    admin.reassign(job, 1, rank=0)
    assert sum(len(batch.ids) for batch in load(34, 4, rank=0, world_size=2, **options)) == 34
    with pytest.raises(fl.JobError, match="taken over"):
        wait_until(lambda: not list(old))


def test_ranks_that_make_new_loaders_at_their_own_pace_keep_the_same_moves(load, admin, job):
    def fresh(rank):
        return load(34, 4, rank=rank, world_size=2, job=job, max_batch_size=8)

    first, slow = fresh(0), fresh(1)
    len(first), len(slow)
    admin.reassign(job, 1, rank=0)
    first.close()
    with fresh(0) as second:
        assert sum(len(batch.ids) for batch in second) == 34
    slow.close()
    assert sum(len(batch.ids) for batch in fresh(1)) == 0


def test_a_restart_of_all_ranks_may_change_the_size(ranks, admin, job):
    for loader in ranks(2, 34, 4, job=job):
        with loader:
            len(loader)
    assert [len(each) for each in ranks(3, 34, 4, job=job)] == [3, 3, 3]
    assert owners(admin, job) == [0, 1, 2]


def served_by(loader, batches, steps=300):
    """The workers that make the next steps."""
    before = loader.stats()["workers"]
    list(itertools.islice(batches, steps))
    return {name for name, now in loader.stats()["workers"].items() if now != before.get(name)}


@pytest.mark.slow
def test_workers_join_are_pinned_and_drain(servers, load):
    coordinator = servers.coordinator()
    servers.worker(coordinator, "a")
    loader = load(34, 4, address=coordinator.address, job="j", num_shards=2)
    batches = forever(loader)
    with fl.Admin(coordinator.address) as admin:
        assert served_by(loader, batches) == {"a"}
        with pytest.raises(fl.RefusedError, match="last worker"):
            admin.drain("a")
        servers.worker(coordinator, "b")
        wait_until(lambda: served_by(loader, batches) == {"a", "b"})
        assert admin.reassign("j", 0, worker="b")["changed"]
        wait_until(lambda: served_by(loader, batches) == {"b"})
        assert admin.drain("b", wait=True)["state"] == "drained"
        wait_until(lambda: served_by(loader, batches) == {"a"})
        with pytest.raises(fl.RefusedError, match="drained"):
            admin.reassign("j", 0, worker="b")
        admin.undrain("b")
        admin.rebalance("j")
        wait_until(lambda: served_by(loader, batches) == {"a", "b"})


@pytest.mark.slow
def test_a_ranks_own_host_comes_first(servers, load, monkeypatch):
    coordinator = servers.coordinator()
    starting = [
        servers.worker(coordinator, host, env={"FEEDLINE_HOST": host}, wait=False)
        for host in ("h0", "h1", "a-pool")
    ]
    for each in starting:
        each.wait_ready()
    for rank in range(2):
        monkeypatch.setenv("FEEDLINE_HOST", f"h{rank}")
        len(load(34, 4, address=coordinator.address, job="j", rank=rank, world_size=2))
    with fl.Admin(coordinator.address) as admin:
        shards = admin.assignment("j")["shards"]
    assert [(s["samples"], s["workers"]) for s in shards] == [
        (17, ["h0", "a-pool"]),
        (17, ["h1", "a-pool"]),
    ]


@pytest.mark.alone
def test_a_slow_worker_sheds_its_steps(servers, load, tmp_path):
    coordinator = servers.coordinator()
    servers.worker(coordinator, "a-slow", env=patched(tmp_path, slow_disk(0.3)))
    servers.worker(coordinator, "fast")
    loader = load(34, 4, address=coordinator.address)
    expected = list(map(summary, itertools.islice(forever(load(34, 4)), 500)))
    assert list(map(summary, itertools.islice(forever(loader), 500))) == expected
    assert loader.stats()["workers"]["fast"]["steps"] > 480


def test_replicas_get_the_same_batches_and_move_together(ranks, admin, job):
    options = {"num_shards": 4, "max_batch_size": 6, "shuffle": False}
    loaders = ranks(4, 34, 4, job=job, replicas=2, **options)
    streams = [each.stream() for each in loaders]
    assert [(each.rank, each.world_size, len(each)) for each in loaders[3:]] == [(3, 4, 5)]
    assert ids(streams, 1) == [[[0, 2, 4, 6]] * 2 + [[1, 3, 5, 7]] * 2]
    ahead = next(streams[1])
    assert admin.reassign(job, 0, rank=3)["start"]["step"] == 2
    assert owners(admin, job) == [2, 2, 0, 2]
    assert summary(next(streams[0])) == summary(ahead)
    ids(streams[2:], 1)
    first, second, third, fourth = (summary(next(each)) for each in streams)
    assert (first, third) == (second, fourth)
    assert (first[2], first[4], third[2]) == ([18, 22], 0.5, [16, 17, 19, 20, 21, 23])
    admin.rebalance(job)
    assert owners(admin, job) == [0, 2, 0, 2]
    with pytest.raises(fl.SpecError, match="replicas=3 does not divide the 4 ranks"):
        ranks(4, 34, 4, replicas=3)


def test_a_mixture_has_each_sample_once_through_a_move(ranks, load, folder, admin, job):
    parts = [fl.sources.ImageFolder(folder(count)) for count in (7, 34)]
    pipeline = fl.Pipeline(fl.sources.Mix([parts[0].repeat(2), parts[1].balance()], [1, 1], 40))
    streams = [each.stream() for each in ranks(2, pipeline, 4, job=job, max_batch_size=8)]
    batches = [next(each) for _ in range(3) for each in streams]
    admin.reassign(job, 1, rank=0)
    batches += [next(each) for _ in range(7) for each in streams]

    def pixels(made):
        rows = ((b.epoch, n, b["image"][row]) for b in made for row, n in enumerate(b.ids))
        return sorted((epoch, int(n), image.tobytes()) for epoch, n, image in rows)

    assert pixels(batches) == pixels(itertools.islice(load(pipeline, 40).stream(), 2))
