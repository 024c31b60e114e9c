"""`prepare`, and the index that it fills: each piece is built once, and only used for its own."""

import collections
import os
import shutil
import sys

import numpy as np
import pytest

import feedline as fl
import large_data
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.storage import arrays, piece_file, pieces
from feedline_server.usercode.policy import Policy
from feedline_server.usercode.runner import Runner
from large_data import BLOCKS, Host, fetched, json_files, parquet, parquet_files, put
from support import command, encode, picture, tokenizer_file, write_files

ops, sources = fl.ops, fl.sources


@pytest.fixture
def tokenized(monkeypatch):
    """Gives how many texts have been tokenized since the last call."""

    def encode_all(tokenizer, texts, *rest):
        seen.extend(texts)
        return real(tokenizer, texts, *rest)

    def take():
        count, seen[:] = len(seen), []
        return count

    seen, real = [], Tokenizer.encode_all
    monkeypatch.setattr(Tokenizer, "encode_all", encode_all)
    return take


@pytest.mark.parametrize("is_ranged", [False, True])
@pytest.mark.parametrize(
    "steps_of",
    [
        lambda path: [ops.Tokenize(path, eos=0)],
        lambda path: [ops.Tokenize(path, output="text"), ops.Truncate(9, "text")],
        lambda path: [ops.Tokenize(path), ops.Truncate(9), ops.PadTo(9, fill=-1, lengths="count")],
        lambda path: [ops.Map("users_code:doubled", fields=["n"], ragged=["grid"])],
        lambda path: [
            ops.Map(
                "users_code:doubled",
                kinds={"pair": "list[plain]"},
                classes={"name": ["c2", "c0", "c1"]},
            )
        ],
    ],
)
def test_it_gives_what_the_same_ops_give_in_a_pipeline(tmp_path, monkeypatch, steps_of, is_ranged):
    if is_ranged:
        monkeypatch.setattr(arrays, "_MOST_MAPPED", 0)
    table, steps = (
        sources.Table(write_files(tmp_path / "data", json_files(3, 250))),
        steps_of(tokenizer_file(tmp_path)),
    )
    chosen = table.select(range(240, 520, 3))
    ours, theirs = Host(chosen.prepare(steps)), Host(chosen, ops=steps)
    assert ours.samples(shuffle=True) == theirs.samples()
    assert ours.compiled.program.vocabulary == theirs.compiled.program.vocabulary
    assert list(ours.compiled.program.classes) == list(theirs.compiled.program.classes)


def test_media_stay_where_they_are(tmp_path, new_host):
    images = [encode(picture(n, 90, 90), "PNG") for n in range(20)]
    root = write_files(
        tmp_path / "data", {"a.parquet": parquet({"image": images, "text": ["the"] * 20})}
    )
    table, folder, steps = sources.Table(root), new_host(), [ops.Tokenize(tokenizer_file(tmp_path))]
    crop = [ops.RandomResizedCrop(8)]
    assert (
        Host(table.prepare(steps), BLOCKS, crop).samples()
        == Host(table, BLOCKS, crop + steps).samples()
    )
    assert sum(path.stat().st_size for path in folder.glob("pieces-1/*/*")) < 5000
    score = [ops.Map("users_code:add_brightness")]
    assert Host(table.prepare(score), BLOCKS).samples() == Host(table, BLOCKS, score).samples()
    assert sum(path.stat().st_size for path in folder.glob("pieces-1/*/*")) < 9000
    with pytest.raises(fl.SpecError, match="put Resize in the pipeline's ops"):
        table.prepare([ops.Resize(9)])
    with pytest.raises(fl.SpecError, match="prepare keeps no media"):
        Host(table.prepare([ops.Map("users_code:darken")]))


def test_a_map_that_draws_is_refused(tmp_path):
    table = sources.Table(write_files(tmp_path / "data", json_files(1, 9)))
    with pytest.raises(fl.SpecError, match="draws from its rng"):
        Host(table.prepare([ops.Map("users_code:noisy")]))


def test_a_bad_sample_fails_at_its_own_step_and_is_left_out_of_rows(tmp_path):
    root = write_files(tmp_path / "data", {"a.parquet": parquet({"text": ["a", None, "the"]})})
    prepared = sources.Table(root).prepare([ops.Tokenize(tokenizer_file(tmp_path))])
    with pytest.raises(AssertionError, match=r"(?s)row 1.*its text is null"):
        Host(prepared).samples()
    for by_blocks in (False, True):
        info = Host(sources.Packed(prepared, 9, eos=0, by_blocks=by_blocks)).info
        assert [name for name, _ in info.left_out] == [f"{root}/a.parquet, row 1"]


@pytest.mark.parametrize("by_blocks", [False, True])
def test_hosts_tokenize_once_and_a_new_shard_costs_its_own(
    store, shared, new_host, tokenized, tmp_path, by_blocks
):
    def rows(**options):
        new_host()
        table = sources.Table(url, **options)
        return Host(sources.Packed(table, 64, tokenizer=path, eos=0, by_blocks=by_blocks)).samples()

    url, path = put(store, json_files(17, 20)), tokenizer_file(tmp_path)
    first = rows(columns=["n", "text"])
    assert tokenized() == 340 and fetched(store)
    assert rows(columns=["n", "text"]) == first and (tokenized(), fetched(store)) == (0, 0)
    assert rows(columns=["text", "n"]) == first and tokenized() == 0
    before = shared()
    put(store, {"000a.jsonl": json_files(1, 20, 99)["099.jsonl"]})
    assert len(rows(columns=["n", "text"])) > len(first) and tokenized() == 20
    kinds = collections.Counter(name.partition("/")[0] for name in shared() - before)
    assert kinds["tokens"] == 1 and all(n == 1 for kind, n in kinds.items() if kind != "catalog")


def test_a_copy_or_a_touch_costs_no_tokenizing_and_any_change_does(tmp_path, tokenized):
    def tokens(root, path):
        return Host(sources.Table(root).prepare([ops.Tokenize(path)])).samples()[700]["tokens"]

    root, path = write_files(tmp_path / "data", json_files(3, 700)), tokenizer_file(tmp_path)
    first = tokens(root, path)
    assert tokenized() == 2100
    os.utime(root / "001.jsonl", (1, 1))
    assert tokens(root, path) == first
    assert (
        tokens(shutil.copytree(root, tmp_path / "copy"), tokenizer_file(tmp_path / "elsewhere"))
        == first
    )
    assert tokenized() == 0
    (root / "001.jsonl").write_bytes((root / "001.jsonl").read_bytes().replace(b'"700', b'"800'))
    os.utime(root / "001.jsonl", (1, 1))
    assert tokens(root, path) != first and tokenized() == 700
    other = tokenizer_file(tmp_path / "other", normalizer={"type": "Lowercase"})
    assert tokens(root, other) and tokenized() == 2100


def test_a_small_subset_is_prepared_alone(tmp_path, tokenized):
    table = sources.Table(write_files(tmp_path / "data", json_files(2, 700)))
    assert len(Host(table.take(9).prepare([ops.Tokenize(tokenizer_file(tmp_path))])).samples()) == 9
    assert tokenized() == 9


def test_a_tag_that_is_no_hash_stands_only_for_its_own_object(store, tmp_path):
    store.tag_of = lambda key, data: "1"
    for folder in "ab":
        url = put(store, {"x.txt": folder.encode() * 9}, folder)
        lines = Host(sources.TextLines(f"{url}/x.txt", text=True)).samples()
        assert lines == {0: {"text": folder.encode() * 9}}


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-5],
    "header": lambda data: data[:30] + b"x" + data[31:],
    "data": lambda data: bytes(
        b ^ (len(data) // 2 < n < len(data) - 99) for n, b in enumerate(data)
    ),
    "gone": None,
}


@pytest.mark.parametrize("is_ranged", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_or_missing_pieces_are_built_again(
    store, new_host, monkeypatch, tmp_path, damage, is_ranged
):
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "s3://bucket/index")
    monkeypatch.setattr(arrays, "_MOST_FETCHED", 0 if is_ranged else 99)
    monkeypatch.setattr(pieces, "_FEWEST_IN_CATALOG", 2)
    table = sources.Table(put(store, json_files(3, 60)))
    source = sources.Packed(table, 64, tokenizer=tokenizer_file(tmp_path), by_blocks=True)
    expected, sound = Host(source).samples(), dict(store.objects)
    for key in [key for key in sound if "/tokens/" in key or "/packing/" in key]:
        del store.objects[key]
        if DAMAGES[damage]:
            store.objects[key] = DAMAGES[damage](sound[key])
    new_host()
    assert Host(source).samples() == expected
    assert damage in ("header", "cut") or store.objects == sound


def test_a_small_corpus_is_fetched_once_from_a_buckets_index(
    store, new_host, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "s3://bucket/index")
    monkeypatch.setattr(arrays, "_MOST_FETCHED_BYTES", 0)
    table = sources.Table(put(store, json_files(3, 60)))
    source = sources.Packed(table, 64, tokenizer=tokenizer_file(tmp_path))
    expected = Host(source).samples(shuffle=True)
    new_host()
    host, _ = Host(source), fetched(store)
    assert host.samples(shuffle=True) == expected and not store.requests


def test_a_shared_index_that_cannot_be_written_is_only_slower(
    store, monkeypatch, tmp_path, tokenized, caplog
):
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "s3://bucket/index")
    store.refusal = lambda request: request["method"] == "PUT" and (403, "AccessDenied")
    source = sources.Table(put(store, json_files(2, 9))).prepare(
        [ops.Tokenize(tokenizer_file(tmp_path))]
    )
    assert Host(source).samples() == Host(source).samples() and tokenized() == 18
    assert "cannot keep an index at s3://bucket/index" in caplog.text
    store.refusal = lambda request: None
    assert Host(source) and tokenized() == 0 and any("/prepared/" in key for key in store.objects)


def test_a_piece_holds_no_objects():
    header, parts = piece_file.encoded("a/b", {"x": np.arange(3)})
    forged = header._replace(arrays={"x": ["|O", [3], 0]})
    with pytest.raises(piece_file.DamagedError, match="objects"):
        piece_file.whole(forged, memoryview(b"".join(map(bytes, parts))))


def test_the_hosts_own_folder_has_a_bound(tmp_path, new_host, monkeypatch):
    monkeypatch.setenv("FEEDLINE_INDEX_BYTES", "400KB")
    folder = new_host()
    for number in range(6):
        for path in folder.glob("pieces-1/*/*"):
            os.utime(path, (path.stat().st_mtime - 7200,) * 2)
        Host(
            sources.Table(
                write_files(tmp_path / "data", {"a.jsonl": json_files(1, 900, number).popitem()[1]})
            )
        )
    assert 200_000 < sum(path.stat().st_size for path in folder.glob("pieces-1/*/*")) <= 400_000


CODE = """
import os, random
import helper
HERE = os.path.dirname(__file__)
LEAST = int(open(f"{HERE}/least").read())

def note():
    with open(f"{HERE}/calls", "a") as file:
        file.write(".")

def keep(sample):
    note()
    return sample["n"] >= LEAST + helper.MORE + int(os.environ.get("EXTRA", 0))

def reads(sample):
    note()
    return sample["n"] >= int(open(f"{HERE}/least").read())

def draws(sample):
    note()
    return random.random() < 0.5
"""


@pytest.fixture
def filtered(tmp_path, monkeypatch):
    """Gives how many samples a function of CODE keeps, and whether it was called."""

    def run(name):
        (code / "calls").write_text("")
        size = Host(table.filter(f"mine:{name}", ["n"])).info.size
        return size, bool((code / "calls").read_text())

    files = {"mine.py": CODE.encode(), "helper.py": b"MORE = 0", "least": b"10"}
    code, table = (
        write_files(tmp_path / "code", files),
        sources.Table(write_files(tmp_path / "data", json_files(1, 700))),
    )
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(
        large_data, "RUNNER", runner := Runner(Policy(None, (str(code), *sys.path)), 2)
    )
    yield run
    runner.close()


@pytest.mark.slow
def test_a_filter_runs_once_until_anything_that_its_code_has_read_changes(
    filtered, tmp_path, monkeypatch
):
    assert [filtered("keep"), filtered("keep")] == [(690, True), (690, False)]
    (tmp_path / "code/helper.py").write_text("MORE = 5")
    assert filtered("keep") == (685, True)
    (tmp_path / "code/least").write_text("20")
    assert filtered("keep") == (675, True)
    monkeypatch.setenv("EXTRA", "1")
    assert [filtered("keep"), filtered("keep")] == [(674, True), (674, False)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reason"), [("reads", "reads /"), ("draws", "draws random")])
def test_code_that_reads_or_draws_as_it_runs_is_run_each_time(filtered, caplog, name, reason):
    first = filtered(name)
    assert first[1] and filtered(name) == first
    assert f"mine:{name} {reason}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("files_of", [json_files, lambda: parquet_files(6, 50)])
def test_the_parts_of_the_command_leave_nothing_to_build(
    store, shared, new_host, tokenized, tmp_path, files_of
):
    table = sources.Table(put(store, files := files_of()), ["n", "text"])
    kept = table.filter("users_code:has_even_n", ["n"])
    source = sources.Packed(kept, 64, tokenizer=tokenizer_file(tmp_path), eos=0, by_blocks=True)
    fl.Pipeline(source).save(path := tmp_path / "p.yaml")
    outputs = []
    for part in ("1/2", "0/2"):
        new_host()
        outputs.append((done := command("index", path, "--part", part)).stdout)
        assert done.returncode == 0, done.stderr
    assert "3 files" in outputs[0] and ["samples are indexed" in each for each in outputs] == [
        False,
        True,
    ]
    assert fetched(store) < 1.6 * sum(map(len, files.values()))
    before = shared()
    new_host()
    assert Host(source).samples() and tokenized() == 0 and shared() == before


@pytest.mark.slow
def test_the_command_lists_and_prunes(store, shared, tmp_path):
    assert "an age with a unit" in command("index", "--prune", "30").stderr
    assert "neither a folder nor" in command("index", "--list", "--shared-index=s3:/b/i").stderr
    for folder, first in ("old", 0), ("new", 5):
        table = sources.Table(put(store, json_files(2, 9, first), folder))
        fl.Pipeline(table.prepare([ops.Tokenize(tokenizer_file(tmp_path))])).save(
            tmp_path / "p.yaml"
        )
        before = shared()
        Host(fl.Pipeline.load(tmp_path / "p.yaml").source)
    needed = shared() - before
    assert "prepared        4 pieces" in command("index", "--list").stdout
    assert command("index", "--prune", "9999w").stdout.startswith("deleted 0 pieces")
    assert command("index", tmp_path / "p.yaml", "--prune", "0s").stdout.startswith(
        "deleted 4 pieces"
    )
    assert shared() == needed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--part=2/2"], "I from 0"),
        (["--part=0/2"], "--shared-index"),
        (["--list", "--prune=1d"], "only one"),
    ],
)
def test_wrong_flags_are_named(tmp_path, flags, error):
    done = command("index", tmp_path, *flags)
    assert done.returncode == 2 and error in done.stderr
