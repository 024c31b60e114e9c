"""Tables and tars that are read by blocks: the same samples, for a rank's share of the bytes."""

import json
import time

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.wire import limits
from large_data import (
    BLOCKS,
    WHOLE,
    Host,
    fetched,
    json_files,
    parquet,
    parquet_files,
    payload,
    put,
    tar_files,
    texts,
)
from support import encode, forever, picture, record, wait_until, write_files
from web_mock import mock_hub

sources = fl.sources
PARQUET, TARS = parquet_files(), tar_files()
AUTO = {"shuffle": True, "lanes": 1}


def size_of(files):
    return sum(map(len, files.values()))


def test_parquet_opens_from_its_footers_and_gives_what_pyarrow_wrote(store):
    host = Host(sources.Table(put(store, PARQUET)), BLOCKS)
    assert len(next(host.batches(8, **AUTO))["n"]) == 8
    assert fetched(store) < 0.1 * size_of(PARQUET)
    samples = host.samples(**AUTO)
    assert [samples[n]["text"].decode() for n in range(2000)] == texts(0, 2000)
    assert all(each["data"] == payload(n) and each["n"] == n for n, each in samples.items())


def odd_tables(root):
    """Files whose types differ, in partitions, with nulls, lists, structs and an empty file."""
    image = {"bytes": encode(picture(1)), "path": None}
    for number, kind in enumerate([pa.int32(), pa.int64(), pa.int64()]):
        rows = range(30 * (number != 1))
        columns = {
            "count": pa.array([None if n == 7 else n for n in rows], kind),
            "grid": pa.array([[[n, 1], [2, 3]] for n in rows], pa.list_(pa.list_(pa.int8()))),
            "meta": pa.array([{"a": n / 2} for n in rows], pa.struct({"a": pa.float64()})),
            "name": pa.array([f"c{n % 3 + number}" for n in rows], pa.string()),
            "words": pa.array([["a", "bc"][: n % 3] for n in rows], pa.list_(pa.string())),
            "image": pa.array(
                [image] * len(rows), pa.struct({"bytes": pa.binary(), "path": pa.string()})
            ),
        }
        write_files(root, {f"part={number}/a.parquet": parquet(columns, row_group_size=7)})
    table = sources.Table(root, fill_null={"count": -1})
    return table.declare({"name": "class", "words": "list[text]"})


@pytest.mark.parametrize(
    "source_of",
    [
        odd_tables,
        lambda root: sources.Table(write_files(root, json_files())),
        lambda root: sources.TextLines(write_files(root, json_files()) / "*.jsonl", text=True),
        lambda root: sources.Table(write_files(root, PARQUET), {"x": "label"}).split([0.3, 0.7])[0],
        lambda root: sources.Table(write_files(root, PARQUET), ["n"]).take(45).repeat(3),
        lambda root: sources.Table(write_files(root, PARQUET), ["n"]).select([9, 1500, 9, 3]),
        lambda root: sources.Table(write_files(root, PARQUET), ["n", "label"]).filter(
            "users_code:is_of_class_1", ["label"]
        ),
        lambda root: sources.Mix([odd_tables(root).take(9), odd_tables(root)], [1, 2]),
        lambda root: sources.Concat([odd_tables(root).take(9), odd_tables(root)]),
    ],
)
def test_the_layout_and_the_order_change_no_sample(tmp_path, source_of):
    source = source_of(tmp_path / "data")
    whole, by_blocks = Host(source, WHOLE), Host(source, BLOCKS, cache_bytes=1 << 20)
    assert by_blocks.info.placement.is_relaid and not whole.info.placement.is_relaid
    assert by_blocks.compiled.schema == whole.compiled.schema
    found = {}
    for rank in range(3):
        found |= by_blocks.samples(16, rank, 3, shuffle=True, lanes=3)
    assert found == whole.samples(256)
    assert by_blocks.compiled.reader.name(5) == whole.compiled.reader.name(5)


@pytest.mark.parametrize("order", [{"lanes": 4}, {"lanes": 4, "bucket_by": "text"}])
def test_hosts_with_small_caches_fetch_parquet_about_once_between_them(store, new_host, order):
    source, ids = sources.Table(put(store, PARQUET)), []
    for rank in range(4):
        folder, host = new_host(), Host(source, BLOCKS, cache_bytes=size_of(PARQUET) // 10)
        ids += host.samples(10, rank, 4, shuffle=True, bucket_step=40, bucket_ranks=4, **order)
        kept = sum(path.stat().st_size for path in (folder / "ranges").iterdir())
        assert 0 < kept <= size_of(PARQUET) // 10
    assert sorted(ids) == list(range(2000))
    # Each host also fetches the footers, which are a fiftieth of such small row groups.
    assert fetched(store) < 1.3 * size_of(PARQUET)


def test_only_the_chosen_columns_are_fetched(store):
    wide = {"a.parquet": parquet({"n": range(99), "data": [payload(n, 50_000) for n in range(99)]})}
    assert len(Host(sources.Table(put(store, wide), ["n"]), BLOCKS).samples(**AUTO)) == 99
    assert fetched(store) < 0.01 * size_of(wide)


@pytest.mark.parametrize(
    ("order", "most_requests"),
    [({"lanes": 8}, 100), ({"shuffle_block": 16}, 100), ({"shuffle": False}, 100)],
)
def test_a_rank_fetches_its_share_of_tars(store, order, most_requests):
    host = Host(sources.WebDataset(f"{put(store, TARS)}/*.tar"), cache_bytes=1 << 30)
    assert fetched(store) == size_of(TARS)  # Once, to index them.
    samples = host.samples(4, 0, 8, **{"shuffle": True} | order)
    assert len(store.requests) <= most_requests
    assert fetched(store) < 1.1 * size_of(TARS) / 8
    assert len(samples) == 100
    assert all(each == {"label": n, "bin": payload(n, 20_000)} for n, each in samples.items())


@pytest.mark.parametrize("order", [AUTO, {"shuffle": True, "shuffle_block": 25}, {}])
def test_neighbours_are_fetched_together(store, order):
    rec = b"".join(record(encode(picture(n)), n) for n in range(900))
    host = Host(sources.RecordIO(f"{put(store, {'a.rec': rec})}/a.rec"))
    fetched(store)
    assert [each["label"] for _, each in sorted(host.samples(8, **order).items())] == [*range(900)]
    assert len(store.requests) < 50 and fetched(store) <= len(rec)


def test_indexed_tars_open_from_a_listing(store):
    source = sources.WebDataset(f"{put(store, tar_files(20, 3, 100))}/{{000..019}}.tar")
    Host(source), fetched(store)
    assert Host(source).info.size == 60
    assert len(store.requests) <= 3  # Two ask whether the braces stand for themselves.


def test_a_manifest_in_a_store_lists_its_folder_once_and_then_never(store, monkeypatch):
    monkeypatch.setattr("feedline_server.sources.formats.tables.media._FEWEST_KEPT_OF_STORE", 10)
    monkeypatch.setattr("feedline_server.sources.formats.tables.media._AT_ONCE", 16)
    names, store.page_size = [f"images/{n}.jpg" for n in range(100)], 25
    put(store, dict.fromkeys(names, encode(picture(0))))
    url = put(store, {"a.csv": "\n".join(["image", *names]).encode()})
    for listings in (4, 0):
        assert Host(sources.Table(f"{url}/a.csv").declare({"image": "image"})).info.size == 100
        assert sum(each["is_listing"] for each in store.requests) == listings
        fetched(store)


@pytest.mark.parametrize(
    ("endpoint", "path", "error", "message"),
    [
        ("127.0.0.1:9", "s3://bucket/set/*.parquet", fl.AccessError, "starts with https://"),
        (None, "s3:/bucket/set/*.parquet", fl.SpecError, "neither a path nor a URL"),
        (None, "s3a://bucket/set/*.parquet", fl.SpecError, "neither a path nor a URL"),
        (None, "s3://bucket/set/*.parquet", fl.DataError, "the store has no bucket 'bucket'"),
    ],
)
def test_a_mistyped_place_is_named(store, monkeypatch, endpoint, path, error, message):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint or store.url)
    store.refusal = lambda request: (404, "NoSuchBucket")
    with pytest.raises(error, match=message):
        Host(sources.Table(path))


def test_the_stated_size_decides(tmp_path, monkeypatch):
    zeros = parquet(
        {"n": range(50), "data": [bytes([n]) * 9999 for n in range(50)]}, compression="zstd"
    )
    root = write_files(tmp_path / "data", {"a.parquet": zeros})
    monkeypatch.setattr(limits, "WHOLE_BYTES", 100_000)
    assert len(zeros) < 100_000
    assert Host(sources.Table(root)).info.placement.prefers_blocks
    assert not Host(sources.Table(root, ["n"])).info.placement.prefers_blocks


def test_a_large_table_is_not_read_at_random(tmp_path, monkeypatch):
    host = Host(sources.Table(write_files(tmp_path / "data", PARQUET)), BLOCKS)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 100_000)
    with pytest.raises(fl.SpecError, match="cannot be read at random"):
        host.samples(shuffle=True)


def test_a_file_that_changes_or_is_damaged_is_an_error(store):
    url = put(store, PARQUET)
    host = Host(sources.Table(url), BLOCKS)
    put(store, {"003.parquet": PARQUET["004.parquet"]})
    with pytest.raises(fl.DataChangedError, match=r"003\.parquet"):
        host.samples(**AUTO)
    put(store, {"003.parquet": PARQUET["003.parquet"][:-9]})
    with pytest.raises(fl.DataError, match=r"003\.parquet is not a sound Parquet"):
        Host(sources.Table(url), BLOCKS)


@pytest.fixture
def address(store, servers):
    return servers.serve("--data-root=s3://bucket/set").address


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.slow
def test_any_world_size_finishes_the_epoch(store, ranks, load, address):
    pipeline = fl.Pipeline(sources.Table(put(store, PARQUET)))
    first = ranks(4, pipeline, 10, address=address, shuffle_block="auto", sharding="blocked")
    taken = [numbers(next(each.stream()) for _ in range(17)) for each in first]
    groups = [{n // 10 for n in own} for own in taken]
    assert sum(map(len, groups)) == len(set().union(*groups))
    state = json.loads(json.dumps(first[0].state_dict()))
    assert (state["version"], state["layout"], state["order"]["lanes"]) == (3, "blocks", 4)
    later = ranks(3, pipeline, 7, address=address)
    len(later[0])  # One that has connected opens the data again.
    for each in later:
        each.load_state_dict(state)
    rest = [n for each in later for n in numbers(each)]
    assert sorted([n for own in taken for n in own] + rest) == list(range(2000))
    assert later[0].state_dict()["order"]["lanes"] == 3
    stats = [each.stats() for each in (*first, *later)]
    used, got = (sum(each[key] for each in stats) for key in ("used_bytes", "fetched_bytes"))
    assert size_of(PARQUET) <= used and 0.9 * size_of(PARQUET) < got <= fetched(store) * 1.1


@pytest.mark.slow
def test_an_earlier_checkpoint_resumes_in_its_own_order(store, load, address):
    pipeline = fl.Pipeline(sources.Table(put(store, PARQUET), ["n"]))
    whole = load(pipeline, 100, address=address)
    expected, _ = numbers(whole), whole.set_epoch(0)
    next(iter(whole))
    state = whole.state_dict()
    assert state["version"] == 1 and "lanes" not in state["order"]
    (resumed := load(pipeline, 100, address=address, shuffle_block="auto")).load_state_dict(state)
    assert numbers(resumed) == expected[100:]
    assert np.array_equal(numbers(resumed), numbers(whole.set_epoch(1) or whole))


@pytest.mark.alone
@pytest.mark.parametrize(
    ("files", "options", "advice"),
    [
        (TARS, {}, 'pass shuffle_block="auto"'),
        (TARS, {"shuffle_block": "auto"}, "the store or the network is at its limit"),
        ({f"a/{n}.jpg": encode(picture(n)) for n in range(99)}, {}, "pack the files into tars"),
    ],
    ids=["tars", "tars by blocks", "loose files"],
)
def test_the_advice_on_a_slow_store_fits_the_settings(store, servers, load, files, options, advice):
    url = put(store, files)
    source = sources.WebDataset(f"{url}/*.tar") if files is TARS else sources.ImageFolder(url)
    address = servers.serve(f"--data-root={url}", "--disk-cache-bytes=0", "--cache-bytes=0").address
    batches = forever(loader := load(fl.Pipeline(source), 8, address=address, **options))
    next(batches)
    store.refusal = lambda request: time.sleep(0.3)
    assert advice in wait_until(lambda: next(batches) and loader.stats()["verdict"])


@pytest.mark.slow
def test_a_push_to_the_hub_changes_no_resumed_run(monkeypatch, tmp_path, servers, load):
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.commit({"a.parquet": parquet({"n": range(40)})})
        pipeline = fl.Pipeline(sources.Table("hf://datasets/o/n/*.parquet"))
        options = {"address": servers.serve("--data-root=hf://datasets/o/n").address}
        taken = numbers([next((first := load(pipeline, 10, **options)).stream())])
        state = json.loads(json.dumps(first.state_dict()))
        hub.commit({"a.parquet": parquet({"n": range(100, 150)})})
        options = {"address": servers.serve("--data-root=hf://datasets/o/n").address}
        (resumed := load(pipeline, 10, **options)).load_state_dict(state)
        assert sorted(taken + numbers(resumed)) == list(range(40))
        assert sorted(numbers(load(pipeline, 10, **options))) == list(range(100, 150))


@pytest.mark.slow
def test_a_job_of_one_epoch_fetches_nothing_of_the_next(store, servers, load):
    url = put(store, PARQUET)
    address = servers.serve(f"--data-root={url}", "--disk-cache-bytes=0").address
    options = {"address": address, "shuffle_block": "auto", "rank": 1, "world_size": 4}
    loader = load(fl.Pipeline(sources.Table(url)), 10, **options)
    len(loader), fetched(store)
    first = numbers(loader)
    assert len(first) == 500 and fetched(store) < 1.1 * size_of(PARQUET) / 4
    assert len({*map(tuple, [first, numbers(loader), numbers(loader)])}) == 3
