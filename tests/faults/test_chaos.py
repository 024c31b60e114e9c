"""Real processes under random faults, against an undisturbed run. `make chaos` runs it longer."""

import contextlib
import functools
import itertools
import os
import subprocess
import threading

import numpy as np
import pytest

import feedline as fl
from chaos import Chaos, Trainers, rows_of
from large_data import json_files, parquet_files, put
from recordings import audio_folder, clip, noise, recording, talks, video_folder
from relay import Relay
from s3_mock import mock_store
from support import free_ports, image_folder, text_file, tokenizer_file
from yolo_files import polygons

ops, sources = fl.ops, fl.sources
SEED = int(os.environ.get("CHAOS_SEED", "0"))
LENGTHS = np.random.default_rng(0).geometric(0.08, 900).clip(max=60)


def images(root):
    return fl.Pipeline(sources.ImageFolder(image_folder(root, 100)), [ops.RandomResizedCrop(96)])


def mixture(root):
    parts = [sources.ImageFolder(image_folder(root / f"{n}", n)) for n in (30, 70)]
    return fl.Pipeline(sources.Mix(parts, [1, 2], size=77), [ops.RandAugment()])


def buckets(root):
    op = ops.ResizeToBucket([(96, 96), (80, 104), (72, 112)], "random")
    return fl.Pipeline(sources.ImageFolder(image_folder(root, 100)), [op], geometry=True)


def mosaics(root):
    steps = [
        ops.RandomApply([ops.Mosaic(32), ops.RandomCrop(32)], 1, epochs=range(0, 1 << 30, 2)),
        ops.Letterbox(32),
        ops.FilterBoxes(2, 0.1),
    ]
    return fl.Pipeline(polygons(root, 60), steps)


def packed(root):
    lines = text_file(root / "a.txt", LENGTHS)
    return fl.Pipeline(sources.Packed(lines, 256, tokenizer=tokenizer_file(root), eos=0))


def budgeted(root):
    return fl.Pipeline(text_file(root / "a.txt", LENGTHS), [ops.Tokenize(tokenizer_file(root))])


def audio(root):
    forms = itertools.cycle(["FLAC", "WAV", "OGG"])
    files = [recording(noise(n, 900 + 40 * n), 8000 + n % 2, next(forms)) for n in range(100)]
    steps = [ops.Resample(8000), ops.AudioCrop(0.4, pad=False), ops.LogMel(9), ops.SpecAugment()]
    return fl.Pipeline(audio_folder(root, files), steps)


def video(root):
    source = video_folder(root, [clip(9, 32, 24, seed=n, g=4) for n in range(50)])
    return fl.Pipeline(source, [ops.SampleFrames(2), ops.RandomResizedCrop(16)])


def spans(root):
    steps = [ops.SampleFrames(2, fps=10), ops.AudioCrop(0.1, fields="audio", follows="video")]
    return fl.Pipeline(talks(root, 50), [*steps, ops.AudioCrop(0.1, fields="speech")])


def users_code(root):
    source = sources.Dataset("users_code:pictures", size=50)
    return fl.Pipeline(source, [ops.RandomResizedCrop(16), ops.Map("users_code:invert")])


def row_groups(root, store):
    return fl.Pipeline(sources.Table(put(store, parquet_files(4, 60, 4))))


def packed_by_blocks(root, store):
    kept = sources.Table(put(store, json_files(17, 30))).filter("users_code:has_even_n", ["n"])
    options = {"tokenizer": tokenizer_file(root), "eos": 0, "by_blocks": True}
    return fl.Pipeline(sources.Packed(kept, 64, **options))


def stream(root, store):
    """Its online part has several windows in a pass, and its weights change on the way."""
    options = {"tokenizer": tokenizer_file(root), "eos": 0}
    parts = {
        "online": sources.Packed(
            sources.Table(put(store, json_files(40, 20))), 64, online=True, **options
        ),
        "ahead": sources.Packed(text_file(root / "a.txt", LENGTHS), 64, by_blocks=True, **options),
    }
    weights = [(0, {"online": 3, "ahead": 1}), (500, {"online": 1, "ahead": 2})]
    return fl.Pipeline(sources.Stream(parts, weights))


# These read from a bucket, which also has their index, and are shuffled by blocks.
IN_STORE = row_groups, packed_by_blocks, stream
# With these, the steps are the same at any world size.
IN_BUCKETS = {"global_batch_size": 12, "max_batch_size": 12, "last_batch": "pad"}
# Each one's store, its workers' cache and its budget. With a third of the images in each cache,
# batches come in parts.
WORK = {
    images: ("etcd", "110KB", None),
    mixture: ("sqlite", "0", None),
    buckets: ("sqlite", "110KB", IN_BUCKETS | {"bucket_by": "image"}),
    mosaics: ("sqlite", "110KB", None),
    packed: ("sqlite", "0", None),
    budgeted: ("etcd", "0", {"batch_budget": 900, "bucket_by": "tokens"}),
    audio: ("sqlite", "0", {"batch_budget": 1.5, "bucket_by": "audio"}),
    video: ("sqlite", "0", None),
    spans: ("sqlite", "0", None),
    users_code: ("etcd", "0", None),
    row_groups: ("sqlite", "0", None),
    packed_by_blocks: ("sqlite", "0", None),
    stream: ("sqlite", "0", None),
}
FAULTS = -(-int(os.environ.get("CHAOS_FAULTS", "30")) // len(WORK))


@pytest.fixture
def disk(tmp_path):
    """A small file system that can be filled, or None where mounting one is not allowed."""
    (place := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", place]
    is_mounted = not subprocess.run(mount, capture_output=True).returncode
    yield place if is_mounted else None
    subprocess.run(["umount", "--lazy", place], capture_output=True)


def service(servers, folder, state, cache):
    """Gives the coordinator, the workers, and their relays. The first relay is for the trainers."""
    coordinator = servers.coordinator("--state", state)
    relays = [Relay(int(coordinator.address.rpartition(":")[2])) for _ in range(2)]
    variables = {"FEEDLINE_CACHE_BYTES": cache, "FEEDLINE_INDEX_DIR": str(folder / "indexes")}
    workers = []
    for name, port in zip("abc", free_ports(3), strict=True):
        relays.append(relay := Relay(port))
        flags = [f"--listen=127.0.0.1:{port}", f"--advertise={relay.address}"]
        flags += ["--allow-module=users_code", "--data-root=s3://bucket/set"]
        workers.append(servers.worker(relays[1], name, *flags, env=variables, wait=False))
    return coordinator, [each.wait_ready() for each in workers], relays


@pytest.mark.slow
@pytest.mark.parametrize("work", WORK)
def test_no_sample_is_lost_repeated_or_changed(
    request, servers, tmp_path, disk, load, monkeypatch, work
):
    @functools.lru_cache(16)
    def undisturbed(epoch, lanes):
        """An order by blocks has a lane for each of the ranks that its epoch began with."""
        for each in (ranks := alone(lanes if bucket else 1)):
            each.set_epoch(epoch)
        by_rank = [[row for batch in each for row in rows_of(batch)] for each in ranks]
        rows = [row for turn in itertools.zip_longest(*by_rank) for row in turn if row]
        assert sorted(sample_id for sample_id, _ in rows) == list(range(len(rows)))
        return rows

    def expected(count):
        if work is not stream:
            return undisturbed(epoch, lanes)[done : done + count]
        while len(streamed) < done + count:
            streamed.extend(rows_of(next(iter(alone(1)[0]))))
        return streamed[done : done + count]

    @functools.cache
    def alone(count):
        options = (budget or {"batch_size": 12}) | order | {"world_size": count}
        return [load(pipeline, rank=rank, **options, **reference) for rank in range(count)]

    def start(count, state):
        size = chaos.random.choice([12, 12, 24, 7])
        options = budget or {"global_batch_size": size, "max_batch_size": size}
        trainers.start(count, options | order, state)

    (root := tmp_path / "data").mkdir()
    (store, cache, budget), bucket, order, reference = WORK[work], None, {}, {}
    if work in IN_STORE:
        request.addfinalizer((closing := contextlib.ExitStack()).close)
        bucket, order = closing.enter_context(mock_store(monkeypatch)), {"shuffle_block": "auto"}
        flags = "--allow-module=users_code", "--data-root=s3://bucket/set"
        reference = {"address": servers.serve(*flags).address}
        monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "s3://bucket/index")
    pipeline = work(root, bucket) if bucket else work(root)
    state = request.getfixturevalue("etcd_url") if store == "etcd" else f"{tmp_path}/disk/state"
    coordinator, workers, relays = service(servers, tmp_path / "disk", state, cache)
    with contextlib.ExitStack() as stack:
        trainers = Trainers(pipeline, relays[0].address, tmp_path)
        stack.callback(trainers.kill)
        admin = stack.enter_context(fl.Admin(coordinator.address, timeout=8))
        seed = f"{SEED} {work.__name__}"
        chaos = Chaos(seed, coordinator, workers, trainers, admin, state, relays, disk, bucket)
        stack.callback(chaos.close)
        start(3, None)
        samples, epoch, done, striking, streamed = 0, 0, 0, threading.Thread(), []
        saved = None, epoch, done, (lanes := 3)
        striking.start()
        for step in itertools.count(1):
            epochs, batches, states = zip(*trainers.step(), strict=True)
            # A step is the next samples of the undisturbed epoch, whatever the ranks and sizes.
            rows = sorted(row for batch in batches for row in batch)
            assert set(epochs) == {epoch} and all(each == states[0] for each in states)
            assert rows == sorted(expected(len(rows)))
            samples, done = samples + len(rows), done + len(rows)
            if work is not stream and done == len(undisturbed(epoch, lanes)):
                epoch, done, lanes = epoch + 1, 0, len(batches)
            if step % 7 == 0:
                saved = states[0], epoch, done, lanes
            if step % 10 == 0 and not striking.is_alive():
                if chaos.is_resume_due:
                    trainers.kill()
                    start(count := chaos.random.randint(1, 4), saved[0])
                    chaos.is_resume_due, (_, epoch, done, lanes) = False, saved
                    lanes = lanes if done else count
                elif chaos.done.total() >= FAULTS:
                    break
                else:
                    striking = threading.Thread(target=chaos.strike)
                    striking.start()
    print(f"\n{work.__name__}, {chaos.done.total()} faults: {dict(chaos.done)}")
    print(f"{samples:,} samples compared: 0 lost, repeated or changed")
