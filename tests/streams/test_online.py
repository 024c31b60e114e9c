import bz2
import gzip
import itertools
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

import feedline as fl
from direct import reader_of
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.engine import online as engine
from feedline_server.sources.formats import documents as formats
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import LocalPipeline
from large_data import fetched, parquet, put, texts
from s3_mock import mock_store
from streams_data import EOS, corpus, looked_up, online, rows_in, saved, steps_of, stored
from support import command, tokenizer_file, write_files

sources, Packed = fl.sources, fl.sources.Packed


@pytest.fixture
def short_slices(monkeypatch):
    for module in formats, engine:
        monkeypatch.setattr(module, "SLICE_BYTES", 200)
    monkeypatch.setattr(formats, "_BLOCK_BYTES", 3000)


def part_of(source, seed=3):
    return reader_of(source).parts()[0].in_order(seed)


def rows_of(reader, rows):
    return rows_in(reader.read(np.array(rows)).columns)


def tokens_in(rows):
    return [token for row in rows for segment in row for token in segment]


def with_eos(documents):
    return [token for own in documents for each in own for token in (*each, EOS)]


@pytest.mark.parametrize(
    "form", ["jsonl.gz", "parquet", pytest.param("filtered", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("files", "count", "length"), [(1, 100, 16), (18, 12, 7), (3, 50, 900)])
def test_every_token_comes_once_in_each_pass(tmp_path, short_slices, form, files, count, length):
    documents = corpus(files, count)
    source = online(tmp_path, documents, form.replace("filtered", "jsonl"), length)
    if form == "filtered":
        kept = sources.Table(tmp_path / "*.jsonl").filter("users_code:has_even_n", ["n"])
        source = Packed(kept, length, eos=EOS, online=True)
    expected = with_eos(own[::2] if form == "filtered" else own for own in documents)
    reader, size = part_of(source), -(-len(expected) // length)
    passes = [rows_of(reader, range(n * size, (n + 1) * size)) for n in range(3)]
    for rows in passes:
        assert sorted(tokens_in(rows)) == sorted(expected)
        assert {len(tokens_in([row])) for row in rows[:-1]} == {length}
    assert passes[0] != passes[1] and tokens_in(passes[0]) != expected
    some = np.random.default_rng(0).permutation(3 * size)[:40]
    afresh = part_of(source)
    assert rows_of(afresh, some) == [passes[n // size][n % size] for n in some]
    assert looked_up(afresh.origins(some, Context()), documents) == rows_of(afresh, some)
    assert rows_of(part_of(source, 4), range(size)) != passes[0]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_with_no_shuffle_the_rows_are_those_that_packing_ahead_gives(tmp_path, short_slices, form):
    documents = corpus(5, 60)
    ahead = reader_of(online(tmp_path / "a", documents, form, online=False, seed=None))
    rows = range(ahead.info.size)
    assert rows_of(part_of(online(tmp_path, documents, form, seed=None), None), rows) == rows_of(
        ahead, rows
    )


def test_documents_may_be_kept_whole(tmp_path, short_slices):
    documents = corpus(20, 30, longest=15)
    expected = [[*each, EOS] for own in documents for each in own]
    rows = rows_of(part_of(online(tmp_path, documents, split=False)), range(400))
    assert sorted([each for row in rows for each in row][: len(expected)]) == sorted(expected)


def test_a_document_is_found_in_its_rows(tmp_path, short_slices):
    reader = part_of(online(tmp_path, documents := corpus(18, 12), length=7))
    rows = rows_of(reader, range(stop := 1200))
    for file, row in (0, 0), (17, 11), (9, 4):
        (place,) = reader.documents_at(lambda path, n=file: path.endswith(f"{n:03}.jsonl.gz"), row)
        origins = reader.origins(np.arange(stop), Context())
        held = [
            n
            for n in range(stop)
            if any((int(o.path[-12:-9]), o.row) == (file, row) for o in origins[n])
        ]
        assert sorted(reader.rows.rows_with(*place, stop, Context())) == held and len(held) > 1
        assert not reader.documents_at(lambda path: True, 12)
        assert set(documents[file][row]) <= set(tokens_in(rows[n] for n in held))


def jsonl(rows, end="\n"):
    return end.join(json.dumps(each, ensure_ascii=False) for each in rows).encode()


TEXTS = [*texts(0, 50), "", "a\u2028b\nc"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
SAVED = {
    "a.jsonl": jsonl(ROWS),
    "a.JSONL.GZ": gzip.compress(jsonl(ROWS[:9]) + b"\n") + gzip.compress(jsonl(ROWS[9:])),
    "a.json.zst": pa.compress(jsonl(ROWS), "zstd", asbytes=True),
    "a.ndjson.xz": lzma.compress(jsonl(ROWS)),
    "a.jsonl.bz2": bz2.compress(jsonl(ROWS)),
    "windows.jsonl": b"\xef\xbb\xbf" + jsonl(ROWS, "\r\n\r\n") + b"\r\n \r\n",
    "mac.jsonl": jsonl(ROWS, "\r"),
    "only.jsonl": jsonl({"n": 1, "content": text} for text in TEXTS),
    "a.parquet": parquet({"id": range(len(TEXTS)), "text": TEXTS}, row_group_size=7),
    "coded.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
    "inner.parquet": parquet({"page": [{"body": text, "n": 1} for text in TEXTS]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_gets_the_tokenizers_own_tokens_however_it_is_saved(tmp_path, short_slices, name):
    path = tokenizer_file(write_files(tmp_path, {name: SAVED[name]}))
    library = tokenizers.Tokenizer.from_file(str(path))
    encode = (library.compile() if hasattr(library, "compile") else library).encode
    expected = [token for text in TEXTS for token in (*encode(text).ids, 0)]
    source = Packed(
        sources.Table(tmp_path / name), 50, tokenizer=path, eos=0, seed=None, online=True
    )
    assert tokens_in(rows_of(part_of(source, None), range(-(-len(expected) // 50)))) == expected


def test_lines_and_named_columns_are_packed_too(tmp_path, short_slices):
    files = {"a.txt": "\n\n".join(own := TEXTS[:50]).encode()}
    files["a.jsonl"] = jsonl({"page": {"body": text}, "text": "other"} for text in own)
    options = {"tokenizer": tokenizer_file(write_files(tmp_path, files)), "eos": 0, "seed": None}
    lines, table = (
        sources.TextLines(tmp_path / "a.txt"),
        sources.Table(tmp_path / "a.jsonl", {"text": "page.body"}),
    )
    expected = rows_of(
        ahead := reader_of(Packed(lines, 50, **options)), rows := range(ahead.info.size)
    )
    for each in lines, table:
        assert rows_of(part_of(Packed(each, 50, online=True, **options), None), rows) == expected


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.parametrize("ids", [None, [0, 2], [2, 0]])
def test_two_columns_of_one_file_do_not_share_their_tokens(tmp_path, monkeypatch, ids, is_online):
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", str(tmp_path / "index"))
    columns = {"a": [[2, 3, 4]] * 4, "b": [[5, 6]] * 4}
    pyarrow.parquet.write_table(pa.table(columns), path := tmp_path / "both.parquet")
    for name, documents in columns.items():
        table = sources.Table(path, {"tokens": name})
        source = Packed(table.select(ids) if ids else table, 16, eos=EOS, online=is_online)
        reader = part_of(source) if is_online else reader_of(source)
        assert tokens_in(rows_of(reader, [0])) == with_eos([documents[: 2 if ids else 4]])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (jsonl([{"a": "x", "b": "y"}]), "needs 'text' to be text.*has a, b"),
        (json.dumps(ROWS).encode(), "not JSON Lines.*not a JSON object"),
        (jsonl(ROWS).decode().encode("utf-16"), "not JSON Lines"),
        (b"\n", "no documents"),
    ],
)
def test_a_file_that_has_no_documents_is_refused_at_once(tmp_path, data, cause):
    path = tokenizer_file(write_files(tmp_path, {"a.jsonl": data}))
    with pytest.raises(fl.FeedlineError, match=cause):
        reader_of(Packed(sources.Table(tmp_path / "a.jsonl"), 8, tokenizer=path, online=True))


def test_a_bad_document_is_named_or_skipped_and_costs_no_other(tmp_path, load):
    lines = [
        b'{"tokens": [2, 3]}',
        b'{"tokens": null}',
        b'{"tok',
        b'{"tokens": [0.5]}',
        b'{"tokens": [4]}',
    ]
    lines += [b"{}"] * 30
    table = sources.Table(write_files(tmp_path, {"a.jsonl": b"\n".join(lines)}) / "a.jsonl")
    pipeline = fl.Pipeline(Packed(table, 5, eos=EOS, online=True))
    with pytest.raises(fl.SampleError, match=r"a\.jsonl, row 1.*null"):
        next(iter(load(pipeline, 2)))
    loader = load(pipeline, 2, on_error="skip")
    for batch in itertools.islice(loader, 20):
        assert [sorted(row) for row in batch["tokens"].tolist()] == [[1, 1, 2, 3, 4]] * 2
    assert loader.stats()["skipped"] == 33
    with pytest.raises(fl.SampleError, match="over 20 so far"):
        next(iter(load(pipeline, 2, on_error="skip", max_skipped=20)))


@pytest.mark.slow
def test_ranks_agree_and_a_new_host_resumes_from_the_bookmark(tmp_path, load, ranks, servers):
    documents = corpus(70), corpus(20, first=100_000)
    named = {name: online(tmp_path / name, own) for name, own in zip("ab", documents, strict=True)}
    pipeline = fl.Pipeline(sources.Stream(named, {"a": 9, "b": 1}))
    expected = steps_of([whole := load(pipeline, 6)], 90, rows_in)
    own = ranks(3, pipeline, 2)
    assert steps_of(own, 60, rows_in) == expected[:60]
    state, *others = map(saved, own)
    assert all(each == state for each in others) and len(json.dumps(state)) < 1500
    usage = whole.stats()["parts"]["a"]
    assert usage["tokens"] == 486 * 16 and usage["passes"] == pytest.approx(0.8, abs=0.15)

    address = servers.serve(env={"FEEDLINE_INDEX_DIR": str(tmp_path / "new")}).address
    for each in (resumed := ranks(2, pipeline, 3, address=address)):
        each.load_state_dict(state)
    assert steps_of(resumed, 30, rows_in) == expected[60:]
    assert saved(resumed[0])["bookmarks"] == saved(whole)["bookmarks"]


def test_a_bookmark_saves_counting_from_the_start(tmp_path, short_slices):
    first, second = (part_of(source) for source in [online(tmp_path, corpus(35, 12))] * 2)
    second.rows.learn([first.rows.bookmark(350, Context())])
    assert rows_of(second, [350]) == rows_of(first, [350])
    assert len(second.rows._passed) <= 2 and len(first.rows._passed) > 5


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_passes_are_estimated_before_one_has_ended(tmp_path, monkeypatch, form):
    for module in formats, engine:
        monkeypatch.setattr(module, "SLICE_BYTES", 2000)
    reader = part_of(online(tmp_path, documents := corpus(4, 600), form))
    rows = len(with_eos(documents)) / 16
    assert reader.rows.bookmark(100, Context()).pass_rows == pytest.approx(rows, 0.2)


def test_checkpoints_depend_on_these_rows(tmp_path, load):
    named = {
        "a": online(tmp_path / "a", corpus(20)),
        "b": online(tmp_path / "b", corpus(3), online=False),
    }
    (loader := load(fl.Pipeline(sources.Stream(named, {"a": 2, "b": 1})), 6, seed=7)).skip(50)
    assert next(iter(loader))["tokens"][:, 0].tolist() == [4, 304, 1707, 2241, 195, 1729]


def test_other_data_or_other_tokens_are_refused_at_a_resume(tmp_path, load):
    steps_of([first := load(fl.Pipeline(source := online(tmp_path, corpus(3))), 4)], 2, rows_in)
    state = saved(first)
    next(iter(state["bookmarks"].values()))[-1][-2] += 1
    (second := load(fl.Pipeline(source), 4)).load_state_dict(state)
    with pytest.raises(fl.DataChangedError, match="other tokens than when the checkpoint"):
        next(iter(second))
    with pytest.raises(fl.StateError, match="as a new part"):
        load(fl.Pipeline(online(tmp_path, corpus(3, first=3))), 4).load_state_dict(
            saved(first), True
        )


@pytest.mark.slow
def test_an_index_changes_no_row_and_spares_tokenizing_and_counting(
    tmp_path, short_slices, monkeypatch
):
    files = {
        f"{n:03}.jsonl": jsonl({"text": each} for each in texts(40 * n, 40)) for n in range(40)
    }
    path = tokenizer_file(write_files(tmp_path, files))
    source = Packed(sources.Table(tmp_path / "*.jsonl"), 32, tokenizer=path, eos=0, online=True)
    wanted = [0, 1500, 4001, 10**12]
    expected = rows_of(part_of(source), wanted)
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", str(tmp_path / "index"))
    LocalPipeline(fl.Pipeline(source).to_proto().source, {}, must_keep=True)
    monkeypatch.delattr(Tokenizer, "encode_all")
    reader = part_of(source)
    assert rows_of(reader, wanted) == expected and len(reader.rows._passed) < 12


@pytest.mark.slow
def test_the_commands_index_and_check_it(tmp_path):
    documents = corpus(5)
    documents[3][2] = None
    fl.Pipeline(online(tmp_path / "data", documents)).save(path := tmp_path / "a.yaml")
    shared = {"FEEDLINE_SHARED_INDEX": str(tmp_path / "index")}
    said = [command("index", path, "--part", f"{n}/2", **shared).stdout for n in (0, 1)]
    assert "3 files" in said[0] and "all the Stream's parts are indexed" in said[1]
    command("index", path, "--prune", "0s", **shared)
    assert len(list(tmp_path.glob("index/*/slices/*"))) == 5
    checked = command("check", path)
    assert checked.returncode == 1 and "003.jsonl.gz, line 3 is left out" in checked.stdout


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_first_row_takes_one_window_of_a_corpus_in_a_bucket(monkeypatch, form):
    rng = np.random.default_rng(0)
    (data,) = stored([rng.integers(2, 1 << 30, (100, 300)).tolist()], form).values()
    with mock_store(monkeypatch) as store:
        url = put(store, {f"{number:03}.{form}": data for number in range(320)})
        source = Packed(sources.Table(f"{url}/*.{form}"), 64, online=True)
        reader = reader_of(source, ["s3://bucket"]).parts()[0].in_order(0)
        assert len(tokens_in(rows_of(reader, [0]))) == 64
        assert fetched(store) < 0.1 * 320 * len(data)
