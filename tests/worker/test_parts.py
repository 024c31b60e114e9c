"""Shuffled batches that come in parts, each from the worker whose cache has its samples."""

import collections
import itertools
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.v1.coordinator_pb2 import Endpoint
from feedline_server.coordinator.workers import for_shard
from feedline_server.ordering.sampler import homes_of
from support import (
    coco_file,
    encode,
    forever,
    patched,
    picture,
    share_of_hits,
    slow_disk,
    summary,
    totals,
    wait_until,
    write_files,
)

ops = fl.ops
COUNT = 120
# An entry for one of `picture`'s.
ENTRY = 3 * 40 * 30 + 400


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "set", {f"a/{n}.jpg": encode(picture(n)) for n in range(COUNT)})


def cache_of(entries):
    return f"--cache-bytes={entries * ENTRY}"


def steps(batches, count):
    return list(map(summary, itertools.islice(batches, count)))


def is_divided(loader):
    """A step counts for each worker that made any of it."""
    stats = loader.stats()
    return sum(each["steps"] for each in stats["workers"].values()) > 1.4 * stats["batches"]


def same_until_divided(ours, theirs):
    """Then as many steps again, all in parts."""
    streams, count = (forever(ours), forever(theirs)), 0

    def agree(count):
        assert steps(streams[0], count) == steps(streams[1], count)

    while not is_divided(ours):
        assert count < 20_000, "no batch came in parts"
        agree(40)
        count += 40
    agree(count)
    return agree


@pytest.mark.slow
def test_parts_come_to_the_same_batches(servers, load, tmp_path):
    source = coco_file(tmp_path, [[(1, 2, 20, 20)] * (n % 3) for n in range(23)])
    files = {f"{n}.jpg": encode(picture(n)) for n in range(23)}
    write_files(tmp_path, files | dict.fromkeys(["3.jpg", "7.jpg", "8.jpg"], b"no"))
    flags = "--workers=3", "--threads=1", "--allow-module=users_code"
    address, plain = servers.serve(cache_of(7), *flags).address, servers.serve(*flags[1:]).address
    crop, invert = ops.RandomIoUCrop(), ops.Map("users_code:invert")
    for pipeline, options in [
        ([crop], {"last_batch": "pad"}),
        ([crop], {"transport": "grpc", "bucket_by": "image"}),
        ([crop, ops.Resize((9, 9)), invert], {"rank": 1, "world_size": 2}),
        ([ops.Resize((40, 30))], {"last_batch": "drop"}),
    ]:
        ours, theirs = (
            load(fl.Pipeline(source, pipeline), 4, address=each, on_error="skip", **options)
            for each in (address, plain)
        )
        same_until_divided(ours, theirs)
        assert ours.stats()["skipped"] == theirs.stats()["skipped"] > 0
        ours.close()


@pytest.mark.slow
def test_the_first_bad_sample_of_a_batch_is_the_one_raised(servers, load, photos):
    write_files(photos, {f"a/{n}.jpg": b"no" for n in range(0, COUNT, 3)})

    def blamed(loader, epoch):
        loader.set_epoch(epoch)
        with pytest.raises(fl.SampleError) as raised:
            list(loader)
        return raised.value.sample_id

    ours = load(photos, 30, address=servers.serve(cache_of(40), "--workers=2").address)
    theirs = load(photos, 30)
    for epoch in range(40):
        assert blamed(ours, epoch) == blamed(theirs, epoch)
    assert sum(each["steps"] for each in ours.stats()["workers"].values()) > 50


@pytest.mark.slow
def test_caches_add_up_over_ranks_and_again_when_a_worker_is_added(servers, ranks, photos):
    coordinator = servers.coordinator()
    for name in "ab":
        servers.worker(coordinator, name, cache_of(COUNT // 3))
    streams = map(forever, ranks(2, photos, 12, address=coordinator.address, job="j"))
    batches = zip(*streams, strict=True)
    # Apart they would hit a third of the time.
    wait_until(lambda: share_of_hits(coordinator.address, batches) > 0.6)
    servers.worker(coordinator, "c", cache_of(COUNT // 3))
    wait_until(lambda: share_of_hits(coordinator.address, batches) > 0.82)


@pytest.mark.slow
def test_a_sweep_shares_its_parts(servers, load, photos):
    address = servers.serve(cache_of(COUNT // 2), "--workers=2").address
    loaders = [load(photos, 24, address=address) for _ in range(3)]
    streams = [*map(forever, loaders), forever(load(photos, 24))]
    for _ in range(600):
        first, *others = (summary(next(each)) for each in streams)
        assert others == [first] * 3
    assert all(map(is_divided, loaders))
    wait_until(lambda: totals(address, "shared_samples") > totals(address, "samples") / 2)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_another_worker_makes_the_part_of_one_that_fails(servers, load, photos, fault):
    server = servers.serve(cache_of(COUNT // 3), "--workers=3")
    ours = load(photos, 12, address=server.address)
    agree = same_until_divided(ours, load(photos, 12))
    getattr(server.children()[0], fault)()
    agree(500)


@pytest.mark.alone
def test_a_slow_disk_does_not_set_the_pace_even_while_caches_fill(servers, load, folder, tmp_path):
    env = patched(tmp_path, slow_disk(0.05))
    coordinator = servers.coordinator()
    servers.worker(coordinator, "slow", cache_of(1000), env=env)
    servers.worker(coordinator, "fast", cache_of(1000))
    loader = load(2400, 16, address=coordinator.address)
    assert steps(forever(loader), 300) == steps(forever(load(2400, 16)), 300)
    assert loader.stats()["workers"].get("slow", {"steps": 0})["steps"] < 75


@pytest.mark.alone
def test_a_worker_that_is_slow_to_fill_its_cache_keeps_its_parts(servers, load, photos, tmp_path):
    code = "import time\nfrom feedline_server.worker import cache as c\nreal = c.decode_to_keep\n"
    env = patched(tmp_path, code + "c.decode_to_keep = lambda *a: (time.sleep(0.02), real(*a))[1]")
    coordinator = servers.coordinator()
    servers.worker(coordinator, "cold", cache_of(COUNT // 2 + 10), env=env)
    servers.worker(coordinator, "warm", cache_of(COUNT // 2 + 10))
    batches = forever(load(photos, 12, address=coordinator.address))
    wait_until(lambda: share_of_hits(coordinator.address, batches) > 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("entries", [2, 2 * COUNT])
def test_batches_stay_whole_where_parts_would_gain_nothing(servers, load, photos, entries):
    loader = load(photos, 12, address=servers.serve(cache_of(entries), "--workers=2").address)
    steps(forever(loader), 1000)
    assert len(loader.stats()["workers"]) == 2 and not is_divided(loader)


@pytest.mark.slow
def test_workers_that_disagree_on_homes_give_an_error_and_no_wrong_batch(
    servers, load, photos, tmp_path
):
    code = "import zlib\nreal = zlib.crc32\n"
    env = patched(tmp_path, code + "zlib.crc32 = lambda *a: real(*a) ^ (a[0] in (b'old', b'new'))")
    coordinator = servers.coordinator()
    servers.worker(coordinator, "old", cache_of(COUNT // 2))
    servers.worker(coordinator, "new", cache_of(COUNT // 2), env=env)
    ours, theirs = forever(load(photos, 12, address=coordinator.address)), forever(load(photos, 12))
    with pytest.raises(fl.FeedlineError, match="from new, old do not add up"):
        for _ in range(20_000):
            assert summary(next(ours)) == summary(next(theirs))


@given(st.lists(st.text("ab-1", min_size=1), min_size=2, max_size=9, unique=True))
def test_homes_are_even_and_a_newcomer_only_takes_its_own(names):
    ids = np.arange(20_000)
    before, after = homes_of(ids, names[:-1]), homes_of(ids, names)
    assert np.allclose(np.bincount(after), len(ids) / len(names), rtol=0.1)
    assert set(after[after != before]) == {len(names) - 1}


@pytest.mark.parametrize(
    ("workers", "ranks", "teams", "size"),
    [(6, 8, 1, 6), (32, 64, 2, 16), (48, 8, 4, 12), (32, 1024, 8, 4), (40, 1, 1, 40)],
)
def test_workers_with_caches_serve_in_teams(workers, ranks, teams, size):
    pool = [Endpoint(name=f"w{n}", host="pool", has_cache=True) for n in range(workers)]
    record = types.SimpleNamespace(pins={})
    job = types.SimpleNamespace(record=record, owners=range(ranks), members={}, hosts=())
    served = collections.Counter(
        frozenset(worker.name for worker in for_shard(job, shard, pool)) for shard in range(ranks)
    )
    assert [len(team) for team in served] == [size] * teams
    assert set(served.values()) == {ranks // teams}
    assert len(frozenset().union(*served)) == workers
