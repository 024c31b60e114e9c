import os

import numpy as np
import pytest

import feedline as fl
from feedline_server.worker.cache import Cache
from support import (
    AUGMENT,
    coco_file,
    encode,
    forever,
    picture,
    share_of_hits,
    shared,
    summary,
    totals,
    wait_until,
    write_files,
)

ops = fl.ops
VALIDATION = [ops.Resize(20), ops.CenterCrop(16), ops.Normalize(0.4, 0.2)]
PIPELINES = [
    AUGMENT,
    VALIDATION,
    [ops.Resize(20), ops.CenterCrop(16), ops.Normalize(0.5, 0.2)],
    [ops.Resize(20), ops.CenterCrop(24)],
    [ops.Resize(20), ops.Pad(size=(64, 64), fill=9)],
    [ops.Resize(20), ops.Pad(size=(64, 64), fill=7)],
    [ops.Resize(20, interpolation="bicubic")],
    [ops.Resize(20)],
    [*AUGMENT, ops.ColorJitter(0.4, 0.4)],
    [ops.Resize(30), ops.Views({"a": AUGMENT, "b": []})],
]


def epochs(loader, count=3):
    return [summary(batch) for _ in range(count) for batch in loader]


@pytest.fixture
def cached(servers):
    return lambda size, *flags: servers.serve(f"--cache-bytes={size}", *flags).address


@pytest.mark.slow
def test_batches_are_the_same_with_a_cache(cached, load, tmp_path):
    files = {f"a/{n}.jpg": encode(picture(n, 90 + n, 70), subsampling=n % 3) for n in range(9)}
    files |= {"b/bad.jpg": b"no", "b/png.png": encode(picture(0), "PNG")}
    whole = encode(picture(0, 200, 200))
    files["b/garbled.jpg"] = whole[:1500] + whole[3000:]
    scans = encode(picture(0, 200, 200), progressive=True).split(b"\xff\xda")
    files["b/unfinished.jpg"] = b"\xff\xda".join(scans[:3]) + b"\xff\xd9"
    address, root = cached("1GB"), write_files(tmp_path / "set", files)
    boxes = fl.Pipeline(coco_file(tmp_path, [[(1, 2, 20, 20)]] * 3), [ops.RandomIoUCrop()])
    for data, pipeline in [*((root, each) for each in PIPELINES), (boxes, None)]:
        ours = load(data, 4, pipeline, address=address, on_error="skip")
        # The first few epochs are in work together, and so may all miss.
        assert epochs(ours, 20) == epochs(load(data, 4, pipeline, on_error="skip"), 20)
    wait_until(lambda: totals(address, "cache_hits") > 3 * totals(address, "cache_misses") / 2)


@pytest.mark.slow
def test_odd_images_are_the_same_with_a_cache(cached, load, tmp_path):
    write_files(tmp_path, {f"a/{p.name}": p.read_bytes() for p in shared("odd_images").iterdir()})
    assert epochs(load(tmp_path, 4, address=cached("1GB")), 9) == epochs(load(tmp_path, 4), 9)


def test_a_trainer_that_writes_to_its_batch_spoils_nothing(cached, load):
    loader = load(26, 4, VALIDATION, address=cached("1GB"), shuffle=False)
    for batch in loader:
        batch["image"][:] = 0
    (expected := load(26, 4, VALIDATION, shuffle=False)).set_epoch(1)
    assert epochs(loader) == epochs(expected)


def test_a_changed_file_is_still_an_error_and_then_is_new(cached, load, tmp_path):
    root = write_files(tmp_path, {"a/0.jpg": encode(picture(0))})
    loader = load(root, 1, address=(address := cached("1GB")))
    epochs(loader)
    write_files(root, {"a/0.jpg": encode(picture(1))})
    with pytest.raises(fl.DataChangedError):
        epochs(loader, 100)
    assert epochs(load(root, 1, address=address)) == epochs(load(root, 1))


def test_half_the_data_set_hits_half_the_time_within_its_bytes(cached, load, tmp_path):
    write_files(tmp_path, {f"a/{n}.jpg": encode(picture(n, 200, 200)) for n in range(60)})
    address = cached(size := 30 * 3 * 200 * 200)
    epochs(load(tmp_path, 6, address=address), 40)
    wait_until(lambda: totals(address, "samples") >= 2400)
    hits, misses = (totals(address, name) for name in ("cache_hits", "cache_misses"))
    assert 0.45 < hits / (hits + misses) < 0.5
    assert 0.9 * size < totals(address, "cache_bytes") <= size


@pytest.mark.slow
def test_each_step_of_validation_goes_to_the_worker_that_has_it(cached, load):
    # Each worker can hold 60% of the results.
    address = cached(int(0.6 * 512 * (3 * 64 * 64 + 400)), "--workers=2")
    loader = load(512, 64, [ops.Resize((64, 64))], address=address, shuffle=False)
    batches = forever(loader)
    wait_until(lambda: share_of_hits(address, batches) > 0.8)


def test_the_private_server_takes_its_size_from_the_environment(load, monkeypatch):
    monkeypatch.setitem(os.environ, "FEEDLINE_CACHE_BYTES", "10MB")
    loader = load(26, 4, address=None)
    assert epochs(loader) == epochs(load(26, 4))
    wait_until(lambda: totals(loader._session._fetcher._service.address, "cache_hits"))


def stock(cache, partition, count):
    for key in range(count):
        if cache.reserve(partition, key, 600):
            cache.fill(partition, key, np.zeros(600, np.uint8))
    return len(partition.entries)


def test_room_is_taken_only_from_the_idle_and_from_those_over_their_share():
    cache = Cache(12_000)
    with cache.partition("train", 0) as train:
        assert stock(cache, train, 99) == 12
        assert cache.find(train, range(12))[0].all()
        with cache.partition("validation", 3600) as validation:
            assert (stock(cache, validation, 4), stock(cache, train, 99)) == (4, 8)
        assert stock(cache, train, 99) == 8
        with cache.partition("other", 0) as other:
            assert (stock(cache, other, 99), stock(cache, train, 99)) == (4, 4)
    with cache.partition("next", 0) as following:
        assert (stock(cache, following, 99), len(validation.entries), cache.bytes) == (8, 4, 12_000)


def test_an_image_that_is_long_unwanted_gives_way():
    cache = Cache(4_000)
    with cache.partition("train", 0) as partition:
        partition.patience = 10
        stock(cache, partition, 4)
        cache.find(partition, [0, 1] * 5)
        assert not cache.reserve(partition, "new", 600)
        cache.find(partition, [2])
        assert [cache.reserve(partition, key, 600) for key in ("new", "newer")] == [True, False]
        assert set(partition.entries) == {0, 1, 2, "new"}
