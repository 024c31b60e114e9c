"""`Packed` with no index, and by blocks."""

import collections

import numpy as np
import pytest
import tokenizers

import feedline as fl
from feedline.wire import layout, limits
from feedline_server.engine import packing
from large_data import WHOLE, Host, fetched, json_files, parquet_files, put, texts
from support import tokenizer_file, write_files

sources, Packed, EOS = fl.sources, fl.sources.Packed, 1


def token_files(count=3, tokens=200_000):
    """The second lacks its last eos."""
    files = {}
    for number in range(count):
        random = np.random.default_rng(number)
        own = np.where(random.random(tokens) < 0.01, EOS, random.integers(300, 50_000, tokens))
        own[-1] = 777 if number == 1 else EOS
        files[f"{number}.bin"] = own.astype(np.uint16).tobytes()
    return files


def documents_in(samples):
    """From rows in the order of their ids."""
    tokens = [
        t
        for _, row in sorted(samples.items())
        for t, s in zip(row["tokens"], row["segments"], strict=True)
        if s
    ]
    return [tuple(each) for each in np.split(tokens, np.flatnonzero(np.equal(tokens, 0)) + 1)[:-1]]


@pytest.mark.parametrize(("cut", "added"), [(EOS, None), (EOS, EOS), (None, EOS), (None, None)])
def test_flat_rows_are_those_that_an_index_gives(tmp_path, cut, added):
    files = write_files(tmp_path / "data", token_files(tokens=3000) | {"3.bin": b""})
    source = Packed(sources.TokenFile(files / "*.bin", eos=cut), 70, eos=added, seed=None)
    flat = Host(source)
    assert flat.info.placement.is_relaid and flat.samples() == Host(source, WHOLE).samples()


def test_flat_rows_need_no_pass_and_no_index(store, new_host):
    files, folder = token_files(), new_host()
    host = Host(Packed(sources.TokenFile(f"{put(store, files)}/*.bin", eos=EOS), 100, seed=None))
    batch = next(host.batches(4, shuffle=True))
    assert fetched(store) < 40_000 and not list(folder.glob("pieces*/*/*"))
    every = np.frombuffer(b"".join(files.values()), np.uint16).reshape(-1, 100)
    assert (batch["tokens"] == every[batch[layout.IDS]]).all()


def test_an_eos_that_is_nowhere_is_refused(tmp_path):
    files = write_files(tmp_path / "data", token_files())
    with pytest.raises(fl.SpecError, match="eos=2 is nowhere"):
        Host(Packed(sources.TokenFile(files / "*.bin", eos=2), 100, seed=None))


@pytest.mark.parametrize("order", [{"shuffle": True, "shuffle_block": 16}, {}])
def test_shuffled_documents_fetch_about_what_is_used(store, order):
    url = put(store, token_files())
    host = Host(
        Packed(sources.TokenFile(f"{url}/*.bin", eos=EOS), 512, eos=EOS), cache_bytes=1 << 30
    )
    fetched(store)
    used = 2 * sum(batch["tokens"].size for batch in host.batches(4, 0, 8, **order))
    assert 0.9 * used < fetched(store) < 1.5 * used


@pytest.fixture
def short_blocks(monkeypatch):
    for name, value in ("_BLOCK_TOKENS", 3000), ("_BLOCK_ROWS", 4):
        monkeypatch.setattr(packing, name, value)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    ("choose", "ids"),
    [
        (lambda table: table, range(1800)),
        (lambda table: table.take(100), range(100)),
        (lambda table: table.select([5, 700, 5]), [5, 700, 5]),
        (lambda table: table.filter("users_code:has_even_n", ["n"]), range(0, 1800, 2)),
    ],
)
def test_blocks_hold_each_document_once(tmp_path, short_blocks, split, choose, ids):
    table = sources.Table(write_files(tmp_path / "data", json_files()))
    path, every = tokenizer_file(tmp_path), texts(0, 1800)
    host = Host(Packed(choose(table), 256, tokenizer=path, eos=0, split=split, by_blocks=True))
    samples = {}
    for rank in range(2):
        samples |= host.samples(9, rank, 2, shuffle=True, lanes=2)
    oracle = tokenizers.Tokenizer.from_file(str(path))
    expected = [(*oracle.encode(every[n]).ids, 0) for n in ids]
    assert collections.Counter(found := documents_in(samples)) == collections.Counter(expected)
    assert len(ids) < 9 or found[:20] != expected[:20]
    if not split:
        assert all(
            row["tokens"][np.count_nonzero(row["segments"]) - 1] == 0 for row in samples.values()
        )


def test_unshuffled_blocks_give_the_rows_of_the_whole(tmp_path, short_blocks):
    table = sources.Table(write_files(tmp_path / "data", parquet_files(3)))
    options = {"tokenizer": tokenizer_file(tmp_path), "eos": 0, "seed": None}
    rows = [Host(Packed(table, 50, by_blocks=each, **options)).samples() for each in (True, False)]
    assert rows[0] == rows[1]


def test_the_rows_by_blocks_never_change(tmp_path):
    files = write_files(tmp_path / "data", token_files(3, 1_500_000))
    host = Host(Packed(sources.TokenFile(files / "*.bin", eos=EOS), 64, eos=EOS, by_blocks=True))
    batch = next(host.batches(3, shuffle=True, lanes=2))
    assert (host.info.fingerprint, batch["tokens"][:, 5].tolist()) == (
        "f88289b8ff2770f31a428c3099d480d7",
        [16763, 11617, 28639],
    )


def test_the_stated_size_decides(tmp_path, monkeypatch):
    table = sources.Table(write_files(tmp_path / "data", json_files()))
    source = Packed(table, 50, tokenizer=tokenizer_file(tmp_path))
    small = Host(source).info
    monkeypatch.setattr(limits, "WHOLE_BYTES", 10_000)
    large, earlier = Host(source).info, Host(source, WHOLE).info
    assert [each.placement.prefers_blocks for each in (small, large, earlier)] == [
        False,
        True,
        False,
    ]
    assert small.fingerprint == earlier.fingerprint != large.fingerprint


def test_a_new_host_fetches_a_few_blocks_of_tokens_and_no_text(
    store, new_host, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "s3://bucket/index")
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 20_000)
    monkeypatch.setattr("feedline_server.storage.arrays._MOST_FETCHED_BYTES", 0)
    table = sources.Table(put(store, json_files(20, 1000)))
    source = Packed(table, 64, tokenizer=tokenizer_file(tmp_path), eos=0, by_blocks=True)
    expected = next(Host(source).batches(shuffle=True, lanes=1))["tokens"]
    new_host(), fetched(store)
    assert (next(Host(source).batches(shuffle=True, lanes=1))["tokens"] == expected).all()
    assert not [each for each in store.requests if each["key"].startswith("set/")]
    kept = sum(len(data) for key, data in store.objects.items() if key.startswith("index/"))
    assert fetched(store, "index/") < 0.2 * kept


@pytest.mark.parametrize(
    "text",
    [" ".join(texts(0, 9000)), "字典、" * 120_000, "1234567 " * 50_000],
    ids=["words", "no spaces", "digits"],
)
def test_a_long_text_is_tokenized_in_parts_with_the_same_result(tmp_path, text):
    root = write_files(tmp_path / "data", {"a.txt": f"short\n{text}\nend".encode()})
    path = tokenizer_file(tmp_path)
    samples = Host(sources.TextLines(root / "a.txt"), ops=[fl.ops.Tokenize(path)]).samples()
    assert samples[1]["tokens"] == tokenizers.Tokenizer.from_file(str(path)).encode(text).ids


def test_a_long_text_with_no_place_to_cut_is_a_bad_sample(tmp_path):
    root = write_files(tmp_path / "data", {"a.txt": b"a" * (limits.UNCUT_CHARACTERS + 1)})
    with pytest.raises(AssertionError, match="no place to cut"):
        Host(
            sources.TextLines(root / "a.txt"), ops=[fl.ops.Tokenize(tokenizer_file(tmp_path))]
        ).samples()
